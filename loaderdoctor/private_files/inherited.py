"""Makes private the files that a forked session inherits open, or mapped, for writing.

It runs on Linux, in a session that was forked from the session server. That may be a fork of the
supervisor, with the user's open files.
"""

import ctypes
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from loaderdoctor.private_files import hdf5_locks, landlock, system
from loaderdoctor.private_files.areas import SEMAPHORE_OR_TENSOR, SHARED_MEMORY, Area, Areas
from loaderdoctor.private_files.attached_databases import is_in_wal_mode
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.databases import Databases
from loaderdoctor.private_files.hdf5 import Hdf5
from loaderdoctor.private_files.reopening import access_of, replace_descriptor
from loaderdoctor.private_files.unseen_writes import mapped_privately

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_LOADING_HDF5 = {"h5py", "tables", "netCDF4"}
_SQLITE_HEADER = b"SQLite format 3"
_SQLITE_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3")


def _is_users_file(path: str, areas: Areas) -> bool:
    """Whether `path` is a file that the session must not really change.

    The semaphores and tensors in /dev/shm are no files of the user's, and workers need them shared.
    """
    if not path.startswith("/") or SEMAPHORE_OR_TENSOR.match(path):
        return False
    return areas.of(path) is not Area.SHARED


def _belongs_to_sqlite(path: str) -> bool:
    """Whether the file is an SQLite database, or one of the files that SQLite keeps beside it."""
    database = re.sub(r"-(wal|shm|journal)$", "", path)
    with suppress(OSError), open(database, "rb") as file:
        header = file.read(len(_SQLITE_HEADER))
        # A new database is empty until its first write.
        return header == _SQLITE_HEADER if header else database.endswith(_SQLITE_SUFFIXES)
    return False


def _open_paths() -> Iterator[str]:
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # The listing's own descriptor is closed by now.
            yield os.readlink(f"/proc/self/fd/{descriptor}")


def _refuse_database_that_would_change(path: str) -> None:
    """Raise OSError if SQLite would change a file beside the open one.

    Only Landlock stops that, and it has to leave /dev/shm open.
    """
    name = os.path.basename(path)
    if name.endswith("-journal"):  # It would roll back, and remove the journal.
        raise OSError(f"{name.removesuffix('-journal')} has a transaction open. Commit it first.")
    if is_in_wal_mode(path) and f"{path}-wal" not in _open_paths():  # It would open the real log.
        raise OSError(
            f"{name} is open in WAL mode, and has not been read. Run a query on it first."
        )


def _reopen(descriptor: int, areas: Areas) -> str | None:
    """If the descriptor can write to a user's file, point it at a private copy, or only read.

    Returns the file's path if it did either.
    """
    descriptor_link = f"/proc/self/fd/{descriptor}"
    path = os.readlink(descriptor_link)
    status = os.fstat(descriptor)
    flags = access_of(descriptor)
    is_writable_file = stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_RDONLY
    if not (is_writable_file and status.st_nlink and _is_users_file(path, areas)):
        return None
    changes = Changes(areas)
    if _belongs_to_sqlite(path) and not changes.originals.can_change(path):
        if system.is_inside(path, SHARED_MEMORY) or not landlock.is_available():
            _refuse_database_that_would_change(path)
        # With a lock for writing, it would make and remove its journals beside the real file.
        changes.note_refusal(
            "a database that was open already cannot be copied, so it was only read"
        )
        reopened = os.open(descriptor_link, os.O_RDONLY)
    else:
        try:
            reopened = os.open(path, flags)
        except OSError:  # It must not go on leading to the real file.
            reopened = os.open(descriptor_link, os.O_RDONLY)
    replace_descriptor(descriptor, reopened)
    return path


class SharedMap(NamedTuple):
    """Memory of this process that is shared with a file, or with other processes."""

    start: int
    length: int
    offset: int
    device: int
    inode: int
    path: str
    is_writable: bool


