"""The file functions as they were before this package replaced them, which it uses itself.

Any process may use it.
"""

import errno
import os
import stat as modes
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def retried(function: _Function) -> _Function:
    """The function, called again if a signal ends its wait for the gatekeeper."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        while True:
            with suppress(InterruptedError):
                return function(*arguments, **keywords)

    return cast(_Function, call)


access, close, getcwd, listdir, lstat = os.access, os.close, os.getcwd, os.listdir, os.lstat
open, readlink, stat = os.open, os.readlink, os.stat
chmod, link, mkdir = retried(os.chmod), retried(os.link), retried(os.mkdir)
replace, rmdir, symlink = retried(os.replace), retried(os.rmdir), retried(os.symlink)
unlink, utime = retried(os.unlink), retried(os.utime)

_BINARY = getattr(os, "O_BINARY", 0)
_CHUNK_BYTES = 1 << 20


def error(code: int) -> OSError:
    """An OSError of the subclass that the code stands for, such as FileNotFoundError."""
    return OSError(code, os.strerror(code))


def mode_of(path: str) -> int | None:
    """The st_mode of `path`, or None if there is nothing there. A link is not followed."""
    try:
        return lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: str) -> bool:
    return mode_of(path) is not None


def is_folder(path: str) -> bool:
    return modes.S_ISDIR(mode_of(path) or 0)


def is_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it, going by the text alone."""
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(os.path.join(folder, ""))


def read_bytes(path: str) -> bytes:
    descriptor = open(path, os.O_RDONLY | _BINARY)
    try:
        return os.read(descriptor, os.fstat(descriptor).st_size)
    finally:
        close(descriptor)


def append_bytes(path: str, data: bytes) -> None:
    descriptor = open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _BINARY, 0o600)
    try:
        if os.write(descriptor, data) != len(data):
            raise error(errno.ENOSPC)
    finally:
        close(descriptor)


def copy_file(source: str, target: str) -> None:
    """Append the contents of `source` to `target`, and give that the same mode and times."""
    status = stat(source)
    descriptor = open(source, os.O_RDONLY | _BINARY)
    try:
        append_bytes(target, b"")
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            append_bytes(target, chunk)
    finally:
        close(descriptor)
    utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    chmod(target, modes.S_IMODE(status.st_mode))


def make_folders(path: str) -> None:
    if not exists(path):
        make_folders(os.path.dirname(path))
        try:
            mkdir(path)
        except FileExistsError:  # Another process of the session was quicker.
            return
