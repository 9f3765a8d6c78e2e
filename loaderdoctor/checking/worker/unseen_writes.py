"""Sees a write that the private view could not show to every reader.

It runs in each reading process.
"""

import os
from traceback import walk_tb

import psutil

from loaderdoctor.private_files import os_functions, os_reading, unseen_writes
from loaderdoctor.private_files.areas import WAY_OUT

PROGRAM_FAILED = (
    "a program that the stream ran has failed, and on this machine it cannot write or see private "
    f"files. {WAY_OUT}"
)


def _large_map_written() -> str | None:
    """The name of its file. A page of a private map is anonymous once it has been written."""
    if not unseen_writes.mapped_privately:
        return None
    maps = psutil.Process().memory_maps()
    written = {os.path.basename(one.path) for one in maps if one.anonymous}
    return min(unseen_writes.mapped_privately & written, default=None)


def why_a_write_is_unseen() -> str | None:
    """A clause on such a write by this process, or None if it has made none."""
    if name := _large_map_written():
        return f"{name} is too large to be copied, so no process saw what another wrote into it"
    if name := min(unseen_writes.not_appended_to, default=None):
        return f"{name} is too large to be copied, so what was appended to it was dropped"
    if name := min(unseen_writes.copied_while_mapped, default=None):
        return f"{name} was copied to keep it safe, and an earlier map of it shows the original"
    if name := min(unseen_writes.named_to_a_shell, default=None):
        return f"your code replaced {name}, and on this machine a shell still reads the original"
    return None


def is_from_python_file_call(error: BaseException) -> bool:
    """Whether one of the view's replacements for `open` or a function of `os` raised it."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return not {os_functions.__name__, os_reading.__name__}.isdisjoint(modules)
