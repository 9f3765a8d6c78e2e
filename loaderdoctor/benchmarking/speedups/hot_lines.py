"""Time by line of the user's own source.

line_profiler needs the functions named beforehand, and pyinstrument reports functions, not lines.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

from loaderdoctor.model.throughput import HotLine
from loaderdoctor.objects.frames import frame_at
from loaderdoctor.objects.ownership import is_user_file

_LINES_KEPT = 5
_SMALLEST_SHARE = 0.02
Line = tuple[str, int]


class LineTimer:
    """A line's time includes the libraries that it calls, but not the user's other lines."""

    def __init__(self) -> None:
        self._seconds: dict[Line | None, float] = defaultdict(float)
        self._lines: list[Line | None] = [None]
        self._since = 0.0

    def _charge(self) -> None:
        now = perf_counter()
        self._seconds[self._lines[-1]] += now - self._since
        self._since = now

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if file == "<string>" or not is_user_file(file):
            return None
        self._charge()
        self._lines.append((file, frame.f_lineno))
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._charge()
        if event == "line":
            self._lines[-1] = frame.f_code.co_filename, frame.f_lineno
        elif event == "return":
            self._lines.pop()
        return self._on_line

    def time(self, function: Callable[[Any], Any], argument: Any) -> None:
        previous, self._since = sys.gettrace(), perf_counter()
        sys.settrace(self._on_call)
        try:
            function(argument)
        finally:
            sys.settrace(previous)
            self._charge()

    def hottest(self) -> tuple[HotLine, ...]:
        total = sum(self._seconds.values())
        shares = [(seconds / total, line) for line, seconds in self._seconds.items() if line]
        return tuple(
            HotLine(frame.file, frame.line, frame.code, share)
            for share, line in sorted(shares, reverse=True)[:_LINES_KEPT]
            if share >= _SMALLEST_SHARE and (frame := frame_at(*line, ""))
        )
