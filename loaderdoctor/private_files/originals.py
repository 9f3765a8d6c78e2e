"""Which files may be changed where they are, and which would cost too much to copy first.

It runs in a session and in every Python that the session starts. An original is a real file of the
user's. A location is where something really is on disk, which may be in the session's store.
"""

import os
import stat
import sys
from types import FrameType

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Area, Areas

LARGEST_COPY_BYTES = 500_000_000
"""A larger file can be replaced, renamed and removed, but not changed in place."""
_MEGABYTE = 10**6
_SMALL_BYTES = 20_000_000
_MOST_MEGABYTES_COPIED = 1000
"""A checkpoint may come in shards, so past that total only small files are copied."""
_DOWNLOADING_MODULES = ("huggingface_hub.file_download", "huggingface_hub._snapshot_download")


def is_downloading() -> bool:
    """Whether one of huggingface_hub's downloads is among the callers.

    What a script puts in the cache itself may be half made, and mislead the next run.
    """
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_DOWNLOADING_MODULES):
        frame = frame.f_back
    return frame is not None


class Originals:
    """Answers, for one session, what a change to a location would touch or cost."""

    def __init__(self, areas: Areas) -> None:
        self.areas = areas
        self._copy_counter = os.path.join(areas.store, "copied")
        """A file with a byte for each megabyte of originals that the session has copied."""

    def _location_in_overlay(self, location: str) -> str | None:
        """Where the kernel keeps its copy of `location` once it has made one.

        None without an overlay.
        """
        if root := self.areas.overlay_root(location):
            return os.path.join(self.areas.overlays[root], os.path.relpath(location, root))
        return None

    def _overlay_can_copy(self, location: str) -> bool:
        """Whether the overlay can copy `location`, as it must before a change.

        In a user namespace it cannot copy what has another owner or group, or lies in such a
        folder.
        """
        while self.areas.has_user_namespace and (copy := self._location_in_overlay(location)):
            if system.exists(copy):
                break
            status = system.lstat(location)
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                return False
            location = os.path.dirname(location)
        return True

    def must_stay_as_cached(self, location: str) -> bool:
        """Whether it is in a cache, and may not be changed by the code that is asking.

        Only a download may change what the session has added, and nothing may change the rest.
        """
        if not self.areas.is_in_cache(location) or not system.exists(location):
            return False
        return self.areas.is_cached_by_others(location) or not is_downloading()

    def _is_cached_original(self, location: str) -> bool:
        """Whether it is a cached file that must stay as it is.

        A download may open an empty one: it is a lock, which a real job's download must share.
        """
        if not self.must_stay_as_cached(location) or system.is_folder(location):
            return False
        return system.lstat(location).st_size > 0 or not is_downloading()

    def can_change(self, location: str) -> bool:
        """Whether what is at `location` can be changed where it is, or a folder added to."""
        area = self.areas.of(location)
        if self._is_cached_original(location):
            return False
        return area is Area.SHARED or (area is Area.OVERLAID and self._overlay_can_copy(location))

    def can_change_attributes(self, location: str) -> bool:
        """Whether its mode, owner and times can be changed where it is."""
        if self.must_stay_as_cached(location) or location == self.areas.scratch_folder:
            return False
        return self.can_change(location)

    def is_too_large_to_copy(self, location: str) -> bool:
        """Whether a copy of the file would pass the limit for one file, or that for the session."""
        if not self.costs_a_copy(location):
            return False
        size = system.lstat(location).st_size
        copied = (
            system.lstat(self._copy_counter).st_size if system.exists(self._copy_counter) else 0
        )
        total_megabytes = copied + size // _MEGABYTE
        return size > LARGEST_COPY_BYTES or total_megabytes > _MOST_MEGABYTES_COPIED

    def costs_a_copy(self, location: str) -> bool:
        """Whether changing it takes a copy, by us or by the kernel, that is not small."""
        status = system.lstat(location)
        area = self.areas.of(location)
        if not stat.S_ISREG(status.st_mode) or status.st_size <= _SMALL_BYTES:
            return False
        if area is Area.SHARED:
            return self._is_cached_original(location)
        copy = self._location_in_overlay(location) if area is Area.OVERLAID else None
        if not (copy and system.exists(copy)):
            return True
        # It may have been renamed, for which the kernel copies none of the data.
        return sys.platform == "linux" and "trusted.overlay.metacopy" in os.listxattr(copy)

    def count_copy(self, location: str) -> None:
        """Count the copy that is about to be made of the file against the session's limit."""
        if self.costs_a_copy(location):
            megabytes = system.lstat(location).st_size // _MEGABYTE
            system.append_bytes(self._copy_counter, bytes(megabytes))
