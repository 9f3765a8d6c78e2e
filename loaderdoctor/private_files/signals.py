"""Keeps a signal that only informs from failing a call that waits for the gatekeeper.

Python's handlers make a waiting call fail with EINTR, which no code expects of `mkdir` or of a
native `open`. A DataLoader sets one for SIGCHLD. Other signals are left alone, since a program may
use them to end a wait.

It runs on Linux, in a session and in every Python that the session starts.
"""

import signal
import sys
from typing import Any

from loaderdoctor.private_files.replacing import Original, replace_function

_ONLY_INFORMING = ("SIGCHLD", "SIGPROF", "SIGVTALRM", "SIGWINCH")


def install() -> None:
    """Have the kernel restart the calls that those signals interrupt, whatever their handlers."""
    numbers = [getattr(signal, name) for name in _ONLY_INFORMING]

    def set_handler(original: Original, number: int, handler: Any) -> Any:
        previous = original(number, handler)
        if number in numbers:
            signal.siginterrupt(number, False)
        return previous

    for number in numbers:  # A forked session has its caller's handlers.
        signal.siginterrupt(number, False)
    replace_function(sys.modules["_signal"], "signal", set_handler)
