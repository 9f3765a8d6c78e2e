"""Keeps the SharedArray package in the view. Point-cloud datasets cache their scans with it.

Its arrays are files at the top of /dev/shm, which Landlock and the gatekeeper have to leave open.
An overlay would copy each, as it is opened for update even to be read.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import errno
import os
import sys
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SHARED_MEMORY
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.native_paths import NativePaths
from loaderdoctor.private_files.replacing import Original

_OF_A_FILE = "file://"


def _path_of(name: str) -> str:
    if name.startswith(_OF_A_FILE):
        return name.removeprefix(_OF_A_FILE)
    return os.path.join(SHARED_MEMORY, name.removeprefix("shm://").lstrip("/"))


class SharedArrays:
    """Replacements for the package's functions."""

    def __init__(self, changes: Changes) -> None:
        self._paths = NativePaths(changes)
        self._originals = changes.originals

    def create(self, original: Original, name: str, *more: Any, **keywords: Any) -> Any:
        location = self._paths.location_to_create(_path_of(name))
        return original(f"{_OF_A_FILE}{location}", *more, **keywords)

    def attach(self, original: Original, name: str, *more: Any, **keywords: Any) -> Any:
        """An original is mapped copy-on-write, as a whole dataset may be there."""
        location = self._paths.find(_path_of(name)).location
        if location is None:
            raise system.error(errno.ENOENT)
        if not self._originals.is_original(location):
            return original(f"{_OF_A_FILE}{location}", *more, **keywords)
        real = original(f"{_OF_A_FILE}{location}", True)
        if any([*more, *keywords.values()]):  # The caller asks to only read it.
            return real
        numpy = sys.modules["numpy"]
        return numpy.asarray(numpy.memmap(_path_of(name), real.dtype, "c", shape=real.shape))

    def delete(self, original: Original, name: str) -> None:
        os.unlink(_path_of(name))
