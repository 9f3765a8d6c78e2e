"""Sees which code runs, and which native calls it makes, while a sample is read.

Any process may use it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from loaderdoctor.objects.ownership import is_our_file, is_user_file


class Trace:
    """The functions that have run while it was recording."""

    def __init__(self, after_native_call: Callable[[Any], None] | None = None) -> None:
        self.codes: set[CodeType] = set()
        self.took_process_lock = False
        self.after_native_call = after_native_call

    @property
    def names(self) -> set[str]:
        """Every global and attribute name that the code which ran can mention."""
        return {name for code in self.codes for name in code.co_names}

    @property
    def names_in_user_code(self) -> set[str]:
        """Those of `names` that the user's own code can mention."""
        own = (code for code in self.codes if is_user_file(code.co_filename))
        return {name for code in own for name in code.co_names}

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Note a call outside our own files. This is the profile function while recording."""
        if is_our_file(frame.f_code.co_filename):
            return
        if event == "call":
            self.codes.add(frame.f_code)
        elif event in ("c_call", "c_return"):
            holder = type(getattr(function, "__self__", None)).__name__
            if holder == "SemLock" or function.__name__ in ("flock", "lockf"):
                self.took_process_lock = True
            if self.after_native_call:
                self.after_native_call(function)

    @contextmanager
    def recording(self) -> Iterator[None]:
        previous = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(previous)
