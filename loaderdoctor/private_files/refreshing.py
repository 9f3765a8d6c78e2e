"""Has a session's overlays forget what they have looked up.

An overlay remembers that a file was missing, so a session would wait for ever for one that a real
job writes later. The supervisor calls `refresh`, which runs this file as a program, since only a
process without threads may enter a namespace.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

_FSPICK, _FSCONFIG = 433, 431
_RECONFIGURE = 7
_CURRENT_FOLDER = -100
_MOST_SECONDS = 2.0


def refresh(pid: int, mount_namespace: str, folders: Iterable[str]) -> None:
    """Refresh the overlays on `folders`, if the process is still in that namespace."""
    command = [sys.executable, "-I", "-S", __file__, str(pid), mount_namespace, *folders]
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MOST_SECONDS
        )


def _reconfigure(pid: str, mount_namespace: str, *folders: str) -> None:
    """Reconfigure each overlay with no new option, for which Linux drops its cached names."""
    library = ctypes.CDLL(None)
    # The first fails if the session has needed no user namespace.
    for namespace in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]:
        library.setns(namespace, 0)
    if os.readlink("/proc/self/ns/mnt") != mount_namespace:
        return
    for folder in folders:
        overlay = library.syscall(_FSPICK, _CURRENT_FOLDER, os.fsencode(folder), 0)
        library.syscall(_FSCONFIG, overlay, _RECONFIGURE, None, None, 0)


if __name__ == "__main__":
    _reconfigure(*sys.argv[1:])
