"""A thread that writes this process's stacks when the watcher asks.

A signal to the reading thread would cut its sleep or its read short, and so change the job. If C
code holds the GIL, this thread cannot run; the watcher then sends the signal to it, and
faulthandler writes the stacks without the GIL.
"""

import faulthandler
import os
import signal
import threading
from contextlib import suppress
from typing import IO

from loaderdoctor.process.stacks import STACK_SIGNAL
from loaderdoctor.watching.inside.safety import FOLDER

POLL_SECONDS = 0.4
_by_process: dict[int, tuple[int, IO[bytes]]] = {}


def _serve(file: IO[bytes]) -> None:
    if STACK_SIGNAL:  # The job's own signals must wake the job's own threads.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {STACK_SIGNAL})
    request, never = f"{FOLDER}/{os.getpid()}.ask", threading.Event()
    while not never.wait(POLL_SECONDS):
        with suppress(OSError):
            os.unlink(request)
            faulthandler.dump_traceback(file, all_threads=True)


def start(in_worker: bool) -> int:
    """Returns the thread's id in the system. A crash is written to the same file."""
    if os.getpid() not in _by_process:
        file = (FOLDER / f"{os.getpid()}.stack").open("ab", buffering=0)
        if in_worker or not faulthandler.is_enabled():
            faulthandler.enable(file, all_threads=False)
        if STACK_SIGNAL:
            faulthandler.unregister(STACK_SIGNAL)  # A forked worker inherits its parent's file.
            faulthandler.register(STACK_SIGNAL, file, all_threads=True)
        thread = threading.Thread(target=_serve, args=(file,), name="loaderdoctor", daemon=True)
        thread.start()
        _by_process[os.getpid()] = thread.native_id or 0, file
    return _by_process[os.getpid()][0]
