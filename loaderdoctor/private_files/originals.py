"""Which files may be changed where they are, and which would cost too much to copy first.

It runs in a session and in every Python that the session starts. An original is a real file of the
user's. A location is where something really is on disk, which may be in the session's store.
"""

import os
import stat
import sys

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Area, Areas

LARGEST_COPY_BYTES = 500_000_000
"""A larger file can be replaced, renamed and removed, but not changed in place."""
MEGABYTE = 10**6
SMALL_BYTES = 20_000_000
MOST_BYTES_COPIED = 1000 * MEGABYTE
"""A checkpoint may come in shards, so past that total only files up to 1 MB are copied."""
_MOST_BYTES_FOR_ATTRIBUTES = 50 * MEGABYTE
_COUNTED_UNIT = 10_000


class Originals:
    """Answers, for one session, what a change to a location would touch or cost."""

    def __init__(self, areas: Areas, root: str = "") -> None:
        """For `costs_a_copy` from outside the session's mounts, `root` is the way into them."""
        self.areas = areas
        self._root = root
        self._copy_counter = os.path.join(areas.store, "copied")
        """A file with a byte for each 10 kB of originals that the session has copied."""

    def _overlay_can_copy(self, location: str) -> bool:
        """Whether the overlay can copy `location`, as it must before a change.

        In a user namespace it cannot copy what has another owner or group, or lies in such a
        folder.
        """
        while self.areas.has_user_namespace and (copy := self.areas.location_in_overlay(location)):
            if system.exists(copy):
                break
            status = system.lstat(location)
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                return False
            location = os.path.dirname(location)
        return True

    def is_original(self, location: str) -> bool:
        """Whether it is protected or overlaid, and the session has not made or copied it."""
        area = self.areas.of(location)
        if area is Area.OVERLAID:
            return not system.exists(str(self.areas.location_in_overlay(location)))
        return area is Area.PROTECTED

    def can_change(self, location: str) -> bool:
        """Whether what is at `location` can be changed where it is, or a folder added to."""
        area = self.areas.of(location)
        return area is Area.SHARED or (area is Area.OVERLAID and self._overlay_can_copy(location))

    def can_change_attributes(self, location: str) -> bool:
        """Whether its mode, owner and times can be changed where it is."""
        return location != self.areas.scratch_folder and self.can_change(location)

    def _bytes_copied(self) -> int:
        if not system.exists(self._copy_counter):
            return 0
        return system.lstat(self._copy_counter).st_size * _COUNTED_UNIT

    def _count(self, size: int) -> None:
        system.append_bytes(self._copy_counter, bytes(size // _COUNTED_UNIT))

    def take_copy_for_attributes(self, location: str) -> bool:
        """Whether a file may be copied only for a new mode or time. If so, that is counted."""
        size = system.lstat(location).st_size
        if size >= _COUNTED_UNIT and self._bytes_copied() + size > _MOST_BYTES_FOR_ATTRIBUTES:
            return False
        self._count(size)
        return True

    def is_too_large_to_copy(self, location: str) -> bool:
        """Whether a copy of the file would pass the limit for one file, or that for the session."""
        if not self.costs_a_copy(location, over_bytes=MEGABYTE):
            return False
        size = system.lstat(location).st_size
        return size > LARGEST_COPY_BYTES or self._bytes_copied() + size > MOST_BYTES_COPIED

    def costs_a_copy(self, location: str, over_bytes: int = SMALL_BYTES) -> bool:
        """Whether changing it takes a copy, by us or by the kernel, of more than that size."""
        status = system.lstat(self._root + location)
        area = self.areas.of(location)
        if not stat.S_ISREG(status.st_mode) or status.st_size <= over_bytes:
            return False
        if area is Area.SHARED:
            return False
        copy = self.areas.location_in_overlay(location) if area is Area.OVERLAID else None
        if not (copy and system.exists(copy := self._root + copy)):
            return True
        # It may have been renamed, for which the kernel copies none of the data.
        return sys.platform == "linux" and "trusted.overlay.metacopy" in os.listxattr(copy)

    def count_copy(self, location: str) -> None:
        """Count the copy that is about to be made of the file against the session's limit."""
        if self.costs_a_copy(location, over_bytes=MEGABYTE):
            self._count(system.lstat(location).st_size)
