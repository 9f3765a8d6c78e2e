"""What a rule is made of, and helpers that many rules use.

It runs in the supervisor. Fault, Fix, `sample_path` and `natural_order` serve the watcher too.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from loaderdoctor.model import evidence, stages
from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.harms import Mutated
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.model.remedies import Remedy
from loaderdoctor.model.runs import Run


class Fix(NamedTuple):
    """The advice for a fault: in words, as code, and as remedies for `fix` to try."""

    text: str
    code: str = ""
    remedies: tuple[Remedy, ...] = ()
    """What `fix` tries, best first. Code for the first is printed too: see shared/snippets.py."""


@dataclass(frozen=True)
class Fault:
    """A finding as one run shows it. Faults with the same rule and key become one finding."""

    path: str | None
    """The culprit, as Python would name it."""
    message: str
    """The headline, with no capital or full stop."""
    fix: Fix
    detail: str = ""
    """What was measured, in sentences."""
    symptom: str = ""
    """Completes "You see: ...", with what happens without this tool."""
    source: Frame | None = None
    stack: tuple[Frame, ...] = ()
    also_at: tuple[str, ...] = ()
    """The first few of the other culprits that are alike."""
    count: int = 1
    """How many such culprits there are, if that is more than the paths given."""
    key: object = None
    """What it has in common with the faults that it is folded with. None stands for its path."""
    explains: tuple[Event, ...] = ()
    """Events that later rules do not get to see: consequences are not findings."""
    everywhere: bool = False
    """Whether it is known to apply to every start method, even one that did not reach it."""
    without_workers: bool | None = None
    """Whether it also happens with num_workers=0, if the finding should say so."""
    only_a_note: bool = False
    is_error: bool = False
    """Whether it is an error, though its rule gives warnings."""
    only_explains: bool = False
    """Whether this run is free of it, though some of the run's events follow from it."""


Faults = Iterator[Fault]


def _are_alike(failure: evidence.Failure, other: evidence.Failure) -> bool:
    """Whether two failures of one type, in different processes, may have the same cause."""
    if isinstance(failure, evidence.SampleFailed) and isinstance(other, evidence.SampleFailed):
        same_line = failure.error.source == other.error.source
        return failure.error.type == other.error.type and same_line
    if isinstance(failure, evidence.Died) and isinstance(other, evidence.Died):
        line_is_unknown = failure.source is None or other.source is None
        return failure.index == other.index or line_is_unknown or failure.source == other.source
    return True


@dataclass(frozen=True)
class Case:
    """Every run of one loader on one rank, as it was recorded."""

    runs: dict[str, Run]
    """The runs, by start method."""

    def ran(self, method: str) -> Run | None:
        """The run under `method`, if it got as far as reading samples."""
        run = self.runs[method]
        stuck_reading = any(stop.stage == stages.SAMPLE for stop in run.all(evidence.Stopped))
        return run if run.samples_read or stuck_reading else None

    def runs_that_read(self, methods: Iterable[str]) -> list[Run]:
        """The runs under these start methods that got as far as reading samples."""
        runs = [self.ran(method) for method in methods]
        return [run for run in runs if run]

    def also_without_workers(self, run: Run, failure: evidence.Failure) -> bool:
        """Whether a failure of `run` also happens when the main process does the reading.

        A retry in the same build decides, if there was one. Otherwise the run without workers does.
        So it does if workers wrote files, since the retry may only meet what they have spoilt.
        """
        if run.method == NO_WORKERS:
            return True
        without_workers = self.runs[NO_WORKERS]
        has_read_it = without_workers.complete or without_workers.all(evidence.ReadAlone)
        trusts_retry = not (run.all(evidence.WorkerWroteFiles) and has_read_it)
        if trusts_retry and isinstance(failure, (evidence.SampleFailed, evidence.CollateFailed)):
            collating = isinstance(failure, evidence.CollateFailed)
            for retried in run.all(evidence.Retried):
                if retried.collating == collating:
                    if not collating and failure.index in retried.failed + retried.passed:
                        return failure.index in retried.failed
                    if retried.failed and not retried.passed:
                        return True
        index = getattr(failure, "index", None)
        if any(
            index in read_alone.indices for read_alone in without_workers.all(evidence.ReadAlone)
        ):
            return False
        return any(_are_alike(failure, other) for other in without_workers.all(type(failure)))

    def only_with_workers(self, run: Run) -> list[evidence.Failure]:
        """Failures while reading that the main process does not share."""
        kinds = (evidence.SampleFailed, evidence.CollateFailed, evidence.Stopped)
        failures: list[evidence.Failure] = []
        for failure in run.all(evidence.Failure):
            if not isinstance(failure, kinds) or self.also_without_workers(run, failure):
                continue
            if getattr(failure, "stage", "") != stages.LOAD:
                failures.append(failure)
        return failures


@dataclass(frozen=True)
class Rule:
    """One kind of fault, and the function that finds it in a run."""

    name: str
    severity: str
    detect: Callable[[Run, Case], Iterable[Fault]]
    """Finds the faults in one run.

    The run lacks the events that earlier rules explained. The case has them all.
    """
    errors: tuple[str, ...] = ()
    """Phrases of the error messages that `explain` answers with this rule's page."""
    harms_only_training: bool = False
    """Whether a loader that is not for training gets only a note, as it may do this on purpose."""


def sample_path(index: str | None, member: str | None = None) -> str:
    """The path of a sample or of its field, as in "dataset[3]['image']".

    A stream's samples have no index, so their path is "dataset", without the field.
    """
    return f"dataset[{index}]{member or ''}" if index else "dataset"


def natural_order(text: str) -> tuple[int, str]:
    """A sort key for paths and indices that puts "dataset[9]" before "dataset[10]"."""
    return len(text), text


def writes_to(place: Place | None, run: Run) -> tuple[Mutated, ...]:
    """The run's events that say that reading changed the object at `place`."""
    return tuple(write for write in run.all(Mutated) if place and write.place.path == place.path)


def raised_with(run: Run, *phrases: str) -> list[evidence.Raised]:
    """The run's exceptions whose message has any of these phrases."""
    return [
        event
        for event in run.all(evidence.Raised)
        if any(phrase in event.error.message for phrase in phrases)
    ]


def describe_failure(failure: evidence.Failure) -> str:
    """What the user sees of a failure, in a few words."""
    if isinstance(failure, evidence.Raised):
        return f'"{failure.error}"'
    if isinstance(failure, evidence.Died):
        return f"a worker ends with {failure.ending}"
    return "a hang"
