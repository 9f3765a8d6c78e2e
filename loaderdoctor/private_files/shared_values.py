"""Gives a forked session copies of the caller's shared tensors, Values and locks.

Its workers share the copies with it. So none of them changes the caller's objects, or is killed
while it holds the caller's lock. It runs on Linux, in a session forked from the session server.
"""

import ctypes
import mmap
import os
import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from loaderdoctor.private_files.areas import SEMAPHORE_OR_TENSOR
from loaderdoctor.private_files.inherited import SharedMap, map_over, shared_maps

_VALUE_OR_ANONYMOUS = re.compile(r".*/pym-\d|/dev/zero")
_MOST_BYTES_COPIED = 100_000_000
"""Counters, flags and locks are small. What is larger is data, which each session would copy."""


def _size(maps: list[SharedMap]) -> int:
    return max(one.offset + one.length for one in maps)


def _descriptors_by_file() -> dict[tuple[int, int], list[int]]:
    descriptors = defaultdict(list)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(descriptor)
            descriptors[status.st_dev, status.st_ino].append(descriptor)
    return descriptors


def _replace_with_copy(maps: list[SharedMap], descriptors: list[int], folder: Path) -> None:
    """Lead one file's maps to a copy, and the descriptors by which spawned workers get it."""
    with tempfile.TemporaryFile(dir=folder) as copy:
        copy.truncate(_size(maps))
        for one in maps:
            os.pwrite(
                copy.fileno(), (ctypes.c_char * one.length).from_address(one.start), one.offset
            )
            map_over(one, copy.fileno(), mmap.MAP_SHARED)
        for descriptor in descriptors:
            os.dup2(copy.fileno(), descriptor, os.get_inheritable(descriptor))


def copy_shared_memory(folder: Path) -> bool:
    """Copy the shared memory that has no name into `folder`, and return whether that was all of it.

    A tensor of the `file_system` strategy is left, since workers open it by its name.
    """
    is_all = True
    maps_by_file = defaultdict(list)
    for one in shared_maps():
        is_memory = SEMAPHORE_OR_TENSOR.match(one.path) or _VALUE_OR_ANONYMOUS.match(one.path)
        is_nameless = one.path.endswith(" (deleted)")
        if is_memory and is_nameless:
            maps_by_file[one.device, one.inode].append(one)
        elif is_memory or is_nameless:
            is_all = False
    descriptors_by_file = _descriptors_by_file()
    room = _MOST_BYTES_COPIED
    for file, maps in sorted(maps_by_file.items(), key=lambda item: _size(item[1])):
        room -= _size(maps)
        if room < 0:
            return False
        _replace_with_copy(maps, descriptors_by_file[file], folder)
    return is_all
