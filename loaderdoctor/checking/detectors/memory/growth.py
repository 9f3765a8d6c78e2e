"""Measures the memory and descriptors that reading gains. It runs in each reading process."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from loaderdoctor.checking.detectors.attribute_use import AttributeUse
from loaderdoctor.checking.detectors.base import Detector, Sample
from loaderdoctor.checking.detectors.rereading import out_of_time
from loaderdoctor.model.evidence import NotChecked
from loaderdoctor.model.harms import CopiedOnRead, Leaked, Resource
from loaderdoctor.objects import state
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.places import place_of
from loaderdoctor.objects.sizes import python_object_bytes
from loaderdoctor.objects.walk import defines, length
from loaderdoctor.process.memory import give_back_freed_memory, own_bytes
from loaderdoctor.process.reaping import UNREADABLE

_SUSPICIOUS_BYTES = 1_000_000
"""Smaller growth cannot be told from the noise of the allocator, and is not measured further."""
_SUSPICIOUS_SHARE = 0.2
"""Fewer new descriptors for each sample than this are not measured further."""
_ROUND_SECONDS = 0.7
_MEMORY_READS = 200
_DESCRIPTOR_READS = 16
_FEWEST_READS = 4


class _Usage(NamedTuple):
    """What the process has read and holds, at one moment."""

    samples: int
    memory: int
    descriptors: int
    private: int
    """The bytes that a forked worker on Linux shares with no other process. Otherwise 0."""


class Growth(Detector):
    """Records memory and descriptors that go on growing when samples are read again."""

    looks_for = "leaks and copied memory"
    order = -1  # What the other detectors allocate at the end of the epoch is no leak.

    def start(self) -> None:
        self._process = psutil.Process()
        self._forked = self.reading.in_worker and self.reading.journal.key.method == "fork"
        self._start: _Usage | None = None
        # The gains from the first sample to the end of the epoch.
        self._samples = self._memory = self._descriptors = self._copied = 0

    def _anonymous_bytes(self) -> int:
        """The memory that the process has allocated, or its resident size where that is unknown.

        Reading a sample again maps no more of a file, so the resident size will do too.
        """
        memory = self._process.memory_info()
        return own_bytes(memory) or int(memory.rss)

    def _open_descriptors(self) -> int:
        return int((getattr(self._process, "num_fds", None) or self._process.num_handles)())  # type: ignore[attr-defined]

    def _usage(self) -> _Usage:
        private = 0
        if self._forked and psutil.LINUX:
            with suppress(*UNREADABLE):
                private = self._process.memory_full_info().uss
        return _Usage(
            self.reading.samples, self._anonymous_bytes(), self._open_descriptors(), private
        )

    def after_sample(self, sample: Sample) -> None:
        if self._start is None:  # The first sample pays for warming up.
            give_back_freed_memory()
            self._start = self._usage()

    def at_epoch_end(self) -> None:
        if self._forked and not psutil.LINUX:
            self.record(NotChecked("copy-on-read, as measuring it needs Linux"))
        if self._start:
            now = self._usage()
            self._samples = now.samples - self._start.samples
            self._memory = now.memory - self._start.memory
            self._descriptors = now.descriptors - self._start.descriptors
            self._copied = now.private - self._start.private - max(0, self._memory)

    def _steady_gain(self, measure: Callable[[], int], reads: int, least: float) -> float:
        """How much `measure` grows for each sample that is read again, or 0 if that does not last.

        It must gain at least `least` in each of three rounds of `reads` samples.
        """
        rates = []
        gc.freeze()  # The main process's garbage may hold CUDA objects, which a fork cannot free.
        for confirming in (False, True, True):
            if confirming:  # Garbage that only waits for the collector is no leak.
                gc.collect()
            before = measure()
            count = self.reading.read_again(reads, _ROUND_SECONDS)
            if confirming:
                gc.collect()
            gain = measure() - before
            if (
                0 < gain < least
                and not self.reading.is_stream
                and count < min(reads, _FEWEST_READS)
            ):
                self.record(out_of_time("whether slow growth is a leak"))
            if not count or gain < least:
                return 0
            rates.append(gain / count)
        return min(rates[1:])

    def _growing(self) -> Link | None:
        """The container that gains most when samples are read again."""
        links = state.state_links(self.reading.roots)
        before = {path: length(link.obj) for path, link in links.items()}
        self.reading.read_again(_DESCRIPTOR_READS, _ROUND_SECONDS)
        gains = {
            path: (length(links[path].obj) or 0) - size
            for path, size in before.items()
            if size is not None
        }
        path = max(gains, key=gains.__getitem__, default="")
        return state.holding_attribute(links[path]) if gains.get(path, 0) > 0 else None

    def _look_for_leak(
        self, resource: Resource, measure: Callable[[], int], reads: int, least: float
    ) -> bool:
        """Record a leak of this resource if its growth is steady, and return whether it was."""
        holder = self._growing()
        if holder and AttributeUse(self.reading.trace.codes).is_bounded(holder):
            return False
        if rate := self._steady_gain(measure, reads, least):
            self.record(Leaked(resource, rate, place_of(holder) if holder else None))
        return bool(rate)

    def _look_for_kept_handles(self) -> None:
        """Record a container that keeps an open file for each sample that was read.

        Such a cache stops growing only when it has them all.
        """
        reading = self.reading
        links = state.state_links(reading.roots)
        for path, gain in state.growth(reading.state_before, reading.state_after).items():
            fits = path in links and self._samples / 2 <= gain <= self._descriptors + 1
            if fits and not AttributeUse(self.reading.trace.codes).is_bounded(links[path]):
                rate = gain / reading.samples
                self.record(Leaked("descriptors", rate, place_of(links[path]), endless=False))
                return

    def _look_for_copies(self) -> None:
        """Record the largest table of Python objects that reading uses, as the cause of copies."""

        def is_table(obj: Any) -> bool:
            return (length(obj) or 0) > 0 or defines(obj, "__array__")

        names = self.reading.trace.names
        links = state.state_links(self.reading.roots).values()
        used = (link for link in links if link.edge[1:] in names or link.parent is None)
        sizes = [(python_object_bytes(link.obj), link) for link in used if is_table(link.obj)]
        size, link = max(sizes, key=lambda pair: pair[0], default=(0, None))
        if link:
            self.record(CopiedOnRead(place_of(link), size, self._copied, self._samples))

    def examine(self) -> None:
        if self._copied > _SUSPICIOUS_BYTES:
            self._look_for_copies()
        if self._descriptors > max(1, _SUSPICIOUS_SHARE * self._samples):
            least = _SUSPICIOUS_SHARE * _DESCRIPTOR_READS
            if not self._look_for_leak(
                "descriptors", self._open_descriptors, _DESCRIPTOR_READS, least
            ):
                self._look_for_kept_handles()
        if self._memory > _SUSPICIOUS_BYTES:
            self._look_for_leak(
                "memory", self._anonymous_bytes, _MEMORY_READS, _SUSPICIOUS_BYTES / 4
            )
