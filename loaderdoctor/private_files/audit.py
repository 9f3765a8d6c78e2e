"""Refuses a write that goes round the session's view, where there is no overlay.

Python announces each of its own file operations. This catches the few that os_functions.py cannot
replace: _io.FileIO, sqlite3.Connection, and a function that an object took before the probe began.

It runs in a session and in every Python that the session starts.
"""

import errno
import os
import sys
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.changes import WRITING_FLAGS, Changes

_OUR_FOLDER = os.path.dirname(__file__)
_PATHS_CHANGED = {
    "open": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.mkdir": (0,),
    "os.truncate": (0,),
    "os.rename": (0, 1),
    "os.link": (0, 1),
    "os.symlink": (1,),
    "sqlite3.connect": (0,),
}
"""For each event, the positions of its paths."""


def paths_changed(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The paths of the files that an audit event is about to change."""
    if event not in _PATHS_CHANGED or (event == "open" and not arguments[2] & WRITING_FLAGS):
        return []
    given = (arguments[position] for position in _PATHS_CHANGED[event])
    paths = (os.fsdecode(path) for path in given if not isinstance(path, int))
    return [path for path in paths if path not in ("", ":memory:")]


def install(changes: Changes) -> None:
    """Add an audit hook that raises PermissionError when a write would reach an original."""

    def refuse_direct_changes(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PATHS_CHANGED:  # Most events are none of these, and each costs a call.
            return
        paths = paths_changed(event, arguments)
        if paths and sys._getframe(1).f_code.co_filename.startswith(_OUR_FOLDER):
            return
        for path in paths:
            entry = changes.view.find(path, to_change=True)
            is_there = system.exists(entry.plain_location)
            changed = entry.plain_location if is_there else entry.folder
            if entry.is_redirected or not changes.originals.can_change(changed):
                raise PermissionError(errno.EACCES, "Permission denied by loaderdoctor", path)

    sys.addaudithook(refuse_direct_changes)
