"""Follows a remedy's lines of source through edits that were made after it was proposed.

It runs in the supervisor.
"""

import dataclasses
import difflib
from pathlib import Path
from typing import TypeVar

from loaderdoctor.model.code import Frame
from loaderdoctor.model.nesting import with_each_changed
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair

T = TypeVar("T")


def _moved(frame: Frame, before: Project, after: Project) -> Frame:
    """The frame with its line's new number. It raises NoRepair if that is in any doubt."""
    path = Path(frame.file).resolve()
    if path not in after.patched:
        return frame
    old_lines = before.data(path).splitlines()
    new_lines = after.data(path).splitlines()
    line = old_lines[frame.line - 1]
    # If a line like it was added or removed, the two could be taken for each other.
    if old_lines.count(line) == new_lines.count(line):
        matcher = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False)
        for old_start, new_start, length in matcher.get_matching_blocks():
            if old_start < frame.line <= old_start + length:
                return dataclasses.replace(frame, line=frame.line + new_start - old_start)
    raise NoRepair("another repair changes the same line")


def with_lines_moved(value: T, before: Project, after: Project) -> T:
    """A remedy, or a part of one, with each frame of `before` pointing to its line in `after`."""
    return with_each_changed(value, Frame, lambda frame: _moved(frame, before, after))
