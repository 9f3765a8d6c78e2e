"""Seeing what a process makes that Python would remove at its exit, and removing it."""

import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import wraps
from multiprocessing import process, resource_tracker, util
from pathlib import Path
from typing import Any

Note = Callable[[str, str, bool], None]
"""Takes a kind, a name, and whether the thing is now to be removed at exit."""

_LONGEST_SOCKET_FOLDER = 70
"""The whole path of a socket must fit in about 100 bytes."""
_REMOVERS: dict[str, Callable[[str], None]] = {
    **vars(resource_tracker)["_CLEANUP_FUNCS"],
    "folder": shutil.rmtree,
    "file": os.unlink,
}


def _note_instances(cls: Any, kind: str, note: Note) -> None:
    original = cls.__init__
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        if signature.bind(self, *arguments, **keywords).arguments.get("delete", True):
            note(kind, os.path.abspath(os.fsdecode(self.name)), True)

    cls.__init__ = __init__


def watch_temporaries(note: Note) -> None:
    """This takes over from the resource tracker, which is killed along with its probe.

    The tracker would also destroy shared memory that a probe had only attached to.
    """

    def register(name: str, rtype: str) -> None:
        if rtype != "shared_memory" or sys._getframe(1).f_locals.get("create"):
            note(rtype, name, True)

    def unregister(name: str, rtype: str) -> None:
        note(rtype, name, False)

    vars(resource_tracker).update(register=register, unregister=unregister)
    _note_instances(tempfile.TemporaryDirectory, "folder", note)
    _note_instances(vars(tempfile)["_TemporaryFileWrapper"], "file", note)


def keep_sockets_in(folder: Path, note: Note) -> None:
    config = process.current_process()._config  # type: ignore[attr-defined]
    if len(os.fsencode(folder)) < _LONGEST_SOCKET_FOLDER:
        config["tempdir"] = str(folder)
    else:
        config["tempdir"] = None  # A forked probe must not share the caller's.
        note("folder", util.get_temp_dir(), True)


def remove_temporary(kind: str, name: str) -> None:
    _REMOVERS[kind](name)
