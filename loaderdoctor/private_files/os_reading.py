"""Has Python's own functions that look at a path or list a folder see the session's view.

Each method takes the function that it replaces, and then that function's own arguments.

It runs in a session and in every Python that the session starts.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.listing import ListedEntry, Listing
from loaderdoctor.private_files.replacing import Original
from loaderdoctor.private_files.view import path_of_descriptor


@contextmanager
def errors_naming(path: Any, other: Any = None) -> Iterator[None]:
    """Make an OSError show the path that the program gave, and never one in the store."""
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        if other is not None:
            error.filename2 = os.fspath(other)
        raise


class ReadingFunctions:
    """Replacements for Python's own functions that only look at a path."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._view = changes.view
        self._scratch_name = os.path.basename(changes.areas.scratch_folder)

    def _to_read(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        """The path that the kernel needs. Unless it is redirected, that is the very one given."""
        if isinstance(path, int) or not self._view.change_count():
            return path
        entry = self._view.find(os.fsdecode(path), follow, dir_fd)
        if not entry.is_redirected:
            return path
        if entry.location is None:
            raise system.error(errno.ENOENT)
        return os.fsencode(entry.location) if isinstance(path, bytes) else entry.location

    def read(self, original: Original, path: Any, *arguments: Any, **keywords: Any) -> Any:
        """Replaces a function that only looks at its path, such as os.chdir."""
        if not self._view.change_count():
            return original(path, *arguments, **keywords)
        follow = keywords.get("follow_symlinks", True)
        dir_fd = keywords.get("dir_fd")
        with errors_naming(path):
            return original(self._to_read(path, follow, dir_fd), *arguments, **keywords)

    def stat(self, original: Original, path: Any, **keywords: Any) -> Any:
        """Replaces os.stat. By a folder's time, `import` knows that it has a new module."""
        status = self.read(original, path, **keywords)
        if isinstance(path, int) or not (
            stat.S_ISDIR(status.st_mode) and self._view.change_count()
        ):
            return status
        folder = self._view.find(os.fsdecode(path), dir_fd=keywords.get("dir_fd")).location
        return self._view.status_with_changes(folder, status) if folder else status

    def read_link(self, original: Original, path: Any, *, dir_fd: int | None = None) -> Any:
        """Replaces os.lstat and os.readlink, which do not follow a link."""
        if not self._view.change_count():
            return original(path, dir_fd=dir_fd)
        with errors_naming(path):
            return original(self._to_read(path, follow=False, dir_fd=dir_fd), dir_fd=dir_fd)

    def access(self, original: Original, path: Any, *arguments: Any, **keywords: Any) -> bool:
        try:
            return bool(self.read(original, path, *arguments, **keywords))
        except OSError:
            return False

    def getcwd(self, original: Original) -> Any:
        """The current folder, by the path that the session knows, even if it lies in the store."""
        here = original()
        shown = self._view.shown(os.fsdecode(here))
        return os.fsencode(shown) if isinstance(here, bytes) else shown

    def _is_scratch_folder(self, path: Any) -> bool:
        """Whether the path or descriptor leads to the scratch folder, whose name is unique."""
        text = path_of_descriptor(path) if isinstance(path, int) else os.fsdecode(path)
        return os.path.basename(os.path.normpath(text)) == self._scratch_name

    def _changed_members(self, path: Any) -> tuple[str, list[Any]] | None:
        """Where the folder is, and its names. None if the kernel would list the same.

        The scratch folder looks empty, so that a script that clears TMPDIR leaves the store alone.
        """
        if self._is_scratch_folder(path):
            return self._changes.areas.scratch_folder, []
        if not self._view.change_count():
            return None
        if isinstance(path, int):
            folder = path_of_descriptor(path)
            if not self._view.has_changes(folder):
                return None
            return folder, list(self._view.members(folder))
        with errors_naming(path):
            entry = self._view.find(os.fsdecode(path))
            if entry.location is None:
                raise system.error(errno.ENOENT)
            if not entry.is_redirected and not self._view.has_changes(entry.location):
                return None
            names = list(self._view.members(entry.location))
        is_bytes = isinstance(os.fspath(path), bytes)
        return entry.location, list(map(os.fsencode, names)) if is_bytes else names

    def listdir(self, original: Original, path: Any = None) -> Any:
        changed = self._changed_members(os.curdir if path is None else path)
        return changed[1] if changed else original(path)

    def scandir(self, original: Original, path: Any = None) -> Any:
        given = os.curdir if path is None else path
        if changed := self._changed_members(given):
            folder, names = changed
            return Listing(self._listed(given, folder, name) for name in names)
        if self._view.change_count():
            return Listing(self._with_links_in_view(given, original(path)))
        return original(path)

    def _listed(self, given: Any, folder: str, name: Any) -> ListedEntry:
        """The entry for a name in the real `folder`, which the program has called `given`."""
        path = name if isinstance(given, int) else os.path.join(given, name)
        status = partial(self._view.status_of_member, folder, os.fsdecode(name))
        return ListedEntry(name, path, status)

    def _with_links_in_view(self, given: Any, entries: Any) -> Iterator[Any]:
        """The kernel's own entries, but for links, which may lead to what the session has made."""
        folder = None
        with entries:
            for entry in entries:
                if not entry.is_symlink():
                    yield entry
                    continue
                if folder is None:
                    text = path_of_descriptor(given) if isinstance(given, int) else given
                    folder = os.path.realpath(os.fsdecode(text))
                yield self._listed(given, folder, entry.name)
