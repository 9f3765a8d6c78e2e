"""Whether workers read through a file that the main process opened.

Every inherited descriptor is shared, which alone harms nobody. The evidence is an offset that moves
while only workers read.
"""

import os
import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from time import sleep
from typing import Any

from loaderdoctor.machine.limits import descriptor_limit
from loaderdoctor.model.evidence import HandleShared
from loaderdoctor.objects.places import held_step, place_of
from loaderdoctor.objects.trail import Step
from loaderdoctor.objects.walk import walk_program
from loaderdoctor.probe.check.tracing import Trace
from loaderdoctor.probe.runtime import descriptors

_MOST_FILES = 256
_QUIET_SECONDS = 0.05


@dataclass(frozen=True)
class WatchedFile:
    descriptor: int
    witness: int
    """A duplicate, which keeps showing the shared offset whatever happens to the original."""
    start: int
    size: int

    @property
    def offset(self) -> int:
        return os.lseek(self.witness, 0, os.SEEK_CUR)

    def is_still_shared(self) -> bool:
        """In a worker, which may have closed the file and opened its own under the same number."""
        blocking = os.get_blocking(self.witness)
        try:
            before = os.get_blocking(self.descriptor)
            os.set_blocking(self.witness, not blocking)  # This flag means nothing to a file.
            return os.get_blocking(self.descriptor) != before
        except OSError:
            return False
        finally:
            os.set_blocking(self.witness, blocking)


class OffsetWatch:
    """In the main process: notices offsets that move while only workers are reading."""

    def __init__(self) -> None:
        self.files: list[WatchedFile] = []
        self.moved: set[WatchedFile] = set()
        self.closed: set[WatchedFile] = set()
        """Moved, but closed in workers: after reading it, as PIL does, or to open their own."""
        most = min(_MOST_FILES, (descriptor_limit() or 1 << 20) // 4)  # Each takes a descriptor.
        for descriptor, status in list(descriptors.open_descriptors()):
            if stat.S_ISREG(status.st_mode) and len(self.files) < most:
                import fcntl

                if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND):
                    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                    file = WatchedFile(descriptor, os.dup(descriptor), offset, status.st_size)
                    self.files.append(file)

    def look(self) -> None:
        self.moved.update(file for file in self.files if file.offset != file.start)

    def settle(self, shared: set[int] | None) -> None:
        """Once the workers are gone: keep the files that they read, and undo their seeks."""
        self.look()
        offsets = {file: file.offset for file in self.moved}
        if offsets and threading.active_count() > 1:
            sleep(_QUIET_SECONDS)  # A file that moves now belongs to another thread.
        self.moved = {
            file
            for file, offset in offsets.items()
            if file.offset == offset and os.fstat(file.witness).st_size == file.size
        }
        self.rewind()
        if shared is not None:
            self.closed = {file for file in self.moved if file.descriptor not in shared}
            self.moved -= self.closed

    def rewind(self) -> None:
        for file in self.moved:
            os.lseek(file.witness, file.start, os.SEEK_SET)

    def close(self) -> None:
        for file in self.files:
            os.close(file.witness)


class OwnerSearch:
    """Finds who holds each moved file. A native reader is caught in the call that moves it."""

    def __init__(
        self, moved: set[WatchedFile], closed: set[WatchedFile], roots: list[Step]
    ) -> None:
        files, self._closed = moved | closed, closed
        self._offsets = {file: file.offset for file in files}
        self._owners = descriptors.owners(roots) if files else {}  # Reading may close them.
        self._movers: dict[WatchedFile, list[object]] = {file: [] for file in files}
        self.trace = Trace(self._on_native_call)

    def _on_native_call(self, function: Any) -> None:
        for file, offset in self._offsets.items():
            if file.offset != offset:
                self._offsets[file] = file.offset
                self._movers[file].append(getattr(function, "__self__", None))

    def shared(self, roots: list[Step]) -> Iterator[HandleShared]:
        steps = list(walk_program(roots)) if self._movers else []
        used = self.trace.names
        for file, movers in sorted(self._movers.items(), key=lambda pair: pair[0].descriptor):
            native = {id(obj) for obj in movers if type(obj).__module__ != "builtins"}
            candidates = [
                self._owners.get(file.descriptor),
                *(step for step in steps if id(step.obj) in native),
                *(
                    step
                    for step in steps
                    if type(step.obj) is int and step.obj == file.descriptor
                    if place_of(step).attribute in used
                ),
            ]
            owner = next(filter(None, candidates), None)
            place = place_of(held_step(owner)) if owner else None
            seen = bool(movers) or (place is not None and place.attribute in used)
            if file not in self._closed or movers:
                seen = seen and file not in self._closed
                yield HandleShared(place, "file", seen, self.trace.took_process_lock)
