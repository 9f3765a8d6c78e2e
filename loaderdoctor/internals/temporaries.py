"""Sees the semaphores and shared memory that a process makes, and removes them.

It runs in sessions and workers, but `remove_temporary` in the supervisor or the session server.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing import process, resource_tracker
from pathlib import Path
from types import SimpleNamespace

from loaderdoctor.internals.patching import when_imported

Note = Callable[[str, str, bool], None]
"""Takes a kind, a name, and whether the thing is now to be removed at exit."""

_JOBLIBS_LOCKS = "joblib.externals.loky.backend.synchronize"
_LONGEST_SOCKET_FOLDER = 70
"""The whole path of a socket must fit in about 100 bytes."""


def _watch_joblibs_semaphores(note: Note) -> None:
    """joblib has a tracker of its own, which is killed with the probe too."""
    vars(sys.modules[_JOBLIBS_LOCKS])["resource_tracker"] = SimpleNamespace(
        register=lambda name, _: note("semaphore", name, True),
        unregister=lambda name, _: note("semaphore", name, False),
    )


def watch_temporaries(note: Note) -> None:
    """Call `note` for each semaphore or shared memory that this process makes or removes.

    This takes over from the resource tracker, which is killed along with its probe.

    The tracker would also destroy shared memory that a probe had only attached to.
    """

    def register(name: str, rtype: str) -> None:
        if rtype != "shared_memory" or sys._getframe(1).f_locals.get("create"):
            note(rtype, name, True)

    def unregister(name: str, rtype: str) -> None:
        note(rtype, name, False)

    vars(resource_tracker).update(register=register, unregister=unregister)
    when_imported(_JOBLIBS_LOCKS, partial(_watch_joblibs_semaphores, note))


def keep_sockets_in(folder: Path) -> None:
    """Have multiprocessing make its sockets in `folder`, by a shorter path if need be."""
    config = process.current_process()._config  # type: ignore[attr-defined]
    config["tempdir"] = str(folder)
    if len(os.fsencode(folder)) >= _LONGEST_SOCKET_FOLDER and sys.platform == "linux":
        config["tempdir"] = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"


def remove_temporary(kind: str, name: str) -> None:
    """Remove a semaphore or shared memory, as the resource tracker would."""
    vars(resource_tracker)["_CLEANUP_FUNCS"][kind](name)
