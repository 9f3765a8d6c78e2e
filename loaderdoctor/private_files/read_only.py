"""Refuses the writes of the user's code that has to run in the caller, which has no private view.

Where the caller cannot be forked, pickling a live object runs its hooks there. It runs in the
supervisor.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from loaderdoctor.internals.patching import replaced
from loaderdoctor.model.errors import UsageError
from loaderdoctor.private_files.audit import paths_changed
from loaderdoctor.private_files.native_paths import is_path

_NATIVE_WRITERS = (
    ("torch._C", "PyTorchFileWriter.__init__"),
    ("torch._C", "ScriptModule.save"),
    ("torch._C", "ScriptFunction.save"),
    ("safetensors.torch", "serialize_file"),
    ("safetensors.numpy", "serialize_file"),
    ("h5py", "File.__init__"),
)
"""Each is a module, and a function's dotted name in it."""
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


def _refuse(path: str) -> None:
    """Raise PermissionError if this thread's writes are being refused."""
    refused = _refused.get(None)
    if refused is None or path == os.devnull or "__pycache__" in path or _is_importing_a_library():
        return
    refused.append(path)
    raise PermissionError(f"loaderdoctor does not let this process change {path}")


def _refuse_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _refused.get(None) is None:
        return
    for path in paths_changed(event, arguments):
        if not (event == "os.mkdir" and os.path.isdir(path)):
            _refuse(path)


def _refusing_writer(original: Callable[..., Any]) -> Callable[..., Any]:
    """Guard a function whose second argument is the file that it writes."""

    def write(first: Any, *more: Any, **keywords: Any) -> Any:
        if more and is_path(more[0]):
            _refuse(os.fsdecode(more[0]))
        return original(first, *more, **keywords)

    return write


def _refusing_hdf5_file(original: Callable[..., Any]) -> Callable[..., Any]:
    def open_file(file: Any, name: Any, mode: str = "r", *more: Any, **keywords: Any) -> None:
        if mode != "r" and is_path(name):
            _refuse(os.fsdecode(name))
        original(file, name, mode, *more, **keywords)

    return open_file


def _dropping_records(original: Callable[..., Any]) -> Callable[..., Any]:
    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if _refused.get(None) is None:
            original(logger, record)

    return handle


def _guarded_writers() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """For each writer that no audit hook hears of: its holder, its name, and a guarded one."""
    yield logging.Logger, "handle", _dropping_records(logging.Logger.handle)  # Its file is open.
    for module, path in _NATIVE_WRITERS:
        holder_name, _, name = path.rpartition(".")
        holder = sys.modules.get(module)
        if holder_name:
            holder = getattr(holder, holder_name, None)
        if holder and name in vars(holder):  # A release may lack any of these.
            guard = _refusing_hdf5_file if module == "h5py" else _refusing_writer
            yield holder, name, guard(getattr(holder, name))


@cache
def _add_hook() -> None:
    sys.addaudithook(_refuse_event)  # Python cannot remove it again.


@contextmanager
def writes_refused(target: str) -> Iterator[None]:
    """Refuse this thread's changes to files. If it tries one, the block ends with UsageError."""
    _add_hook()
    refused: list[str] = []
    token = _refused.set(refused)
    try:
        with ExitStack() as guards:
            for holder, name, guarded in _guarded_writers():
                guards.enter_context(replaced(holder, name, guarded))
            yield
    finally:
        _refused.reset(token)
        if refused:
            raise UsageError(
                f"{target} writes to {refused[0]} when it is pickled or measured, and that would "
                "happen in your own process. Pass a function that builds it instead."
            ) from None
