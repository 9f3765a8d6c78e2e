"""Keeps named blocks of shared memory in the session's view, on Linux.

A block is a file in /dev/shm, which multiprocessing opens in native code. A running job may own it,
or look for it. So without an overlay, a new block is made under a name of the session's own, where
it still counts against the size of /dev/shm. An overlay would copy a block of any size to open it.

It runs in a session and in every Python that the session starts.
"""

import os
import sys
from contextlib import suppress
from hashlib import blake2s

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SHARED_MEMORY
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.replacing import Original, replace_function


def _path_of(name: str) -> str:
    return os.path.join(SHARED_MEMORY, name.lstrip("/"))


def prefix_for(store: str) -> str:
    """What the real names of a session's blocks start with."""
    return f"loaderdoctor-{blake2s(os.fsencode(store), digest_size=8).hexdigest()}-"


class SharedBlocks:
    """Replacements for the functions of `_posixshmem`."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._prefix = prefix_for(changes.areas.store)

    def open(self, original: Original, path: str, flags: int, mode: int = 0o777) -> int:
        entry = self._changes.view.find(_path_of(path))
        own_name = f"/{self._prefix}{path.lstrip('/')}"
        if self._changes.areas.is_all_overlaid or entry.location not in (None, _path_of(own_name)):
            return os.open(_path_of(path), flags, mode)
        descriptor: int = original(own_name, flags, mode)
        if entry.location is None:
            self._changes.give_name(_path_of(own_name), entry)
        return descriptor

    def unlink(self, original: Original, path: str) -> None:
        os.unlink(_path_of(path))
        with suppress(FileNotFoundError):
            system.unlink(_path_of(self._prefix + path.lstrip("/")))


def remove_made(store: str | os.PathLike[str]) -> None:
    """Remove the blocks that an ended session has made. It runs in the supervisor or the server."""
    prefix = prefix_for(os.path.realpath(store))
    with suppress(OSError):
        for name in os.listdir(SHARED_MEMORY):
            if name.startswith(prefix):
                os.unlink(_path_of(name))


def install(changes: Changes) -> None:
    """Have the functions replaced, now or when multiprocessing imports them."""

    def replace() -> None:
        blocks = SharedBlocks(changes)
        replace_function(sys.modules["_posixshmem"], "shm_open", blocks.open)
        replace_function(sys.modules["_posixshmem"], "shm_unlink", blocks.unlink)

    if sys.platform == "linux":
        when_imported("_posixshmem", replace)
