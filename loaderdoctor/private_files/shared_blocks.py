"""Keeps named blocks of shared memory that the session did not make in its view, on Linux.

A block is a file in /dev/shm, which multiprocessing opens in native code. A running job may own
it. The session's own blocks are real, so that they count against the size of /dev/shm.

It runs in a session and in every Python that the session starts.
"""

import os
import sys
from contextlib import suppress

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SHARED_MEMORY, Area
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.replacing import Original, replace_function

_MADE_FOLDER = "blocks"
"""The folder in the store that has an empty file for each real block of the session."""


def _path_of(name: str) -> str:
    return os.path.join(SHARED_MEMORY, name.lstrip("/"))


class SharedBlocks:
    """Replacements for the functions of `_posixshmem`."""

    def __init__(self, changes: Changes) -> None:
        self._areas = changes.areas
        self._view = changes.view

    def _mark_of(self, name: str) -> str:
        return os.path.join(self._areas.store, _MADE_FOLDER, name.lstrip("/"))

    def _is_real(self, name: str) -> bool:
        """Whether the name is free, or is that of a block that the session has really made."""
        path = _path_of(name)
        if self._areas.of(path) is Area.OVERLAID or self._view.find(path).is_redirected:
            return False
        return not system.exists(path) or system.exists(self._mark_of(name))

    def open(self, original: Original, path: str, flags: int, mode: int = 0o777) -> int:
        if not self._is_real(path):
            return os.open(_path_of(path), flags, mode)
        descriptor: int = original(path, flags, mode)
        system.make_folders(os.path.dirname(self._mark_of(path)))
        system.append_bytes(self._mark_of(path), b"")
        return descriptor

    def unlink(self, original: Original, path: str) -> None:
        if not self._is_real(path):
            os.unlink(_path_of(path))
            return
        original(path)
        system.unlink(self._mark_of(path))


def remove_made(store: str | os.PathLike[str]) -> None:
    """Remove the blocks that an ended session has made. It runs in the supervisor or the server."""
    with suppress(OSError):
        for name in os.listdir(os.path.join(store, _MADE_FOLDER)):
            with suppress(OSError):
                os.unlink(_path_of(name))


def install(changes: Changes) -> None:
    """Have the functions replaced, now or when multiprocessing imports them."""

    def replace() -> None:
        blocks = SharedBlocks(changes)
        replace_function(sys.modules["_posixshmem"], "shm_open", blocks.open)
        replace_function(sys.modules["_posixshmem"], "shm_unlink", blocks.unlink)

    if sys.platform == "linux":
        when_imported("_posixshmem", replace)
