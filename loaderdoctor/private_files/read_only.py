"""Refuses the writes of the user's code that has to run in the caller, which has no private view.

Where the caller cannot be forked, pickling a live object runs its hooks there. It runs in the
supervisor.
"""

import logging
import os
import sys
import threading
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

_STARTING_A_PROCESS = ("os.fork", "os.system", "subprocess.Popen", "_winapi.CreateProcess")
_WRITING_THEIR_SECOND_ARGUMENT = (
    ("torch._C", "PyTorchFileWriter.__init__"),
    ("torch._C", "ScriptModule.save"),
    ("torch._C", "ScriptFunction.save"),
    ("safetensors.torch", "serialize_file"),
    ("safetensors.numpy", "serialize_file"),
)
"""Each is a module, and a function's dotted name in it."""
_refused: ContextVar[list[str]] = ContextVar("refused")
"""What was refused, in words. It is set only in a thread whose writes are being refused."""


def _is_importing_a_library() -> bool:
    """Whether an installed module is being imported, which may make a cache of its own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if not (frame and frame.f_back and "-packages" in frame.f_code.co_filename):
        return False
    return frame.f_back.f_code.co_filename.startswith("<frozen importlib")


def _refuse(action: str) -> None:
    """Raise PermissionError if this thread's writes are being refused."""
    refused = _refused.get(None)
    if refused is not None and not _is_importing_a_library():
        refused.append(action)
        raise PermissionError(f"loaderdoctor has stopped code that {action}")


def _refuse_write(path: str) -> None:
    if path != os.devnull and "__pycache__" not in path:
        _refuse(f"writes to {path}")


def _refuse_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _refused.get(None) is None:
        return
    if event in _STARTING_A_PROCESS:  # What it writes could not be refused.
        _refuse("starts a process")
    for path in paths_changed(event, arguments):
        if not (event == "os.mkdir" and os.path.isdir(path)):
            _refuse_write(path)


def _refusing_writer(original: Callable[..., Any]) -> Callable[..., Any]:
    """Guard a function whose second argument is the file that it writes."""

    def write(first: Any, *more: Any, **keywords: Any) -> Any:
        if more and is_path(more[0]):
            _refuse_write(os.fsdecode(more[0]))
        return original(first, *more, **keywords)

    return write


def _refusing_hdf5_file(original: Callable[..., Any]) -> Callable[..., Any]:
    def open_file(file: Any, name: Any, mode: str = "r", *more: Any, **keywords: Any) -> None:
        if mode != "r" and is_path(name):
            _refuse_write(os.fsdecode(name))
        original(file, name, mode, *more, **keywords)

    return open_file


def _refusing_shared_map(original: Callable[..., Any]) -> Callable[..., Any]:
    def from_file(filename: Any, shared: bool | None = None, *more: Any, **keywords: Any) -> Any:
        if shared:
            _refuse_write(os.fsdecode(filename))
        return original(filename, shared, *more, **keywords)

    return from_file


def _dropping_records(original: Callable[..., Any]) -> Callable[..., Any]:
    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if _refused.get(None) is None:
            original(logger, record)

    return handle


def _refusing_threads(original: Callable[..., Any]) -> Callable[..., Any]:
    def start(thread: threading.Thread) -> None:
        _refuse("starts a thread")
        original(thread)

    return start


def _guarded_writers() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """For each writer that no audit hook hears of: its holder, its name, and a guarded one."""
    yield logging.Logger, "handle", _dropping_records(logging.Logger.handle)  # Its file is open.
    yield threading.Thread, "start", _refusing_threads(threading.Thread.start)
    guards = dict.fromkeys(_WRITING_THEIR_SECOND_ARGUMENT, _refusing_writer)
    guards["h5py", "File.__init__"] = _refusing_hdf5_file
    guards["torch", "from_file"] = _refusing_shared_map
    for (module, path), guard in guards.items():
        holder_name, _, name = path.rpartition(".")
        holder = sys.modules.get(module)
        if holder_name:
            holder = getattr(holder, holder_name, None)
        if holder and name in vars(holder):  # A release may lack any of these.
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
                f"{target} {refused[0]} when it is pickled or measured, and that would "
                "happen in your own process. Pass a function that builds it instead."
            ) from None
