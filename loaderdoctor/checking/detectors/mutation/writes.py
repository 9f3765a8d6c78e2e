"""Finds what reading writes to the program's own state. It runs in each reading process."""

from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

from loaderdoctor.checking.detectors.attribute_use import AttributeUse
from loaderdoctor.checking.detectors.base import Detector, Sample
from loaderdoctor.checking.detectors.digests import unmatched_fields
from loaderdoctor.model import averages
from loaderdoctor.model.harms import Mutated, Overwritten, Write
from loaderdoctor.objects import state
from loaderdoctor.objects.arrays import byte_count, is_array, is_shared
from loaderdoctor.objects.indices import label
from loaderdoctor.objects.kinds import kind_of
from loaderdoctor.objects.links import Link, is_literal, item_edge
from loaderdoctor.objects.places import place_of
from loaderdoctor.objects.walk import is_a, items, walk

_MOST_TIMES = 256
_REREADS = 8
_PER_SAMPLE = 0.9
"""A container that gains this many entries for each distinct sample is a cache of samples."""
_FEWEST_ENTRIES = 4
_LARGEST_SUMMED = 1 << 28


def _holds_handles(link: Link) -> bool:
    """Whether a container's first items include a handle, such as a file or a memmap."""

    def is_handle(obj: object) -> bool:
        return kind_of(obj) not in ("object", "lambda") or type(obj).__name__ == "memmap"

    return any(is_handle(value) for _, value in items(link.obj, _FEWEST_ENTRIES))


