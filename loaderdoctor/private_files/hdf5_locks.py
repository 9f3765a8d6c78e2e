"""Keeps HDF5 from locking an original that it reads.

A real job that writes the file anew empties it first, and then fails if a reader has locked it.
It runs in a session and in every Python that the session starts.
"""

import ctypes
import os
import sys
import threading
from typing import Any

from loaderdoctor.private_files import filters
from loaderdoctor.private_files.areas import Area
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.replacing import Original, replace_function

if sys.platform != "win32":
    import fcntl

_VARIABLE = "HDF5_USE_FILE_LOCKING"
_FLOCK_NUMBERS = {"x86_64": 73, "aarch64": 32}
_PR_SET_SECCOMP = 22
_FILTER_MODE = 2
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
        (filters.LOAD, 0, 0, filters.NUMBER),
        (filters.JUMP_IF_EQUAL, 0, 3, flock),
        filters.load_argument(1),
        (filters.JUMP_IF_EQUAL, 0, 1, fcntl.LOCK_SH | fcntl.LOCK_NB),
        (filters.RETURN, 0, 0, _SUCCEED_WITHOUT_RUNNING),
        (filters.RETURN, 0, 0, filters.ALLOW),
    ]
    filters.give_up_new_privileges()
    ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, _FILTER_MODE, filters.packed(program), 0, 0)


def before_opening(location: Any, changes: Changes) -> None:
    """Skip the lock of a file that the overlays miss, such as one beside a mount.

    Where they cover every mount, locks are left on, so that a clash between workers shows.
    """
    if changes.areas.covers_every_mount:
        found = changes.view.find(os.fsdecode(location)).location
        if found is not None and changes.areas.of(found) is Area.PROTECTED:
            skip_in_the_kernel()
