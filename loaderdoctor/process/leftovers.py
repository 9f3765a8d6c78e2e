"""A ledger of the semaphores and shared memory that probes make. A killed one removes none."""

import json
from contextlib import suppress
from pathlib import Path

from loaderdoctor.internals import temporaries
from loaderdoctor.private_files.entering import remove_tree

_LEDGER = "leftovers"
_ledgers: list[Path] = []


def note(kind: str, name: str, to_remove: bool) -> None:
    with suppress(OSError), _ledgers[0].open("a") as ledger:
        ledger.write(json.dumps([kind, name, to_remove]) + "\n")


def keep_ledger_in(folder: Path) -> None:
    """`folder` is the session's. Its forked workers inherit this."""
    if not _ledgers:
        temporaries.watch_temporaries(note)
    _ledgers[:] = [folder / _LEDGER]


def sweep(scratch: Path) -> None:
    """Only while no session runs, as one may be using shared memory that another made."""
    for ledger in (*scratch.glob(f"*/{_LEDGER}"), *scratch.glob(f"*/*/{_LEDGER}")):
        last = {}
        for line in ledger.read_text().splitlines():
            with suppress(ValueError):  # A full disk cuts a line short.
                kind, name, to_remove = json.loads(line)
                last[kind, name] = to_remove
        for kind, name in (thing for thing, to_remove in last.items() if to_remove):
            with suppress(OSError, KeyError):
                temporaries.remove_temporary(kind, name)
        ledger.unlink()


def remove_all(scratch: Path) -> None:
    with suppress(OSError):
        sweep(scratch)
    remove_tree(scratch)
