"""Gives a forked session copies of the caller's shared tensors, Values and temporary files.

None of them has a name, so the view cannot redirect them. The session's workers share the copies
with it. It runs on Linux, in a session that was forked from the session server.
"""

import ctypes
import mmap
import os
import shutil
import stat
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SEMAPHORE_OR_TENSOR
from loaderdoctor.private_files.inherited import SharedMap, map_over, shared_maps
from loaderdoctor.private_files.originals import LARGEST_COPY_BYTES
from loaderdoctor.private_files.reopening import access_of, replace_descriptor

_SEMAPHORES = "/dev/shm/sem."
"""A copy of a lock that is held would never be released."""
_MOST_OF_FREE_SPACE = 0.1


@dataclass
class _NamelessFile:
    """A file that has been deleted, or a block of shared memory, and how this process holds it."""

    size: int = 0
    maps: list[SharedMap] = field(default_factory=list)
    descriptors: list[int] = field(default_factory=list)


def _nameless_files(maps: list[SharedMap]) -> list[_NamelessFile]:
    """Those that this process can write to, through one of `maps` or a descriptor."""
    files: dict[tuple[int, int], _NamelessFile] = defaultdict(_NamelessFile)
    for one in maps:
        if one.path.endswith(" (deleted)"):
            file = files[one.device, one.inode]
            file.maps.append(one)
            file.size = max(file.size, one.offset + one.length)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(descriptor)
            is_nameless = stat.S_ISREG(status.st_mode) and not status.st_nlink
            if is_nameless and descriptor > 2 and access_of(descriptor) != os.O_RDONLY:
                file = files[status.st_dev, status.st_ino]
                file.descriptors.append(descriptor)
                file.size = status.st_size
    return list(files.values())


def _replace_with_copy(file: _NamelessFile, path: Path) -> None:
    """Lead the file's maps and descriptors to a copy, which has `path` as its name meanwhile."""
    copy = system.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    if file.descriptors:
        system.copy_file(f"/proc/self/fd/{file.descriptors[0]}", str(path))
    else:
        for one in file.maps:
            os.pwrite(copy, (ctypes.c_char * one.length).from_address(one.start), one.offset)
    for one in file.maps:
        map_over(one, copy, mmap.MAP_SHARED)
    for descriptor in file.descriptors:
        replace_descriptor(descriptor, system.open(path, access_of(descriptor)))
    os.close(copy)
    system.unlink(path)


def copy_shared_memory(folder: Path) -> bool:
    """Copy all of it into `folder` or none, and return which.

    With a copy of its flags alone, a shared cache would no longer match them. None is copied if it
    is too large, or if workers open a tensor by its name, as with the `file_system` strategy.
    """
    maps = [one for one in shared_maps() if not one.path.startswith(_SEMAPHORES)]
    named = (one.path for one in maps if not one.path.endswith(" (deleted)"))
    files = _nameless_files(maps)
    room = min(LARGEST_COPY_BYTES, shutil.disk_usage(folder).free * _MOST_OF_FREE_SPACE)
    if sum(file.size for file in files) > room or any(map(SEMAPHORE_OR_TENSOR.match, named)):
        return False
    for file in files:
        _replace_with_copy(file, folder / "nameless")
    return True
