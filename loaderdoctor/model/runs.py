"""The events of a check, grouped by loader and start method, as the rules read them."""

from dataclasses import dataclass

from loaderdoctor.model.code import Place
from loaderdoctor.model.evidence import (
    Compared,
    E,
    Event,
    Launched,
    LoaderFound,
    NotChecked,
    Read,
    Stalled,
    Stopped,
    WaitsOn,
    YieldsBatches,
)
from loaderdoctor.model.frameworks import FRAMEWORKS, Framework
from loaderdoctor.model.options import CheckOptions


class HasEvents:
    """A holder of events, which can be looked up by their class."""

    events: tuple[Event, ...]

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def first(self, kind: type[E]) -> E | None:
        return next(iter(self.all(kind)), None)


@dataclass(frozen=True)
class Run(HasEvents):
    """All that was seen of one loader under one start method."""

    method: str
    loader: LoaderFound
    events: tuple[Event, ...]
    rank: int | None = None

    @property
    def framework(self) -> Framework:
        return FRAMEWORKS[self.loader.framework]

    @property
    def skipped(self) -> bool:
        """Whether the whole run was left out."""
        return any(event.whole_run for event in self.all(NotChecked))

    @property
    def launched(self) -> Launched:
        """The state in which workers were started, or a blank one if none was recorded."""
        return self.first(Launched) or Launched()

    @property
    def waits_on(self) -> Place | None:
        """The object that a stalled process was waiting for, if that is known.

        An uncertain one counts only if the kernel had the process waiting for a thread.
        """
        on_thread = any(stall.waits_for_thread for stall in self.all(Stalled))
        for wait in self.all(WaitsOn):
            if wait.certain or on_thread:
                return wait.place
        return None

    @property
    def differing_fields(self) -> set[str]:
        """The fields that differ from a read without workers; for a stream, also its length."""
        comparisons = self.all(Compared)
        fields = {field for compared in comparisons for field in compared.fields}
        if not all(compared.same_count for compared in comparisons):
            fields.add("length")
        return fields

    @property
    def own_batch_size(self) -> int | None:
        """The size of the batches that the dataset itself yields, if it does."""
        return max((event.size for event in self.all(YieldsBatches)), default=None)

    @property
    def unit(self) -> str:
        """What one read of the dataset gives, and so what the counts of this run are of."""
        return "batch" if self.own_batch_size else "sample"

    @property
    def samples_read(self) -> int:
        """How many samples of the first epoch were read, by the last count of each process."""
        last_count_by_worker = {read.worker: read.samples for read in self.all(Read)}
        return sum(last_count_by_worker.values())

    @property
    def complete(self) -> bool:
        """Whether a whole epoch was read."""
        by_worker = {read.worker: read.complete for read in self.all(Read)}
        return bool(by_worker) and all(by_worker.values()) and not self.all(Stopped)


@dataclass(frozen=True)
class Evidence(HasEvents):
    """All that the rules need to write a check's report."""

    runs: tuple[Run, ...]
    options: CheckOptions
    events: tuple[Event, ...] = ()
    """The events that belong to no single run."""
    of_command: bool = False
    """Whether the target is a command."""
