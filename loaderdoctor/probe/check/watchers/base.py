"""What the watchers inside a reading process share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any, ClassVar

from torch.utils.data import IterableDataset

from loaderdoctor.model import stages
from loaderdoctor.objects.trail import Step
from loaderdoctor.probe.check.access import Rereader, in_time, spread
from loaderdoctor.probe.check.job import Notes, ReadJob
from loaderdoctor.probe.check.tracing import Trace
from loaderdoctor.probe.runtime.boundary import call_user_code, samples_of
from loaderdoctor.probe.runtime.journal import Journal

_SAMPLES_TRACED = 3
_TRACE_SECONDS = 0.5
_DISTINCT_REREADS = 16


@dataclass
class Scene:
    job: ReadJob
    journal: Journal
    notes: Notes
    dataset: Any
    batched: bool
    roots: list[Step]
    collate_fn: Any
    """None unless it is the user's own."""
    stream: Iterator[Any] | None = None
    """The epoch's iterator, once it has begun."""

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def has_own_collate(self) -> bool:
        return self.batched and self.collate_fn is not None

    @property
    def in_worker(self) -> bool:
        return self.notes.worker is not None

    @cached_property
    def rereader(self) -> Rereader:
        """For use after the epoch, when lazily made generators exist."""
        return Rereader(self.dataset, self.batched, self.roots, self.journal)

    def indices(self, count: int) -> list[Any]:
        """Of samples that this process has read."""
        return [index for index, _ in spread(self.notes.rows, count)]

    def samples_again(self) -> Iterator[Any]:
        if not self.is_stream:
            yield from map(self.rereader.sample, cycle(self.indices(_DISTINCT_REREADS)))
            return
        for sample in samples_of(call_user_code(iter, self.dataset)):
            self.journal.beat(stages.EXAMINE)
            yield sample

    def read_again(self, most: int, seconds: float) -> int:
        """Read samples that were read before, and drop them. Returns how many."""
        return sum(1 for _ in in_time(islice(self.samples_again(), most), seconds))

    @cached_property
    def trace(self) -> Trace:
        """The code that reading runs."""
        trace = Trace()
        _ = self.rereader  # Made first, or its walk would be traced too.
        with trace.recording():
            self.read_again(_SAMPLES_TRACED, _TRACE_SECONDS)
        return trace


class Watcher:
    """Looks for one family of faults. The hooks are called in this order."""

    looks_for: ClassVar[str]
    """As a report names it, if it could not be checked."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def after_sample(self, seconds: float) -> None:
        pass

    def before_collate(self, samples: list[Any]) -> None:
        pass

    def after_batch(self, batch: Any, samples: list[Any], indices: list[Any]) -> None:
        pass

    def at_epoch_end(self) -> None:
        """Before any watcher has read samples again."""

    def examine(self) -> None:
        """May read samples again."""
