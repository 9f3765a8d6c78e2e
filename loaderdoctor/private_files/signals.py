"""Keeps a signal that only informs from failing native code's call that waits for the gatekeeper.

Python's handlers make a waiting call fail with EINTR, which no code expects of `open`. A DataLoader
sets one for SIGCHLD. Other handlers are left alone, since a program may use them to end a wait.

It runs on Linux, in a session and in every Python that the session starts.
"""

import signal
import sys
from typing import Any

from loaderdoctor.private_files.replacing import Original, replace_function


def _restart_if_only_informing(number: int, handler: object) -> None:
    is_of_a_loader = str(getattr(handler, "__module__", "")).startswith("torch.utils.data")
    if is_of_a_loader or number in (signal.SIGPROF, signal.SIGVTALRM):
        signal.siginterrupt(number, False)


def _set_handler(original: Original, number: int, handler: Any) -> Any:
    previous = original(number, handler)
    _restart_if_only_informing(number, handler)
    return previous


def install() -> None:
    """Have the kernel restart the calls that a loader's or a profiler's signal interrupts."""
    replace_function(sys.modules["_signal"], "signal", _set_handler)
