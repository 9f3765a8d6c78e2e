"""Recognises a failure that we caused, by refusing a write that could not be kept private.

It runs in the supervisor.
"""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from loaderdoctor.private_files.areas import SHARED_MEMORY, WRITABLE_VARIABLE, Area, Areas
from loaderdoctor.private_files.changes import REFUSALS_FILE

_WRITE_TO_READ_ONLY = re.compile(
    r"Bad file descriptor|read-?only|no write intent|Permission denied"
    r"|not authorized|authorization denied|database is locked|disk I/O error"
    r"|unable to open database",
    re.IGNORECASE,
)
_REFUSED_BY_KERNEL = re.compile(r"Permission denied|Value too large for defined data type")
_REFUSED_TO_PYTHON = re.compile(r"PermissionError.*\[Errno 13\] Permission denied:")
"""Python's own writes are redirected, so this is a refusal that a real run would meet too."""
_NOT_FOUND = re.compile(
    r"No such file|not found|not exist|(Error|Failed to|not) open", re.IGNORECASE
)
_NOT_FOUND_BY_PYTHON = "FileNotFoundError: [Errno 2] No such file or directory:"
_NOT_FOUND_WITHOUT_A_NAME = re.compile(r"initializing \w+: No such file or directory")
"""The words of tokenizers, whose native constructors cannot be replaced."""
_SIGNAL_REFUSED = re.compile(r"kill.*Operation not permitted")
_MOST_NAMES = 100_000
_WAY_OUT = f"Set {WRITABLE_VARIABLE} to a folder that may really be written to"


class Refusals:
    """What a session wrote and was refused, read from its store before that is removed."""

    def __init__(self, store: Path) -> None:
        self._reason = ""
        with suppress(OSError):
            self._reason = os.fsdecode((store / REFUSALS_FILE).read_bytes())
        written = (path.name for path in store.glob("changes/*/*/**/*"))
        self._written_names = set(islice(written, _MOST_NAMES))
        self._has_full_overlay = False
        with suppress(OSError, ValueError):
            areas = Areas.saved_in(str(store))
            is_covered = areas.of(os.getcwd()) is Area.OVERLAID
            self._has_full_overlay = is_covered and not areas.has_user_namespace

    def explain(self, error: str) -> str | None:
        """Why we refused a write, if the text of `error` may come from that. Otherwise None."""
        if self._reason and _WRITE_TO_READ_ONLY.search(error):
            return f"{self._reason} to keep it safe. {_WAY_OUT}"
        if _SIGNAL_REFUSED.search(error):
            return "loaderdoctor lets a command end only the processes that it has started itself"
        named = self._written_names.intersection(re.split(r"[\s'\"/\\:,]+", error))
        if named and _NOT_FOUND.search(error) and _NOT_FOUND_BY_PYTHON not in error:
            return (
                f"your code wrote {min(named)}, which this machine lets loaderdoctor show only to "
                f"Python and not to native code. {_WAY_OUT}"
            )
        if self._written_names and _NOT_FOUND_WITHOUT_A_NAME.search(error):
            return (
                "native code may have looked for a file that your code wrote or downloaded, which "
                f"this machine lets loaderdoctor show only to Python. {_WAY_OUT}"
            )
        is_refusal = _REFUSED_BY_KERNEL.search(error) and not _REFUSED_TO_PYTHON.search(error)
        if is_refusal and (
            not self._has_full_overlay or "mkdir" in error or SHARED_MEMORY in error
        ):
            return (
                "this machine lets loaderdoctor keep only Python's writes private, so one by a "
                f"shell or by native code was refused. {_WAY_OUT}"
            )
        return None
