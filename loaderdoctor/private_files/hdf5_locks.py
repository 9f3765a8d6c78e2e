"""Keeps HDF5 from locking an original that it reads.

A real job that writes the file anew empties it first, and then fails if a reader has locked it.
It runs in a session and in every Python that the session starts.
"""

import ctypes
import os
import struct
import sys
import threading
from typing import Any

from loaderdoctor.private_files.areas import Area
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.replacing import Original, replace_function

if sys.platform != "win32":
    import fcntl

_VARIABLE = "HDF5_USE_FILE_LOCKING"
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

_this_thread = threading.local()


def _set_variable(original: Original, name: Any, value: Any) -> None:
    """Replaces os.putenv, so that a script cannot switch the locks on again."""
    if os.fsdecode(name) == _VARIABLE:
        original(_VARIABLE, "FALSE")
    else:
        original(name, value)


def switch_off() -> None:
    """Have HDF5 lock nothing. It reads this only as it is loaded."""
    replace_function(os, "putenv", _set_variable)
    os.putenv(_VARIABLE, "FALSE")


def skip_in_the_kernel() -> None:
    """Have Linux skip the call by which HDF5 locks a file to read it.

    That is the only way for an HDF5 that is loaded already. It holds for this thread and what it
    starts. Any other code's `flock` for a shared lock without waiting is skipped too.
    """
    flock = _FLOCK_NUMBERS.get(os.uname().machine)
    if flock is None or getattr(_this_thread, "has_filter", False):
        return
    _this_thread.has_filter = True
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


def before_opening(location: Any, changes: Changes) -> None:
    """Skip the lock of a file that the overlays miss, such as one beside a mount.

    Where they cover every mount, locks are left on, so that a clash between workers shows.
    """
    if changes.areas.covers_every_mount:
        found = changes.view.find(os.fsdecode(location)).location
        if found is not None and changes.areas.of(found) is Area.PROTECTED:
            skip_in_the_kernel()
