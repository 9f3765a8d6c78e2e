"""Renaming and linking in a session's view, so that no original is touched or copied.

It runs in a session and in every Python that the session starts. "Original" and "location" mean
what they do in originals.py.
"""

import errno
import os
import stat

from loaderdoctor.private_files import system, writing_lines
from loaderdoctor.private_files.areas import Area
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.view import Entry


class Moves:
    """Gives a session's files new names. A file of its own is really moved."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._view = changes.view
        self._areas = changes.areas
        self._originals = changes.originals

    def _is_published_from_store(self, source: Entry, target: Entry) -> bool:
        """Whether a folder of the session's own goes where it will outlast the session.

        It has to be copied, since it holds only marks for the originals that were moved into it.
        """
        is_own = source.location == self._view.own_location(source.folder, source.name)
        is_own_folder = is_own and system.is_folder(str(source.location))
        return is_own_folder and self._outlasts_session(target)

    def _outlasts_session(self, target: Entry) -> bool:
        return self._areas.is_allowed_by_user(target.folder) and not self._changes.is_marked(target)

    def _can_move_to(self, source: Entry, target: Entry) -> bool:
        """Whether `source` itself may be moved to `target`, rather than only given that name."""
        assert source.location
        if not self._changes.can_move(source):
            return False
        if self._areas.has_user_namespace and self._originals.is_too_large_to_copy(source.location):
            return False  # Without privileges, an overlay copies a file to rename it.
        if self._view.is_in_store(source.location):
            return True
        if system.is_folder(source.location) and self._view.has_changes(source.location):
            return False  # Those changes are filed under its present path.
        # A file that is really shared must not disappear into the store.
        is_shared = self._areas.of(source.location) is Area.SHARED
        stays_shared = self._areas.of(target.plain_location) is Area.SHARED
        return not is_shared or (stays_shared and not self._view.is_in_store(target.folder))

    def _move(self, source: str, target: str) -> bool:
        """Really move `source` to `target`, and return whether that was done.

        It is not done if it would take a copy of a large original, or of a folder of originals.
        """
        try:
            system.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # Each overlay is a file system of its own.
                raise
            has_originals = system.is_folder(source) and not self._view.is_in_store(source)
            if has_originals or self._originals.is_too_large_to_copy(source):
                return False
            self._move_by_copying(source, target)
        if self._view.is_in_store(source) or self._view.is_in_store(target):
            self._view.count_change()
        return True

    def _move_by_copying(self, source: str, target: str) -> None:
        """Move a file, link or folder to another file system."""
        if system.is_folder(source):
            system.make_folders(target)
            for name, location in self._view.members(source).items():
                self.rename(
                    Entry(source, name, location, is_redirected=True),
                    Entry(target, name, location=None, is_redirected=True),
                )
            system.rmdir(source)
            return
        self._originals.count_copy(source)
        self._copy_into_place(source, target)
        system.unlink(source)

    def rename(self, source: Entry, target: Entry) -> None:
        """Rename within the view, as os.replace does.

        An original is not copied, but only given the new name.
        """
        if source.location is None:
            raise system.error(errno.ENOENT)
        if source.plain_location == target.plain_location:
            return
        if source.location == self._areas.scratch_folder:  # As in `mv $TMPDIR/* results`.
            return
        writing_lines.note_change()
        is_folder = system.is_folder(source.location)
        if is_folder and system.is_inside(target.folder, source.location):
            raise system.error(errno.EINVAL)
        self._changes.require_permission(source.folder)
        self._changes.require_permission(target.folder)
        if target.location:
            self._changes.require_removable(target, is_folder)
        if is_folder and target.location:
            self._changes.remove(target, as_folder=True)
            target = target._replace(location=None)
        self._changes.note_removal(source.location)
        can_move = self._can_move_to(source, target)
        if can_move and self._areas.has_user_namespace:
            self._originals.count_copy(source.location)
        self._changes.hide_what_is_beneath(source)
        if self._is_published_from_store(source, target):
            self._copy_into_place(source.location, self._changes.new_location(target))
            self._move(source.location, self._changes.temporary_location())
        elif not (can_move and self._move(source.location, self._changes.new_location(target))):
            self._name_or_copy(source.location, target)
            self._changes.mark(source, "")

    def _name_or_copy(self, original: str, target: Entry) -> None:
        """Give `original` a second name, or copy it if the target is to outlast the session."""
        if self._outlasts_session(target):
            self._copy_into_place(original, self._changes.new_location(target))
        elif system.is_folder(original) and self._areas.is_allowed_by_user(original):
            self._name_each_member(original, self._changes.own_location(target))
        else:
            self._changes.give_name(original, target)

    def _name_each_member(self, original: str, own: str) -> None:
        """Make the folder `own` in the store, with a name for each file in the folder `original`.

        With one name for the folder, its files would really be removed while it stayed.
        """
        system.mkdir(own)
        for name, location in self._view.members(original).items():
            if system.is_folder(location):
                self._name_each_member(location, os.path.join(own, name))
            else:
                self._changes.mark(Entry(own, name, location=None, is_redirected=True), location)
        self._view.count_change()

    def _copy_into_place(self, source: str, target: str) -> None:
        """Put a whole copy of `source` at the real location `target`, at once as a rename does."""
        staged = os.path.join(os.path.dirname(target), f".loaderdoctor-{os.urandom(8).hex()}")
        self._copy_tree(source, staged)
        system.replace(staged, target)

    def _copy_tree(self, source: str, target: str) -> None:
        """Copy a file, link or folder, as the view shows it, to the unused location `target`."""
        if stat.S_ISLNK(system.mode_of(source) or 0):
            system.symlink(system.readlink(source), target)
        elif system.is_folder(source):
            system.mkdir(target)
            for name, location in self._view.members(source).items():
                self._copy_tree(location, os.path.join(target, name))
        else:
            system.copy_file(source, target)

    def link(self, source: Entry, target: Entry) -> None:
        """Make a hard link within the view, as os.link does.

        An original only gets a second name, since a real link would let a later write reach it.
        """
        if source.location is None:
            raise system.error(errno.ENOENT)
        if target.location:
            raise system.error(errno.EEXIST)
        if self._originals.is_too_large_to_copy(source.location) or not self._can_move_to(
            source, target
        ):
            self._name_or_copy(source.location, target)
            self._changes.give_name(source.location, source)  # Now it outlasts either of its names.
            return
        location = self._changes.new_location(target)
        self._originals.count_copy(source.location)
        try:
            system.link(source.location, location)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._copy_into_place(source.location, location)
