"""Refuses the writes of the user's code that has to run in the caller, which has no private view.

Where the caller cannot be forked, pickling a live object runs its hooks there. It runs in the
supervisor.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from loaderdoctor.model.errors import UsageError
from loaderdoctor.private_files.audit import paths_changed

_refused: ContextVar[list[str]] = ContextVar("refused")
"""The paths that were refused. It is set only in a thread whose writes are being refused."""


def _is_importing_a_library() -> bool:
    """Whether an installed module is being imported, which may make a cache of its own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if not (frame and frame.f_back and "-packages" in frame.f_code.co_filename):
        return False
    return frame.f_back.f_code.co_filename.startswith("<frozen importlib")


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    refused = _refused.get(None)
    if refused is None:
        return
    for path in paths_changed(event, arguments):
        changes_nothing = path == os.devnull or (event == "os.mkdir" and os.path.isdir(path))
        if not (changes_nothing or "__pycache__" in path or _is_importing_a_library()):
            refused.append(path)
            raise PermissionError(f"loaderdoctor does not let this process change {path}")


@cache
def _add_hook() -> None:
    sys.addaudithook(_refuse)  # Python cannot remove it again.


@contextmanager
def writes_refused(target: str) -> Iterator[None]:
    """Refuse this thread's changes to files. If it tries one, the block ends with UsageError."""
    _add_hook()
    refused: list[str] = []
    token = _refused.set(refused)
    try:
        yield
    finally:
        _refused.reset(token)
        if refused:
            raise UsageError(
                f"{target} writes to {refused[0]} when it is pickled or measured, and that would "
                "happen in your own process. Pass a function that builds it instead."
            ) from None
