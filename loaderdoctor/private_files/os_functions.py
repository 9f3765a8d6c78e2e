"""Routes Python's own file operations through the session's view.

pathlib, shutil, tempfile, glob, NumPy, Pillow and the import system all end in these functions.
Each method takes the function that it replaces, and then that function's own arguments.

It runs in a session and in every Python that the session starts.
"""

import errno
import genericpath
import io
import os
import stat
import sys
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.changes import WRITING_FLAGS, Changes
from loaderdoctor.private_files.mapping import map_read_only_files_privately
from loaderdoctor.private_files.moves import Moves
from loaderdoctor.private_files.os_reading import ReadingFunctions, errors_naming
from loaderdoctor.private_files.replacing import (
    Original,
    replace_constructor,
    replace_function,
    replacement_of,
)
from loaderdoctor.private_files.view import Entry, path_of_descriptor

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_NAMELESS_FILE = getattr(os, "O_TMPFILE", None)
_READERS = ("access", "statvfs", "getxattr", "listxattr")
_ATTRIBUTE_SETTERS = (
    "chmod",
    "chown",
    "utime",
    "chflags",
    "setxattr",
    "removexattr",
    "fchmod",
    "fchown",
)


class OsFunctions(ReadingFunctions):
    """Adds replacements for the functions that open a path or change it."""

    def __init__(self, changes: Changes) -> None:
        super().__init__(changes)
        self._moves = Moves(changes)

    def _to_change(self, path: Any, follow: bool = False, dir_fd: int | None = None) -> Entry:
        """The entry for a path that is about to be changed. By default a link is not followed."""
        return self._view.find(os.fsdecode(path), follow, dir_fd, to_change=True)

    def _refuse_pipe_of_another_program(self, path: Any, dir_fd: int | None = None) -> None:
        """Raise PermissionError for a named pipe that the session did not make.

        What is read from it would be missing for its real reader.
        """
        if isinstance(path, int) or not hasattr(os, "mkfifo"):
            return
        try:
            location = self._to_read(path, dir_fd=dir_fd)
            is_pipe = stat.S_ISFIFO(system.stat(location, dir_fd=dir_fd).st_mode)
        except (OSError, TypeError, ValueError):  # Opening it will say what is wrong.
            return
        if not is_pipe:
            return
        entry = self._to_change(path, follow=True, dir_fd=dir_fd)
        if self._changes.originals.is_original(entry.location or entry.plain_location):
            self._changes.note_refusal(f"{entry.name} is a named pipe, so it was not opened")
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    def open_descriptor(
        self,
        original: Original,
        path: Any,
        flags: int,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> Any:
        """Replaces os.open. A file that is opened for writing is first made private."""
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & _NO_FOLLOW or is_exclusive)
        self._refuse_pipe_of_another_program(path, dir_fd)
        with errors_naming(path):
            if not flags & WRITING_FLAGS:
                return original(self._to_read(path, follow, dir_fd), flags, mode, dir_fd=dir_fd)
            if _NAMELESS_FILE and flags & _NAMELESS_FILE == _NAMELESS_FILE:
                return original(self._changes.areas.temporary_folder, flags, mode)
            opening = self._changes.open(self._to_change(path, follow, dir_fd), flags)
            if opening.is_read_only:
                map_read_only_files_privately()
                flags &= ~(WRITING_FLAGS | os.O_APPEND)
            return original(opening.location, flags, mode)

    def _opener(self, path: Any, flags: int) -> int:
        """An opener for the built-in `open`, which goes through the view."""
        return int(self.open_descriptor(system.open, path, flags, 0o666))

    def open_file(
        self,
        original: Original,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        """Replaces the built-in `open`, by giving it our opener.

        With an opener, the file object keeps the name that the program gave.
        """
        only_reads = mode in ("r", "rb", "rt")
        if opener is None and (not only_reads or self._view.change_count()):
            opener = self._opener
        elif opener is None:
            self._refuse_pipe_of_another_program(file)
        return original(file, mode, buffering, encoding, errors, newline, closefd, opener)

    def open_raw_file(
        self,
        original: Original,
        file: Any,
        mode: str = "r",
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        """Replaces io.FileIO, with which an older torch saves to a path that is not ASCII."""
        return original(file, mode, closefd, opener or self._opener)

    def truncate(self, original: Original, path: Any, length: int) -> None:
        if isinstance(path, int):
            original(path, length)
            return
        flags = os.O_WRONLY if length else os.O_WRONLY | os.O_TRUNC
        descriptor = self.open_descriptor(system.open, path, flags)
        try:
            original(descriptor, length)
        finally:
            system.close(descriptor)

    def create(
        self,
        original: Original,
        path: Any,
        *arguments: Any,
        dir_fd: int | None = None,
        **keywords: Any,
    ) -> None:
        """Replaces os.mkdir, os.mkfifo and os.mknod, which make something under a new name."""
        with errors_naming(path):
            entry = self._to_change(os.fsdecode(path).rstrip("/") or "/", dir_fd=dir_fd)
            system.retried(original)(
                self._changes.location_to_create(entry), *arguments, **keywords
            )

    def symlink(
        self, original: Original, src: Any, dst: Any, *arguments: Any, **keywords: Any
    ) -> None:
        def make(location: str, *more: Any, **options: Any) -> None:
            original(src, location, *more, **options)

        self.create(make, dst, *arguments, **keywords)

    def unlink(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        with errors_naming(path):
            self._changes.remove(self._to_change(path, dir_fd=dir_fd), as_folder=False)

    def rmdir(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        with errors_naming(path):
            if os.path.basename(os.fsdecode(path)) == os.curdir:
                raise system.error(errno.EINVAL)
            self._changes.remove(self._to_change(path, dir_fd=dir_fd), as_folder=True)

    def rename(
        self,
        original: Original,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with errors_naming(src, dst):
            source = self._to_change(src, dir_fd=src_dir_fd)
            target = self._to_change(dst, dir_fd=dst_dir_fd)
            if sys.platform == "win32" and original.__name__ == "rename" and target.location:
                raise system.error(errno.EEXIST)
            self._moves.rename(source, target)

    def link(self, original: Original, src: Any, dst: Any, **keywords: Any) -> None:
        with errors_naming(src, dst):
            follow = keywords.get("follow_symlinks", True)
            source = self._to_change(src, follow, keywords.get("src_dir_fd"))
            self._moves.link(source, self._to_change(dst, dir_fd=keywords.get("dst_dir_fd")))

    def set_attributes(
        self, original: Original, path: Any, *arguments: Any, **keywords: Any
    ) -> None:
        """Replaces os.chmod, os.utime and their like.

        A change that cannot be kept private is dropped.
        """
        if isinstance(path, int):
            can_change = self._changes.originals.can_change_attributes
            if sys.platform == "win32" or can_change(path_of_descriptor(path)):
                system.retried(original)(path, *arguments, **keywords)
            return
        follow = keywords.get("follow_symlinks", not original.__name__.startswith("l"))
        with errors_naming(path):
            entry = self._to_change(path, follow, keywords.get("dir_fd"))
            if location := self._changes.location_for_attributes(entry):
                system.retried(original)(location, *arguments, **keywords)


def _bypass_windows_shortcuts() -> None:
    """Make os.path's tests and shutil's copy go through os.stat and open.

    From Python 3.12, they go to Windows directly.
    """
    for name in ("exists", "lexists", "isdir", "isfile", "islink"):
        if hasattr(genericpath, name):
            setattr(os.path, name, getattr(genericpath, name))
    vars(sys.modules["_winapi"]).pop("CopyFile2", None)


def install(changes: Changes) -> None:
    """Replace the file functions of `os` and `io` in this Python."""
    functions = OsFunctions(changes)
    methods: dict[str, Original] = {
        **dict.fromkeys((*_READERS, "chdir"), functions.read),
        **dict.fromkeys(("lstat", "readlink"), functions.read_link),
        **dict.fromkeys(("getcwd", "getcwdb"), functions.getcwd),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), functions.create),
        **dict.fromkeys(("unlink", "remove"), functions.unlink),
        **dict.fromkeys(("rename", "replace"), functions.rename),
        **dict.fromkeys((*_ATTRIBUTE_SETTERS, "lchmod", "lchown"), functions.set_attributes),
        "stat": functions.stat,
        "access": functions.access,
        "listdir": functions.listdir,
        "scandir": functions.scandir,
        "open": functions.open_descriptor,
        "truncate": functions.truncate,
        "symlink": functions.symlink,
        "link": functions.link,
        "rmdir": functions.rmdir,
    }
    for name, method in methods.items():
        replace_function(os, name, method)
    replace_function(io, "open", functions.open_file)
    if not changes.areas.covers_every_mount:
        replace_constructor(io, "FileIO", functions.open_raw_file)
    for name in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):
        supporting = getattr(os, f"supports_{name}")  # shutil looks its functions up in these.
        supporting.update([replacement_of(function) for function in supporting])
    if sys.platform == "win32":
        _bypass_windows_shortcuts()
