"""Recognises a failure that we caused, by refusing a write that could not be kept private.

It runs in the supervisor.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SHARED_MEMORY, WAY_OUT, Area, Areas
from loaderdoctor.private_files.changes import LEFT_ALONE_FILE, REFUSALS_FILE, REMOVALS_FILE
from loaderdoctor.private_files.view import View

_WRITE_TO_READ_ONLY = re.compile(
    r"Bad file descriptor|read-?only|no write intent|Permission denied"
    r"|not authorized|authorization denied|database is locked|disk I/O error"
    r"|unable to open database",
    re.IGNORECASE,
)
_REFUSED_BY_KERNEL = re.compile(
    r"Permission denied|Value too large for defined data type|write a readonly database"
    r"|cannot overwrite existing file|Cannot open: File exists"
)
_REFUSED_TO_PYTHON = re.compile(r"PermissionError.*\[Errno 13\] Permission denied:")
"""Python's own writes are redirected, so this is a refusal that a real run would meet too."""
_NOT_FOUND = re.compile(
    r"No such file|not found|not exist|(Error|Failed to|not) open", re.IGNORECASE
)
_NOT_FOUND_BY_PYTHON = "FileNotFoundError: [Errno 2] No such file or directory:"
_NOT_FOUND_WITHOUT_A_NAME = re.compile(r"initializing \w+: No such file or directory")
"""The words of tokenizers, whose native constructors cannot be replaced."""
_LINKED_FILE_NOT_FOUND = re.compile(r"open object \((can't open file|unable to open external file)")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc")
_SIGNAL_REFUSED = re.compile(r"kill.*Operation not permitted")
_PROGRAM_FAILED = "returned non-zero exit status"
_QUOTED = re.compile(r"'([^'\0]+)'")
_WORD = re.compile(r"[^\s'\":,\0]+")
_MOST_NAMES = 100_000


