"""Where a path really leads, given what the session has written, moved and removed.

The state is on disk, so every process of a session has the same view. For each folder in which
something was changed, the store has:

    changes/KEY/origin      the folder's own path
    changes/KEY/own/NAME    the session's own file, link or folder of that name
    changes/KEY/marks/NAME  empty if the name was removed, or the path of an original that was
                            renamed to it

What the session owns comes first, then a mark, then the original. Inside a folder that the session
owns, files lie in their plain places, so native code can be handed the whole folder.

Importing a module goes through the view, so nothing in it may import one late.

It runs in a session and in every Python that the session starts.
"""

import errno
import os
import stat
import sys
from hashlib import blake2s
from typing import NamedTuple

from loaderdoctor.private_files import system

if sys.platform == "darwin":
    import fcntl

_MOST_LINKS = 40
_MOST_CACHED_FOLDERS = 10_000
_KERNEL_FOLDERS = ("/proc/", "/sys/")
"""Their links name no path that could be followed by hand."""
COUNTER_FILE = "change-count"
"""It lies in the store, and exists once the view has a change."""


class Entry(NamedTuple):
    """A name in a folder."""

    folder: str
    """Where the folder really is."""
    name: str
    location: str | None
    """Where the thing of that name really is. None if there is no such thing."""
    is_redirected: bool
    """Whether the path that was given would lead the kernel anywhere else."""

    @property
    def plain_location(self) -> str:
        """Where the thing would be if the session had changed nothing in its folder."""
        return os.path.join(self.folder, self.name)


def path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return system.readlink(f"/proc/self/fd/{descriptor}")


