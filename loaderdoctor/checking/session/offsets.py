"""Notices when workers read through a file that the session opened.

It runs in the session, except for `is_still_shared`.

Every inherited descriptor is shared, which alone harms nobody. The evidence is an offset that moves
while only workers read.
"""

import os
import stat
import threading
from dataclasses import dataclass
from time import sleep

from loaderdoctor.machine.limits import descriptor_limit
from loaderdoctor.private_files.reopening import access_of
from loaderdoctor.process import descriptors

_MOST_FILES = 256
_QUIET_SECONDS = 0.05


@dataclass(frozen=True)
class WatchedFile:
    """A file that the session has open, and the offset at which workers found it."""

    descriptor: int
    duplicate: int
    """A duplicate, which keeps showing the shared offset whatever happens to the original."""
    start: int
    size: int

    @property
    def offset(self) -> int:
        return os.lseek(self.duplicate, 0, os.SEEK_CUR)

    def is_still_shared(self) -> bool:
        """Whether `descriptor` is still the session's file.

        It runs in a worker, which may have closed the file and opened its own under the same
        number.
        """
        blocking = os.get_blocking(self.duplicate)
        try:
            before = os.get_blocking(self.descriptor)
            os.set_blocking(self.duplicate, not blocking)  # This flag means nothing to a file.
            return os.get_blocking(self.descriptor) != before
        except OSError:
            return False
        finally:
            os.set_blocking(self.duplicate, blocking)


class OffsetWatch:
    """Notices offsets of the session's files that move while only workers are reading."""

    def __init__(self) -> None:
        self.files: list[WatchedFile] = []
        self.moved: set[WatchedFile] = set()
        self.closed: set[WatchedFile] = set()
        """Moved, but closed in workers: after reading it, as PIL does, or to open their own."""
        # Each watched file takes a descriptor, so most are left for the loader.
        limit = descriptor_limit()
        most = min(_MOST_FILES, limit // 4) if limit else _MOST_FILES
        for descriptor, status in list(descriptors.open_descriptors()):
            if not stat.S_ISREG(status.st_mode) or len(self.files) >= most:
                continue
            if not access_of(descriptor) & (os.O_WRONLY | os.O_APPEND):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                file = WatchedFile(descriptor, os.dup(descriptor), offset, status.st_size)
                self.files.append(file)

    def note_moved(self) -> None:
        self.moved.update(file for file in self.files if file.offset != file.start)

    def settle(self, shared: set[int] | None) -> None:
        """Once the workers are gone, keep the files that they read, and undo their seeks.

        `shared` has the descriptors that a worker still shared after its epoch, if that is known.
        """
        self.note_moved()
        offsets = {file: file.offset for file in self.moved}
        if offsets and threading.active_count() > 1:
            sleep(_QUIET_SECONDS)  # A file that moves now belongs to another thread.
        self.moved = {
            file
            for file, offset in offsets.items()
            if file.offset == offset and os.fstat(file.duplicate).st_size == file.size
        }
        self.rewind()
        if shared is not None:
            self.closed = {file for file in self.moved if file.descriptor not in shared}
            self.moved -= self.closed

    def rewind(self) -> None:
        for file in self.moved:
            os.lseek(file.duplicate, file.start, os.SEEK_SET)

    def close(self) -> None:
        for file in self.files:
            os.close(file.duplicate)
