"""Counts this process's changes to files, and remembers the top-level lines that made one.

A spawned worker runs those lines again, unless they are under a main guard. It runs in a session.
"""

import sys
from types import FrameType

lines: set[tuple[str, int]] = set()
"""Each is a file and a line number."""
change_count = 0


def note_change() -> None:
    """Note the line of the innermost module that is being run, if this thread runs one."""
    global change_count
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        if frame.f_code.co_filename.startswith("<frozen importlib"):  # It writes bytecode.
            return
        frame = frame.f_back
    change_count += 1
    if frame:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