class Writes(Detector):
    """Sorts the attributes that reading changes into caches, records and cursors."""

    looks_for = "what workers write to the dataset"

    def start(self) -> None:
        self._first_reads: list[float] = []
        """The seconds that each early sample took in the epoch."""
        self._links: dict[str, Link] = {}
        """By path, the objects in the latest snapshot."""
        self._after_first: state.Snapshot = {}
        """The state after the first sample."""

    def after_sample(self, sample: Sample) -> None:
        if not self._first_reads and self.reading.in_worker and not self.reading.is_stream:
            self._after_first = state.snapshot(state.state_links(self.reading.roots))
        if len(self._first_reads) < _MOST_TIMES:
            self._first_reads.append(sample.seconds)

    def _record(
        self, link: Link, kind: Write, entries: int = 0, seconds: tuple[float, float] = (0.0, 0.0)
    ) -> None:
        """Record a write to the object at `link`, if this process is a worker."""
        if self.reading.in_worker:
            self.record(Mutated(place_of(link), kind, entries, self.reading.samples, seconds))

    def _snapshot(self, index: Any = None) -> state.Snapshot:
        """The state of the user's objects now.

        With an `index`, whole arrays are summed, and that item of each list or dict is seen.
        """
        self._links = state.state_links(self.reading.roots)
        if index is None:
            return state.snapshot(self._links)
        if is_literal(index):
            for link in list(self._links.values()):
                if type(link.obj) in (list, tuple, dict):
                    with suppress(LookupError, TypeError):
                        item = Link(link.obj[index], item_edge(index), link)  # type: ignore[index]
                        self._links |= {inner.path: inner for inner in walk([item])}
        return state.snapshot(self._links, _LARGEST_SUMMED)

    def _changed(self, before: state.Snapshot, after: state.Snapshot) -> list[Link]:
        """The objects that differ between two snapshots.

        What is inside generators and handles is left out, as it changes harmlessly with every read.
        """
        paths = (path for path, mark in after.items() if before.get(path, mark) != mark)
        links = (self._links[path] for path in paths if path in self._links)
        return [link for link in links if not state.is_inside_handle(link)]

    def _unrepeatable(self) -> tuple[Any, str] | None:
        """A sample, and its field, that reading it with other random numbers has changed."""
        rereader = self.reading.rereader
        for index in self.reading.indices(2):
            first = rereader.digest(index, seed=0) or {}
            rereader.digest(index, seed=1)
            last = rereader.digest(index, seed=0) or {}
            if changed := unmatched_fields(last, first):
                return index, changed[0]
        return None

    def _look_for_cause(self, index: Any, field: str) -> None:
        """Record the stored data or the cursor that makes a sample change from read to read.

        Scratch space holds the same after the same read; a cursor or spoilt data does not.
        """
        rereader = self.reading.rereader
        rereader.digest(index, seed=2)
        before = self._snapshot(index)
        rereader.digest(index, seed=3)
        rereader.digest(index, seed=2)
        moved = self._changed(before, self._snapshot(index))
        usage = AttributeUse(self.reading.trace.codes)
        for link in moved:
            holder = state.holding_attribute(link)
            is_data = is_array(link.obj) or link.depth - holder.depth > 1
            if is_data and not usage.is_only_added_to(holder):
                self.record(Overwritten(place_of(holder), "stored data", field, count=1, samples=1))
                return
        names = self.reading.trace.names
        iterators = [
            link
            for link in self._links.values()
            if is_a(link.obj, Iterator) and link.edge[1:] in names and kind_of(link.obj) != "file"
        ]
        cursors = [
            link
            for link in moved
            if type(link.obj) is not float and not usage.is_only_added_to(link)
        ]
        suspects = cursors + iterators
        if suspects:
            self._record(state.holding_attribute(suspects[0]), "cursor")

    def _first_and_second_read(self) -> tuple[float, float]:
        """The median seconds of a sample's read in the epoch, and of reading it again now."""
        times = []
        for index in self.reading.indices(_REREADS):
            started = perf_counter()
            self.reading.rereader.sample(index)
            times.append(perf_counter() - started)
        return averages.median(self._first_reads), averages.median(times)

    def _classify(
        self, link: Link, entries: int, still_changing: bool, usage: AttributeUse
    ) -> None:
        """Record a changed attribute as a record or a cache, and as grown if it gained items."""
        if is_shared(link.obj) or _holds_handles(link) or usage.is_bounded(link):
            return
        if still_changing:
            if usage.is_only_added_to(link) and not link.edge.startswith("._"):
                self._record(link, "record", entries)
        elif not self.reading.is_stream:
            per_sample = entries >= max(_FEWEST_ENTRIES, _PER_SAMPLE * self._distinct_samples())
            if (per_sample or is_array(link.obj)) and not self._is_made_once(link):
                self._record(link, "cache", entries, seconds=self._first_and_second_read())
        if entries > 0:
            self._record(link, "grown", entries)

    def _is_made_once(self, link: Link) -> bool:
        """Whether only the first read wrote it, as with a table or a plan.

        A large array's contents are not seen, so it never counts.
        """
        if is_array(link.obj) and byte_count(link.obj) > state.LARGEST_SUMMED:
            return False
        return self._after_first.get(link.path) == self.reading.state_after.get(link.path)

    def _distinct_samples(self) -> int:
        """How many different indices there are among the first MOST_ROWS that were read."""
        return len({label(index) for index, _ in self.reading.rows})

    def examine(self) -> None:
        """Find why samples do not repeat, and in a worker classify what the epoch changed."""
        reading = self.reading
        if not reading.is_stream and (found := self._unrepeatable()):
            self._look_for_cause(*found)
        if not reading.in_worker or reading.state_before == reading.state_after:
            return
        before = self._snapshot()
        changed = self._changed(reading.state_before, reading.state_after)
        if not changed:
            return
        usage = AttributeUse(reading.trace.codes)  # Tracing reads a few samples again.
        reading.read_again(most=1, seconds=0)
        still_changing = {
            state.holding_attribute(link).path for link in self._changed(before, self._snapshot())
        }
        gains = state.growth(reading.state_before, reading.state_after)
        holders = {holder.path: holder for holder in map(state.holding_attribute, changed)}
        for link in holders.values():
            if reading.is_stream and type(link.obj) is int and not usage.is_only_added_to(link):
                self._record(link, "changed")
            elif link.edge[1:] in reading.trace.names:
                self._classify(link, gains.get(link.path, 0), link.path in still_changing, usage)
