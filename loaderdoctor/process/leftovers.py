"""A ledger of the semaphores and shared memory that probes make, as a killed one removes none.

Sessions and workers write it. The supervisor sweeps it, or the session server if the supervisor has
been killed.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

from loaderdoctor.internals import temporaries
from loaderdoctor.private_files import shared_blocks
from loaderdoctor.private_files.areas import STORE_FOLDER
from loaderdoctor.private_files.entering import remove_short_links, remove_tree

_LEDGER = "leftovers"
_ledgers: list[Path] = []


def note(kind: str, name: str, to_remove: bool) -> None:
    """Append to the ledger that a semaphore or a segment is now to be removed, or no longer is."""
    if kind == "shared_memory" and sys.platform == "linux":
        return  # The private view keeps track of these, and the name may be a real job's too.
    with suppress(OSError), _ledgers[0].open("a") as ledger:
        ledger.write(json.dumps([kind, name, to_remove]) + "\n")


def keep_ledger_in(folder: Path) -> None:
    """Have this process note what it makes in the session's `folder`.

    Forked workers inherit this.
    """
    if not _ledgers:
        temporaries.watch_temporaries(note)
    _ledgers[:] = [folder / _LEDGER]


def sweep(scratch: Path) -> None:
    """Remove all that the ledgers under `scratch` still list, and the ledgers themselves.

    Call it only while no session runs, as one may be using shared memory that another made.
    """
    for ledger in (*scratch.glob(f"*/{_LEDGER}"), *scratch.glob(f"*/*/{_LEDGER}")):
        last_entries = {}
        for line in ledger.read_text().splitlines():
            with suppress(ValueError):  # A full disk cuts a line short.
                kind, name, to_remove = json.loads(line)
                last_entries[kind, name] = to_remove
        for (kind, name), to_remove in last_entries.items():
            if to_remove:
                with suppress(OSError, KeyError):
                    temporaries.remove_temporary(kind, name)
        ledger.unlink()


def remove_all(scratch: Path) -> None:
    """Sweep the ledgers, and remove the scratch folder."""
    with suppress(OSError):
        sweep(scratch)
    for store in scratch.glob(f"*/{STORE_FOLDER}"):
        shared_blocks.remove_made(store)
    remove_short_links(scratch)
    remove_tree(scratch)