class Refusals:
    """What a session wrote and was refused, read from its store before that is removed."""

    def __init__(self, store: Path, folders: Iterable[str] = ()) -> None:
        """`folders` are those that the session's processes run in, if any are left."""
        self._folders = set(folders) or {os.curdir}
        self._reason = ""
        with suppress(OSError):
            self._reason = os.fsdecode((store / REFUSALS_FILE).read_bytes())
        self.of_a_manager = ""
        """Why a call to the caller's manager was refused. A dataset may have hidden the error."""
        with suppress(OSError):
            left_alone = (store / LEFT_ALONE_FILE).read_bytes().decode()
            self.of_a_manager = f"{left_alone}. Check your script as a command instead"
        self._removed_paths: set[str] = set()
        with suppress(OSError):
            self._removed_paths = set(os.fsdecode((store / REMOVALS_FILE).read_bytes()).split("\0"))
        written = list(islice(store.glob("changes/*/*/**/*"), _MOST_NAMES))
        self._written_names = {path.name for path in written if not path.is_dir()}
        self._written_paths: set[str] = set()
        with suppress(OSError):
            own = (path for path in written if path.relative_to(store).parts[2] == "own")
            self._written_paths = set(map(View(str(store)).shown, map(str, own)))
        self._view = View(os.path.realpath(store))
        self._has_full_overlay = False
        self._made_anew: set[str] = set()
        """The folders that an overlay could not rename, and whose names were used again."""
        with suppress(OSError, ValueError):
            areas = Areas.saved_in(str(store))
            is_covered = areas.of(os.getcwd()) is Area.OVERLAID
            self._has_full_overlay = is_covered and not areas.has_user_namespace
            if areas.has_user_namespace:
                self._made_anew = self._removed_paths & self._written_paths

    def _is_refusal_by_kernel(self, text: str) -> bool:
        if not _REFUSED_BY_KERNEL.search(text) or _REFUSED_TO_PYTHON.search(text):
            return False
        return not self._has_full_overlay or "mkdir" in text or SHARED_MEMORY in text

    def _whole_paths(self, paths: Iterable[str]) -> set[str]:
        """What each path may stand for, in one of the folders that the session runs in."""
        joined = (os.path.join(folder, path) for path in paths for folder in self._folders)
        return set(map(os.path.realpath, joined))

    def _is_own(self, path: str) -> bool:
        """Whether the session wrote it, or reaches it through a link or a name of its own."""
        with suppress(OSError):  # The store may have been removed.
            entry = self._view.find(path)
            if entry.is_redirected and entry.location:
                return True
        return path in self._written_paths

    def _written_file_not_found(self, error: str) -> str | None:
        """The name of a file that the session wrote, if `error` says that it is missing."""
        if _LINKED_FILE_NOT_FOUND.search(error):  # HDF5 does not say which.
            files = (name for name in self._written_names if name.endswith(_HDF5_SUFFIXES))
            return "an HDF5 file" if any(files) else None
        if not _NOT_FOUND.search(error):
            return None
        is_of_python = _NOT_FOUND_BY_PYTHON in error  # PyAV uses Python's words too.
        words = (_QUOTED if is_of_python else _WORD).findall(error)
        names = set(map(os.path.basename, filter(self._is_own, self._whole_paths(words))))
        if not is_of_python:  # It may give only the end of a path.
            endings = tuple(os.sep + os.path.normpath(word) for word in words)
            paths = (path for path in self._written_paths if path.endswith(endings))
            names |= self._written_names.intersection(map(os.path.basename, paths))
        return min(names, default=None)

    def explain_missing_folder(self, error: str) -> str | None:
        """Why a command may miss a file in a folder that it has moved or removed, or None."""
        if self._has_full_overlay or not _NOT_FOUND.search(error):
            return None
        missing = self._whole_paths(_QUOTED.findall(error))
        for folder in filter(os.path.isdir, sorted(self._removed_paths)):
            if any(system.is_inside(path, folder) for path in missing):
                return (
                    f"your code has moved or removed {os.path.basename(folder)}, and on this "
                    f"machine another program cannot make it anew. {WAY_OUT}"
                )
        return None

    def explain_missing_file(self, error: str) -> str | None:
        """Why a sample may miss a file only because the check reads it more than once, or None."""
        missing = self._whole_paths(_QUOTED.findall(error) if _NOT_FOUND.search(error) else ())
        for folder in self._made_anew:
            if any(system.is_inside(os.path.dirname(path), folder) for path in missing):
                return (
                    f"your code made {os.path.basename(folder)} anew, and on this machine another "
                    f"program still writes into the old one. {WAY_OUT}"
                )
        # Two workers that race for a file of their own may have taken it for an original.
        if not (removed := set(filter(os.path.lexists, self._removed_paths & missing))):
            return None
        name = os.path.basename(min(removed))
        return (
            f"your code has moved or removed {name}, and a check reads each sample more than once"
        )

    def explain(
        self, error: str, printed: Sequence[str] = (), may_be_native: bool = True
    ) -> str | None:
        """Why we refused a write, if the text of `error` may come from that. Otherwise None.

        `printed` are lines of output. A program that was refused says so only there.
        """
        if self.of_a_manager:
            return self.of_a_manager
        if self._reason and _WRITE_TO_READ_ONLY.search(error):
            return f"{self._reason} to keep it safe. {WAY_OUT}"
        if _SIGNAL_REFUSED.search(error):
            return "loaderdoctor lets a command end only the processes that it has started itself"
        if may_be_native and (name := self._written_file_not_found(error)):
            return (
                f"your code wrote {name} or a link to it, which this machine lets loaderdoctor "
                f"show only to Python and not to native code. {WAY_OUT}"
            )
        if self._written_names and _NOT_FOUND_WITHOUT_A_NAME.search(error):
            return (
                "native code may have looked for a file that your code wrote or downloaded, which "
                f"this machine lets loaderdoctor show only to Python. {WAY_OUT}"
            )
        may_be_of_a_program = _NOT_FOUND.search(error) or _PROGRAM_FAILED in error
        return self.explain_output([error, *printed] if may_be_of_a_program else [error])

    def explain_output(self, lines: Sequence[str]) -> str | None:
        """Why a program was refused a write, if one of the lines says that it was."""
        if not any(map(self._is_refusal_by_kernel, lines)):
            return None
        return (
            "this machine lets loaderdoctor keep only Python's writes private, so one by a "
            f"shell or by native code was refused. {WAY_OUT}"
        )