class View:
    """The file system as a session sees it: the originals, and its store's changes over them."""

    def __init__(self, store: str) -> None:
        self.store = store
        self._changes = os.path.join(store, "changes")
        self._counter = os.path.join(store, COUNTER_FILE)
        self._change_count_when_cached = 0
        self._cached_folders: dict[tuple[str, str], tuple[str, bool]] = {}

    def change_count(self) -> int:
        """How many changes to the view have been counted.

        While it is 0, every path leads where it says.
        """
        # Each stat of the program's comes here, and a failed one would be slow.
        return system.stat(self._counter).st_size if system.access(self._counter, os.F_OK) else 0

    def count_change(self) -> None:
        """Raise the count, so that each process of the session drops the folders that it has
        cached.
        """
        system.append_bytes(self._counter, b".")

    def is_in_store(self, location: str) -> bool:
        return system.is_inside(location, self.store)

    def changes_of(self, folder: str) -> str:
        """The folder in the store that holds the changes to `folder`.

        A folder of the session's own keeps its inode when it is renamed, but not its path.
        """
        if self.is_in_store(folder):
            return os.path.join(self._changes, str(system.stat(folder).st_ino))
        key = blake2s(os.fsencode(os.path.normcase(folder)), digest_size=12).hexdigest()
        return os.path.join(self._changes, key)

    def own_location(self, folder: str, name: str) -> str:
        """Where the session's own file of that name is, or would be."""
        if self.is_in_store(folder):
            return os.path.join(folder, name)
        return os.path.join(self.changes_of(folder), "own", name)

    def mark_location(self, folder: str, name: str) -> str:
        """Where the mark is, or would be, that says that the name was removed or renamed to."""
        return os.path.join(self.changes_of(folder), "marks", name)

    def shown(self, location: str) -> str:
        """The path by which the session knows something in the store."""
        if not system.is_inside(location, self._changes):
            return location
        key, _, *rest = os.path.relpath(location, self._changes).split(os.sep)
        origin = system.read_bytes(os.path.join(self._changes, key, "origin"))
        return os.path.join(os.fsdecode(origin), *rest)

    def member(self, folder: str, name: str) -> str | None:
        """Where the thing of that name in `folder` really is, or None if the view has none."""
        plain = os.path.join(folder, name)
        if system.exists(self.changes_of(folder)):
            if system.exists(own := self.own_location(folder, name)):
                return own
            if system.exists(mark := self.mark_location(folder, name)):
                return os.fsdecode(system.read_bytes(mark)) or None
        return plain if system.exists(plain) else None

    def has_changes(self, folder: str) -> bool:
        return system.exists(self.changes_of(folder))

    def status_with_changes(self, folder: str, status: os.stat_result) -> os.stat_result:
        """The folder's `status`, with the time at which the session last changed its names."""
        if not self.has_changes(folder):
            return status
        parts = (os.path.join(self.changes_of(folder), part) for part in ("own", "marks"))
        latest = max(status, *map(system.stat, parts), key=lambda one: one.st_mtime_ns)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        fields |= {"st_mtime": latest.st_mtime, "st_mtime_ns": latest.st_mtime_ns}
        numbers = list(status)
        numbers[stat.ST_MTIME] = latest[stat.ST_MTIME]
        named_only = {name: fields[name] for name in fields.keys() - set(status.__match_args__)}
        return os.stat_result(numbers, named_only)

    def has_changes_under(self, folder: str) -> bool:
        """Whether it has changes, or a folder in it does. `folder` is a real location."""
        keys = system.listdir(self._changes) if system.exists(self._changes) else ()
        origins = (system.read_bytes(os.path.join(self._changes, key, "origin")) for key in keys)
        return any(system.is_inside(os.fsdecode(origin), folder) for origin in origins)

    def members(self, folder: str) -> dict[str, str]:
        """By name, where each thing in the folder really is."""
        locations = {name: os.path.join(folder, name) for name in system.listdir(folder)}
        if self.has_changes(folder):
            changes = self.changes_of(folder)
            for kind in ("marks", "own"):
                for name in system.listdir(os.path.join(changes, kind)):
                    if location := self.member(folder, name):
                        locations[name] = location
                    else:
                        locations.pop(name, None)
        return locations

    def find(
        self, path: str, follow: bool = True, dir_fd: int | None = None, to_change: bool = False
    ) -> Entry:
        """The entry that `path` leads to. `follow` says whether to follow a link at its end.

        It raises what the kernel would if a folder on the way is missing. Other programs may have
        swapped a link since it was last followed, so for a change the path is always walked anew.
        """
        if not path:
            raise system.error(errno.ENOENT)
        count = self.change_count()
        if (
            to_change
            or count != self._change_count_when_cached
            or len(self._cached_folders) > _MOST_CACHED_FOLDERS
        ):
            self._cached_folders = {}
            self._change_count_when_cached = count
        start = ""
        if sys.platform == "win32":  # Windows settles ".." and drive letters by the text alone.
            path = os.path.abspath(os.path.join(self.shown(system.getcwd()), path))
        elif not os.path.isabs(path):
            start = system.getcwd() if dir_fd is None else path_of_descriptor(dir_fd)
        return self._find(start, path, follow, _MOST_LINKS)

    def status_of_member(self, folder: str, name: str, follow: bool) -> os.stat_result:
        """The stat of `name` in `folder`.

        `folder` is a real location, which may be under a name that has been removed.
        """
        if location := self._find(folder, name, follow, _MOST_LINKS).location:
            return system.lstat(location)
        raise system.error(errno.ENOENT)

    def _find(self, start: str, path: str, follow: bool, links_left: int) -> Entry:
        """The entry that `path` leads to from the real folder `start`, one name at a time."""
        above, name = os.path.split(path)
        if not name and above == path:
            return Entry(folder=path, name="", location=path, is_redirected=False)  # The root.
        if not name:
            return self._find(start, above, follow=True, links_left=links_left)  # A final slash.
        folder, is_redirected = self._find_folder(start, above, links_left)
        if name == os.curdir:
            parent, folder_name = os.path.split(folder)
            return Entry(parent, folder_name, folder, is_redirected)
        if name == os.pardir:
            shown = self.shown(folder)
            entry = self._find("", os.path.dirname(shown), follow=True, links_left=links_left)
            is_redirected = is_redirected or entry.is_redirected or shown != folder
            return entry._replace(is_redirected=is_redirected)
        plain = os.path.join(folder, name)
        if plain.startswith(_KERNEL_FOLDERS):
            return Entry(folder, name, plain, is_redirected)
        location = self.member(folder, name)
        if location != plain and (location or system.exists(plain)):
            is_redirected = True
        if not (follow and location and stat.S_ISLNK(system.mode_of(location) or 0)):
            return Entry(folder, name, location, is_redirected)
        if not links_left:
            raise system.error(errno.ELOOP)
        entry = self._find(
            folder, system.readlink(location), follow=True, links_left=links_left - 1
        )
        return entry._replace(is_redirected=is_redirected or entry.is_redirected)

    def _find_folder(self, start: str, path: str, links_left: int) -> tuple[str, bool]:
        """Where the folder really is, and whether that is not where the path says."""
        if not path:
            return start, False
        if known := self._cached_folders.get((start, path)):
            return known
        entry = self._find(start, path, follow=True, links_left=links_left)
        if entry.location is None:
            raise system.error(errno.ENOENT)
        if not stat.S_ISDIR(system.stat(entry.location).st_mode):
            raise system.error(errno.ENOTDIR)
        self._cached_folders[start, path] = entry.location, entry.is_redirected
        return entry.location, entry.is_redirected
