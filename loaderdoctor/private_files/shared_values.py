"""Gives a forked session copies of the caller's shared tensors, Values and temporary files.

The view cannot redirect them: they have no name, or torch opens them in native code. The session's
workers share the copies with it. It runs on Linux, in a session that was forked from the session
server.
"""

import ctypes
import mmap
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loaderdoctor.frameworks.pytorch import shared_storages
from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SHARED_MEMORY, Areas
from loaderdoctor.private_files.inherited import SharedMap, map_over, shared_maps
from loaderdoctor.private_files.reopening import access_of, replace_descriptor
from loaderdoctor.private_files.shared_blocks import prefix_for

_SEMAPHORES = "/dev/shm/sem."
"""A copy of a lock that is held would never be released."""
_TENSORS = "/dev/shm/torch_"
_OF_PADDLE = "/dev/shm/paddle_"
_DELETED = " (deleted)"
_LARGEST_SHARE = 0.1
"""Of the memory and of the free space. Several sessions may each have a copy at once."""


@dataclass
class _HeldFile:
    """A file that has been deleted, or a block of shared memory, and how this process holds it."""

    size: int = 0
    maps: list[SharedMap] = field(default_factory=list)
    descriptors: list[int] = field(default_factory=list)


def _nameless_files(maps: list[SharedMap]) -> list[_HeldFile]:
    """The deleted files that this process can write to, through `maps` or a descriptor."""
    files: dict[tuple[int, int], _HeldFile] = defaultdict(_HeldFile)
    for one in maps:
        if one.path.endswith(_DELETED):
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


def _replace_with_copy(file: _HeldFile, path: Path) -> None:
    """Lead the file's maps and descriptors to a copy, which is made at `path`."""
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


def _named_tensors(maps: list[SharedMap]) -> dict[str, _HeldFile]:
    """The blocks of torch's file_system strategy, by their names."""
    files: dict[str, _HeldFile] = defaultdict(_HeldFile)
    for one in maps:
        if one.path.startswith(_TENSORS) and not one.path.endswith(_DELETED):
            file = files[os.path.basename(one.path)]
            file.maps.append(one)
            file.size = max(file.size, one.offset + one.length)
    return files


def _copy_named_tensors(tensors: dict[str, _HeldFile], areas: Areas) -> None:
    """Copy them under names of the session's own, and have torch give workers those names."""
    new_names = {}
    for name, file in tensors.items():
        new_name = prefix_for(areas.store) + name
        _replace_with_copy(file, Path(SHARED_MEMORY, new_name))
        new_names[f"/{name}".encode()] = f"/{new_name}".encode()
    shared_storages.rename_blocks(new_names)


def _has_room(folder: Path | str, files: Iterable[_HeldFile]) -> bool:
    size = sum(file.size for file in files)
    return not size or size <= shutil.disk_usage(folder).free * _LARGEST_SHARE


def copy_shared_memory(folder: Path, areas: Areas) -> bool:
    """Copy all of it or none, and return which. What has no name is copied into `folder`.

    With a copy of its flags alone, a shared cache would no longer match them. None is copied if it
    is too large, or if Paddle's workers open a part of it by name.
    """
    maps = [one for one in shared_maps() if not one.path.startswith(_SEMAPHORES)]
    if any(one.path.startswith(_OF_PADDLE) and not one.path.endswith(_DELETED) for one in maps):
        return False
    nameless, tensors = _nameless_files(maps), _named_tensors(maps)
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if sum(file.size for file in (*nameless, *tensors.values())) > memory * _LARGEST_SHARE:
        return False
    if not (_has_room(folder, nameless) and _has_room(SHARED_MEMORY, tensors.values())):
        return False
    for file in nameless:
        _replace_with_copy(file, folder / "nameless")
        system.unlink(folder / "nameless")
    if tensors:
        _copy_named_tensors(tensors, areas)
    return True