def shared_maps(writable: bool = True) -> Iterator[SharedMap]:
    """The shared maps that can be written to, or else those that cannot."""
    with open("/proc/self/maps", errors="surrogateescape") as table:
        rows = [line.rstrip("\n").split(None, 5) for line in table]
    for addresses, permissions, offset, device_numbers, inode, *named in rows:
        if (permissions[1] == "w") == writable and permissions[3] == "s":
            start, end = (int(address, 16) for address in addresses.split("-"))
            device = os.makedev(*(int(number, 16) for number in device_numbers.split(":")))
            path = "".join(named)
            yield SharedMap(start, end - start, int(offset, 16), device, int(inode), path, writable)


def map_over(old: SharedMap, descriptor: int, sharing: int) -> None:
    """Map the descriptor at the address of `old`, so that the arrays over it stay valid."""
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    address = library.mmap(
        ctypes.c_void_p(old.start),
        ctypes.c_size_t(old.length),
        mmap.PROT_READ | mmap.PROT_WRITE if old.is_writable else mmap.PROT_READ,
        sharing | _MAP_FIXED | _MAP_NORESERVE,
        descriptor,
        ctypes.c_long(old.offset),
    )
    if address != old.start:  # The session must not go on with a map of the real file.
        raise OSError(ctypes.get_errno(), "A memory map could not be made private", old.path)


def _map_privately(old: SharedMap, areas: Areas) -> None:
    """Replace a shared map of a file with one of the session's copy, which its workers share.

    A file that is too large to copy is mapped copy-on-write.
    """
    changes = Changes(areas)
    opening = changes.open(changes.view.find(old.path, to_change=True), os.O_RDWR)
    descriptor = system.open(opening.location, os.O_RDONLY if opening.is_read_only else os.O_RDWR)
    map_over(old, descriptor, mmap.MAP_PRIVATE if opening.is_read_only else mmap.MAP_SHARED)
    os.close(descriptor)
    if opening.is_read_only:
        mapped_privately.add(os.path.basename(old.path))


def _guard_files_opened_through_others(areas: Areas) -> None:
    """An open HDF5 file may link to others, and an open SQLite connection may attach some."""
    if "h5py" in sys.modules:
        Hdf5(Changes(areas)).guard_open_files()
    if "sqlite3" in sys.modules:
        Databases(Changes(areas)).guard_open_connections()


def _refuse_scripted_save(areas: Areas) -> None:
    """Raise OSError if the caller has TorchScript that saves, and the kernel would not stop it."""
    if "torch" in sys.modules and not (areas.covers_every_mount or landlock.is_available()):
        from loaderdoctor.frameworks.pytorch.scripted_saves import compiled_function_that_saves

        if name := compiled_function_that_saves():
            raise OSError(
                f"TorchScript has compiled a torch.save in {name}, which would write for real. "
                "Check your script as a command instead."
            )


def make_private(areas: Areas) -> None:
    """Make this process's writable maps and descriptors of the user's files private.

    Call it once os.open goes through the view.
    """
    for shared in shared_maps():
        if _is_users_file(shared.path, areas):
            with suppress(FileNotFoundError):  # shared_values.py sees to what has no name.
                _map_privately(shared, areas)
    read_only_maps = list(shared_maps(writable=False))
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(FileNotFoundError):  # The listing's own descriptor is closed by now.
            path = _reopen(descriptor, areas)
            if path and access_of(descriptor) & os.O_ACCMODE != os.O_WRONLY:
                # lmdb writes through its descriptor, and reads that back through a map.
                for shared in read_only_maps:
                    if shared.path == path:
                        map_over(shared, descriptor, mmap.MAP_SHARED)
    if areas.has_callers_objects:
        _refuse_scripted_save(areas)
        _guard_files_opened_through_others(areas)
        if not areas.covers_every_mount and sys.modules.keys() & _LOADING_HDF5:
            hdf5_locks.skip_in_the_kernel()
