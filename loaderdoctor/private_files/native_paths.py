"""The path to hand to native code in place of the one that the program gave.

It runs in a session and in every Python that the session starts.
"""

import os
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.changes import Changes, Opening
from loaderdoctor.private_files.view import Entry

READ = os.O_RDONLY
REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATE = os.O_RDWR | os.O_CREAT
LIST = -1
"""Not flags of os.open: the path is read, and may be a folder or a pattern."""
FILL = -2
"""Not flags of os.open: the path is a folder, for files whose names the library chooses."""


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def as_plain_path(path: Any) -> Any:
    """The path that polars and pyarrow mean by one that starts with `~` or `file://`."""
    text = os.fsdecode(path)
    if text.startswith("file://"):
        from urllib.parse import urlsplit
        from urllib.request import url2pathname

        return url2pathname(urlsplit(text).path)
    return os.path.expanduser(text) if text.startswith("~") else path


class NativePaths:
    """Turns the program's paths into real locations.

    A path that needs no redirection is returned as it was given.
    """

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._view = changes.view

    def find(self, path: Any) -> Entry:
        """The entry for `path`, looked up anew, as it must be before a change."""
        return self._view.find(os.fsdecode(path), to_change=True)

    def _leads_there_as_given(self, path: Any, entry: Entry) -> bool:
        """Whether a library finds the entry by `path`, even if it first makes that absolute.

        In a folder of the session's own, os.getcwd gives the path of the original that it hides.
        """
        is_relative_in_store = not os.path.isabs(path) and self._view.is_in_store(entry.folder)
        return not (entry.is_redirected or is_relative_in_store)

    def to_read(self, path: Any) -> Any:
        """The path from which native code should read what the program calls `path`."""
        if not self._view.change_count():
            return path
        try:
            entry = self._view.find(os.fsdecode(path))
        except OSError:  # It may be a URL. If not, the library has its own words for this.
            return path
        if self._leads_there_as_given(path, entry):
            return path
        return entry.location or self._view.own_location(entry.folder, entry.name)

    def to_list(self, path: Any) -> Any:
        """Like `to_read`, for native code that may list a folder, or match a `*` in one.

        If the session has changed anything in the folder, it gets a tree of links in its place.
        """
        folder, pattern = os.fsdecode(path), ""
        if "*" in folder:
            before, star, after = folder.partition("*")
            folder, start = os.path.split(before)
            pattern = start + star + after
        folder = folder or os.curdir
        if not self._view.change_count() or not os.path.isdir(folder):
            return self.to_read(path)
        if not self._view.has_changes_under(str(self.find(folder).location)):
            return os.path.join(self.to_read(folder), pattern) if pattern else self.to_read(path)
        links = os.path.join(self._changes.areas.store, f"links-{os.urandom(8).hex()}")
        for above, _, names in os.walk(folder):
            mirror = os.path.join(links, os.path.relpath(above, folder))
            system.make_folders(os.path.normpath(mirror))
            for name in names:
                original = self._view.find(os.path.join(above, name)).location
                if original:
                    system.symlink(original, os.path.join(mirror, name))
        return os.path.join(links, pattern)

    def opening(self, path: Any, flags: int) -> Opening:
        """How native code should open `path`, given the flags of os.open.

        A path that the library would fail on leads to a folder that does not exist.
        """
        if flags == LIST:
            return Opening(self.to_list(path))
        if flags == READ:
            return Opening(self.to_read(path))
        if flags == FILL:
            if "://" in os.fsdecode(path):
                return Opening(path)
            os.makedirs(path, exist_ok=True)
            return Opening(self.folder_for_new_files(path))
        try:
            entry = self.find(path)
            if flags == REPLACE and entry.location and system.is_folder(entry.location):
                return Opening(self.folder_for_new_files(path))
            opening = self._changes.open(entry, flags)
        except OSError:
            if "://" in os.fsdecode(path):
                return Opening(path)
            return Opening(
                os.path.join(self._changes.areas.store, "absent", os.fsdecode(path).lstrip("/.\\"))
            )
        if opening.location == entry.plain_location and self._leads_there_as_given(path, entry):
            return opening._replace(location=path)
        return opening

    def location_to_create(self, path: Any) -> Any:
        """The path at which native code should make `path`, or where it is if it exists."""
        entry = self.find(path)
        location = entry.location or self._changes.new_location(entry)
        if location == entry.plain_location and self._leads_there_as_given(path, entry):
            return path
        return location

    def folder_for_new_files(self, folder: Any) -> str:
        """Where native code may put files in `folder`, when it chooses their names itself."""
        unused_name = os.urandom(8).hex()
        new_file = self.location_to_create(os.path.join(os.fsdecode(folder), unused_name))
        return str(os.path.dirname(new_file))
