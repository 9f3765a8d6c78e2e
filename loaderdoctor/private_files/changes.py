"""Writing and removing in a session's view, so that no original is touched.

It runs in a session and in every Python that the session starts. "Original" and "location" mean
what they do in originals.py.
"""

import errno
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from loaderdoctor.private_files import system, unseen_writes, writing_lines
from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.originals import Originals
from loaderdoctor.private_files.view import Entry, View

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
REFUSALS_FILE = "refusal"
REMOVALS_FILE = "removed"
"""It has the path of each original that was removed or renamed, and a null byte after it."""
LEFT_ALONE_FILE = "left-alone"
"""It says why the first call to a manager of the caller's was refused."""


class Opening(NamedTuple):
    """How to open a file that the session means to write."""

    location: str
    is_read_only: bool = False
    """Whether it is an original that is too large to copy."""


class Changes:
    """Makes a session's changes to files, in its store wherever they would touch an original."""

    def __init__(self, areas: Areas) -> None:
        self.areas = areas
        self.view = View(areas.store)
        self.originals = Originals(areas)

    def temporary_location(self) -> str:
        """A new, unused path in the store."""
        return os.path.join(self.areas.store, f"staged-{os.urandom(8).hex()}")

    def _make_changes_folder(self, folder: str) -> None:
        """Make the store's folder for the changes to `folder`."""
        changes = self.view.changes_of(folder)
        if not system.exists(changes):
            staged = self.temporary_location()
            for part in ("own", "marks"):
                system.make_folders(os.path.join(staged, part))
            system.append_bytes(os.path.join(staged, "origin"), os.fsencode(folder))
            system.make_folders(os.path.dirname(changes))
            try:
                system.replace(staged, changes)
            except OSError:
                if not system.exists(changes):  # Or another process of the session has made it.
                    raise
        self.view.count_change()

    def mark(self, entry: Entry, original: str) -> None:
        """Have the name stand for `original`, or for nothing if that is empty."""
        self._make_changes_folder(entry.folder)
        staged = self.temporary_location()
        system.append_bytes(staged, os.fsencode(original))
        system.replace(staged, self.view.mark_location(entry.folder, entry.name))
        self.view.count_change()

    def hide_what_is_beneath(self, entry: Entry) -> None:
        """Mark the name as removed, if something would show once the session's own file has gone.

        Afterwards, the name may be that of a file which another worker has just made.
        """
        if entry.location == self.view.own_location(entry.folder, entry.name):
            is_over_another = entry.location != entry.plain_location
            if self.is_marked(entry) or (is_over_another and system.exists(entry.plain_location)):
                self.mark(entry, "")

    def own_location(self, entry: Entry) -> str:
        """Where the session keeps its own file of this name.

        The folder for it is made if need be.
        """
        if not self.view.is_in_store(entry.folder):
            self._make_changes_folder(entry.folder)
        return self.view.own_location(entry.folder, entry.name)

    def is_marked(self, entry: Entry) -> bool:
        return system.exists(self.view.mark_location(entry.folder, entry.name))

    def can_move(self, entry: Entry) -> bool:
        """Whether the thing itself may be moved or removed, rather than only its name."""
        if entry.location == self.view.own_location(entry.folder, entry.name):
            return True
        if not entry.location or self.is_marked(entry):
            return False
        return self.originals.can_change(entry.location)

    @staticmethod
    def require_permission(location: str) -> None:
        """Raise PermissionError unless the user may write to `location`.

        A program may rely on being refused, and then write elsewhere.
        """
        if system.access(location, os.W_OK):
            return
        system.stat(location)  # It raises if the thing has been removed.
        if not system.access(location, os.W_OK):  # Or it was removed, and has been made again.
            raise system.error(errno.EACCES)

    def new_location(self, entry: Entry) -> str:
        """Where to make something under this name, in place of whatever has it now."""
        self.require_permission(entry.folder)
        if entry.location and self.can_move(entry):
            return entry.location
        is_free = not (entry.location or self.is_marked(entry))
        if is_free and self.originals.can_change(entry.folder):
            return entry.plain_location
        return self.own_location(entry)

    def location_to_create(self, entry: Entry) -> str:
        """Where to make something under this name.

        It raises FileExistsError if the name is taken.
        """
        if entry.location:
            raise system.error(errno.EEXIST)
        return self.new_location(entry)

    def _own_copy(self, entry: Entry, with_contents: bool) -> str:
        """Give the session its own copy of the file, or an empty one, and return its location."""
        assert entry.location
        staged = self.temporary_location()
        own = self.own_location(entry)
        if with_contents:
            system.copy_file(entry.location, staged)
        else:
            system.append_bytes(staged, b"")
            system.chmod(staged, stat.S_IMODE(system.stat(entry.location).st_mode))
        with suppress(FileExistsError):  # Two processes that open one lock file must share it.
            system.link(staged, own)
        system.unlink(staged)
        return own

    def open(self, entry: Entry, flags: int) -> Opening:
        """Prepare a file to be written, by a copy if need be, and return how to open it.

        `flags` are those of os.open.
        """
        try:
            return self._open(entry, flags)
        except FileNotFoundError:  # Another worker may have removed it since it was looked up.
            if entry.location is None:
                raise
            return self._open(entry._replace(location=None), flags)

    def _open(self, entry: Entry, flags: int) -> Opening:
        is_special = entry.location and not stat.S_ISREG(system.lstat(entry.location).st_mode)
        if not (is_special or flags & os.O_APPEND):
            writing_lines.note_change()
        if entry.location is None:
            if not flags & os.O_CREAT:
                raise system.error(errno.ENOENT)
            return Opening(self.new_location(entry))
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise system.error(errno.EEXIST)
        if is_special:
            return Opening(entry.location)
        self.require_permission(entry.location)
        keeps_contents = not flags & os.O_TRUNC
        if self.originals.is_too_large_to_copy(entry.location):
            return self._open_large(entry, flags)
        if keeps_contents:
            self.originals.count_copy(entry.location)
        if keeps_contents and flags & os.O_RDWR and self.originals.is_original(entry.location):
            unseen_writes.note_copy(entry.location)
        if self.originals.can_change(entry.location):
            return Opening(entry.location)
        return Opening(self._own_copy(entry, keeps_contents))

    def _open_large(self, entry: Entry, flags: int) -> Opening:
        """Prepare a file that is too large to copy: it is emptied, stood in for or only read."""
        assert entry.location
        if flags & os.O_TRUNC and self.can_move(entry):
            system.unlink(entry.location)  # The kernel may copy a file before it empties it.
            system.append_bytes(entry.location, b"")
            return Opening(entry.location)
        if flags & os.O_TRUNC:
            return Opening(self._own_copy(entry, with_contents=False))
        if flags & os.O_APPEND and flags & os.O_WRONLY:  # A long log: its new lines are dropped.
            unseen_writes.not_appended_to.add(entry.name)
            dropped = self.temporary_location()
            system.append_bytes(dropped, b"")
            return Opening(dropped)
        self.note_too_large(entry.location)
        return Opening(entry.location, is_read_only=True)

    def note_refusal(self, reason: str) -> None:
        """Save why a write was refused, so that a report can say. The first reason is kept."""
        refusals = os.path.join(self.areas.store, REFUSALS_FILE)
        if not system.exists(refusals):
            system.append_bytes(refusals, os.fsencode(reason))

    def note_too_large(self, location: str) -> None:
        name = os.path.basename(location)
        self.note_refusal(f"{name} is too large to be copied, so it was opened read-only")

    def location_for_attributes(self, entry: Entry) -> str | None:
        """Where to change a mode, an owner or a time. None if the change is to be dropped."""
        if entry.location is None:
            raise system.error(errno.ENOENT)
        if self.originals.costs_a_copy(entry.location):
            return None
        if self.originals.can_change_attributes(entry.location):
            # Without privileges, the overlay copies the whole file for that.
            is_copied = self.areas.has_user_namespace and self.originals.is_original(entry.location)
            if is_copied and not self.originals.take_copy_for_attributes(entry.location):
                return None
            return entry.location
        is_file = stat.S_ISREG(system.mode_of(entry.location) or 0)
        if is_file and self.originals.take_copy_for_attributes(entry.location):
            return self._own_copy(entry, with_contents=True)
        return None

    def note_removal(self, location: str) -> None:
        if self.originals.is_original(location):
            removals = os.path.join(self.areas.store, REMOVALS_FILE)
            system.append_bytes(removals, os.fsencode(location) + b"\0")

    def require_removable(self, entry: Entry, as_folder: bool) -> str:
        """Return the entry's location, or raise what the kernel would for removing it."""
        if entry.location is None:
            raise system.error(errno.ENOENT)
        if system.is_folder(entry.location) != as_folder:
            raise system.error(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self.view.members(entry.location):
            raise system.error(errno.ENOTEMPTY)
        self.require_permission(entry.folder)
        return entry.location

    def remove(self, entry: Entry, as_folder: bool) -> None:
        """Remove a file or an empty folder from the view. An original is only hidden."""
        if as_folder and entry.location and self.areas.holds_scratch_folder(entry.location):
            return
        writing_lines.note_change()
        location = self.require_removable(entry, as_folder)
        self.note_removal(location)
        # An original that was renamed away still lies in its old folder.
        holds_hidden_things = as_folder and system.listdir(location)
        if holds_hidden_things or not self.can_move(entry):
            self.mark(entry, "")
            return
        self.hide_what_is_beneath(entry)
        if as_folder:
            system.rmdir(location)
        else:
            system.unlink(location)
        if self.view.is_in_store(location):
            self.view.count_change()

    def give_name(self, original: str, target: Entry) -> None:
        """Have `target` stand for `original`, which stays where it is."""
        self.mark(target, original)
        if target.location == self.view.own_location(target.folder, target.name):
            system.unlink(target.location)
