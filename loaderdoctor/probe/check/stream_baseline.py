"""Comparing what workers yielded from a stream with two passes in the main process."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from loaderdoctor.model import evidence
from loaderdoctor.model.evidence import Event, NotChecked
from loaderdoctor.model.harms import EpochCompared, RepeatedOrder
from loaderdoctor.objects.fields import Digest, checksum
from loaderdoctor.probe.check.epochs import LoaderRun
from loaderdoctor.probe.check.job import MOST_ROWS, READ_SECONDS, Notes
from loaderdoctor.probe.check.streams import Pass, column, keys, read_pass, stable_fields
from loaderdoctor.probe.check.tracing import Trace

_FEWEST_DISTINCT = 8
_COUNTING = "duplicate and missing samples"


def _rows(notes: Notes) -> list[Digest]:
    return [row for _, row in notes.rows]


def _same_start(one: list[int], other: list[int]) -> int:
    """The length over which two sequences agree, if it is too varied to be chance."""
    length = min(len(one), len(other))
    return (
        length
        if one[:length] == other[:length] and len(set(one[:length])) >= _FEWEST_DISTINCT
        else 0
    )


class StreamBaseline:
    def __init__(self, run: LoaderRun, trace: Trace) -> None:
        self.run = run
        self.trace = trace
        self.notes = run.notes(0)
        self.theirs = [row for one in self.notes for row in _rows(one)]
        self.ended = len(self.notes) == run.count and all(one.complete for one in self.notes)
        self.whole = self.ended and all(one.samples <= MOST_ROWS for one in self.notes)

    def _read(self, seconds: float) -> Pass:
        most = MOST_ROWS * self.run.count
        return read_pass(self.run.recipe.dataset, seconds, most, self.run.journal, self.trace)

    def _whole_epochs(self, first: Pass, stable: list[str]) -> Iterator[Event]:
        values = {path: set(column(first.rows, path)) for path in stable}
        foreign = [
            {path for path in stable if row.get(path) not in values[path]} for row in self.theirs
        ]
        altered = set().union(*foreign)
        # A stream that filters at random has no length of its own, even if two passes agreed.
        has_length = any(len(seen) > 1 for seen in values.values())
        same_count = len(self.theirs) == len(first.rows) or not has_length
        yield evidence.Compared(
            len(self.theirs), sum(map(bool, foreign)), tuple(sorted(altered)), same_count
        )

        # A field that sharding alters, such as a packed block or a worker's id, identifies nothing.
        paths = [path for path in stable if path not in altered]
        ours, theirs = Counter(keys(first.rows, paths)), Counter(keys(self.theirs, paths))
        has_every_field = first.rows and len(paths) == len(first.rows[0])
        if paths and (has_every_field or len(ours) > (len(first.rows) / 2 if altered else 1)):
            duplicates, missing = (theirs - ours).total(), (ours - theirs).total()
            yield EpochCompared(len(self.theirs), len(first.rows), duplicates, missing, whole=True)
        elif first.rows:
            yield NotChecked(
                f"{_COUNTING}, as no field tells one sample from another in every pass"
            )

    def _beginnings(self, stable: list[str]) -> Iterator[Event]:
        if self.theirs and len(stable) < len(self.theirs[0]):
            # Beside random data, a step counter is the same in every worker, and proves nothing.
            start = _rows(self.notes[0])[:_FEWEST_DISTINCT]
            counters = [[checksum(first + step) for step in range(len(start))] for first in (0, 1)]
            stable = [path for path in stable if column(start, path) not in counters]
        for one, other in combinations(self.notes, 2) if stable else ():
            if alike := _same_start(keys(_rows(one), stable), keys(_rows(other), stable)):
                yield EpochCompared(2 * alike, alike, alike, 0, whole=False)
                return
        yield NotChecked(
            f"{'missing samples' if stable else _COUNTING}, as the stream did not end in time"
        )

    def _order(self, first: Pass, second: Pass, stable: list[str]) -> Iterator[Event]:
        paths = stable or list(first.rows[0] if first.rows else ())
        length = min(len(first.rows), len(second.rows))
        if keys(first.rows[:length], paths) == keys(second.rows[:length], paths):
            return
        epochs = zip(self.notes, self.run.notes(1), strict=False)
        alike = [
            _same_start(keys(_rows(a), paths), keys(_rows(b), paths)) for a, b in epochs if a.rows
        ]
        if alike and all(alike):
            yield RepeatedOrder(sum(alike))

    def _share(self, stable: list[str]) -> evidence.RankShare:
        turns = zip(*map(_rows, self.notes), strict=False)
        rows = self.theirs if self.whole else [row for turn in turns for row in turn]
        paths = stable or list(rows[0] if rows else ())
        return evidence.RankShare(
            self.run.batches if self.ended else None, keys(rows, paths), self.whole, 0
        )

    def compare(self) -> Iterator[Event]:
        failed = any(one.failed_samples for one in self.notes)
        seconds = READ_SECONDS * (self.run.count + 1 if self.whole or failed else 0.25)
        first = self._read(seconds)
        if failed and (first.complete or first.raised):
            yield evidence.Retried((None,) * first.raised, (None,) * first.complete, False)
        if failed or first.raised or not self.notes:
            return
        with self.run.next_epoch():
            second = self._read(seconds)
        second = second if second.rows else first  # It can be read only once.
        stable = stable_fields(first, second)
        if self.run.key.rank is not None and self.run.recipe.compare_ranks:
            yield self._share(stable)
        if self.whole and first.complete:
            yield from self._whole_epochs(first, stable)
        else:
            yield from self._beginnings(stable)
        yield from self._order(first, second, stable)
