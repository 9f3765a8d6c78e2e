"""Keeps HDF5 from locking an original that it reads.

A real job that writes the file anew empties it first, and then fails if a reader has locked it.
It runs in a session and in every Python that the session starts.
"""

import ctypes
import os
import struct
import sys
from contextlib import suppress
from typing import Any

if sys.platform != "win32":
    import fcntl

_FLOCK_NUMBERS = {"x86_64": 73, "aarch64": 32}
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_FILTER_MODE = 2

# The instructions of a seccomp filter, the places that it reads, and its answers.
_LOAD = 0x20
_SKIP_UNLESS_EQUAL = 0x15
_RETURN = 0x06
_SYSTEM_CALL = 0
_SECOND_ARGUMENT = 24
_ALLOW = 0x7FFF0000
_SUCCEED_WITHOUT_RUNNING = 0x00050000


def switch_off() -> None:
    """Have HDF5 lock nothing. It reads this only as it is loaded."""
    os.putenv("HDF5_USE_FILE_LOCKING", "FALSE")


def skip_in_the_kernel() -> None:
    """Have Linux skip the call by which HDF5 locks a file to read it.

    That is the only way for an HDF5 that the caller has loaded. Any other code's `flock` for a
    shared lock without waiting is skipped too.
    """
    flock = _FLOCK_NUMBERS.get(os.uname().machine)
    if flock is None:
        return
    program = [
        (_LOAD, 0, 0, _SYSTEM_CALL),
        (_SKIP_UNLESS_EQUAL, 0, 3, flock),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_SKIP_UNLESS_EQUAL, 0, 1, fcntl.LOCK_SH | fcntl.LOCK_NB),
        (_RETURN, 0, 0, _SUCCEED_WITHOUT_RUNNING),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    library = ctypes.CDLL(None)
    library.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    library.prctl(_PR_SET_SECCOMP, _FILTER_MODE, header, 0, 0)


def release(file: Any) -> None:
    """Give up the lock of an h5py file that has just been opened, unless it was open already.

    Under an overlay locks are left on, and are real on a mount that it does not cover.
    """
    h5f = sys.modules["h5py"].h5f
    is_first = h5f.get_obj_count(file.id, h5f.OBJ_FILE) == 1
    if sys.platform != "win32" and is_first and file.driver == "sec2":
        with suppress(OSError):  # The file system may have no locks.
            fcntl.flock(file.id.get_vfd_handle(), fcntl.LOCK_UN)
