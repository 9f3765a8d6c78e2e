"""Times the user's lines, and asks each kind of speed-up for its change.

It runs in one real worker, except for `AnalysisRun`, which starts that worker from the session.
"""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from loaderdoctor.benchmarking.speedups import kinds
from loaderdoctor.benchmarking.speedups.change import Change
from loaderdoctor.benchmarking.speedups.hot_lines import LineTimer
from loaderdoctor.benchmarking.speedups.pipeline import Pipeline
from loaderdoctor.benchmarking.timing.messages import Analysed, AnalysisRequest, WindowRequest
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.points import Settings
from loaderdoctor.objects.frames import describe_own_error
from loaderdoctor.probe import workers
from loaderdoctor.probe.boundary import call_user_code
from loaderdoctor.process.journal import Journal

if TYPE_CHECKING:
    from loaderdoctor.frameworks.parts import LoaderParts

_PROFILE_SECONDS = 2.0
_MOST_BATCHES = 200
_SAMPLES_COMPARED = 16
_SLOW_SAMPLE_SECONDS = 1e-3


def _proposals(pipeline: Pipeline, journal: Journal) -> Iterator[Change]:
    """Yield the first usable change of each module in `kinds/`. An error in one is recorded."""
    for module in pkgutil.iter_modules(kinds.__path__):
        kind = import_module(f"{kinds.__name__}.{module.name}")
        try:
            # A kind that never changes what is read says so, and needs no comparison.
            if not getattr(kind, "CHANGES_READING", True):
                changes = kind.propose(pipeline)
            elif pipeline.obstacle:
                continue
            else:
                changes = map(pipeline.judged, kind.propose(pipeline))
            if first_usable := next(filter(None, changes), None):
                yield first_usable
        except Exception as error:
            what = f"the speed-up {module.name}"
            journal.record(evidence.InternalError.of(what, describe_own_error(error), False))


class _AnalysingTap:
    """The tap that runs the whole analysis in place of a worker's first fetch."""

    def __init__(
        self,
        observer: "_Observer",
        journal: Journal,
        dataset: Any,
        batched: bool,
        collate_fn: Any,
        drop_last: bool,
    ) -> None:
        self.request = observer.request
        self.indices = observer.indices
        self.journal = journal
        self.dataset = dataset
        self.batched = batched
        self.collate_fn = collate_fn
        self.drop_last = drop_last

    def _reader(self, dataset: Any, collate_fn: Any) -> Callable[[Any], Any]:
        """A function that reads the batch for some indices, with this dataset and collate_fn."""
        from loaderdoctor.benchmarking.timing.fetching import TimingTap

        is_slow = self.request.timings.sample_seconds > _SLOW_SAMPLE_SECONDS
        request = WindowRequest(Settings(1), seconds=0, limit=0, slow_samples=is_slow)
        tap = TimingTap(request, self.journal, dataset, self.batched, collate_fn, self.drop_last)
        return lambda indices: tap.fetch(indices).batch

    def _indices_to_compare(self) -> list[Any]:
        """The indices of a few samples, in batches that the sampler made."""
        if not self.batched:
            return self.indices[: _SAMPLES_COMPARED // 4]
        batches = [
            list(indices)[:_SAMPLES_COMPARED] for indices in self.indices[:_SAMPLES_COMPARED]
        ]
        return batches[: max(1, _SAMPLES_COMPARED // len(batches[0]))]

    def fetch(self, _: Any) -> Analysed:
        """Run the analysis, and return its result for the worker to send in place of a batch."""
        try:
            return self._analyse()
        finally:  # A change that raised has left its sample's stage.
            self.journal.set_stage(stages.IDLE)

    def _analyse(self) -> Analysed:
        """Compare the request's change with the original, or else time lines and find changes.

        The answer's request number is left at 0, for the session to fill in.
        """
        timer = LineTimer()
        if not self.request.change:
            read = self._reader(self.dataset, self.collate_fn)
            read(self.indices[-1])  # The first batch pays for imports and lazy handles.
            started = perf_counter()
            for indices in self.indices:
                timer.time(read, indices)
                if perf_counter() - started > _PROFILE_SECONDS:
                    break
        # The profile may have filled a cache, so the later batches are the ones to compare.
        self.indices.reverse()
        self.indices = self.indices[1:] or self.indices
        timings = self.request.timings
        indices = self._indices_to_compare()
        pipeline = Pipeline(
            self.dataset, self.collate_fn, self.batched, self._reader, indices, timings
        )
        if self.request.change:
            judged = pipeline.judged(self.request.change)
            return Analysed(request=0, hot_lines=(), changes=(judged,) if judged else ())
        changes = tuple(_proposals(pipeline, self.journal))
        return Analysed(
            request=0,
            hot_lines=timer.hottest(),
            changes=changes,
            obstacle=pipeline.obstacle,
            not_tried=tuple(pipeline.not_tried),
            video=pipeline.video_work,
        )


@dataclass(frozen=True)
class _Observer:
    """Puts an _AnalysingTap into the worker."""

    request: AnalysisRequest
    indices: list[Any]

    def taps(self, journal: Journal, in_worker: bool) -> Callable[..., _AnalysingTap]:
        return lambda *settings: _AnalysingTap(self, journal, *settings)


class AnalysisRun:
    """Starts one worker, and has it analyse the pipeline. It runs in the session."""

    def __init__(self, request: AnalysisRequest, parts: "LoaderParts", journal: Journal) -> None:
        self.request = request
        self.parts = parts
        self.journal = journal
        self.iterator: Any = None

    def answer(self, serial: int) -> Analysed:
        indices = list(islice(self.parts.epoch(), _MOST_BATCHES))
        method = self.journal.key.method
        loader = self.parts.loader(
            1, method, indices[:1], prefetch_factor=1, persistent_workers=False
        )
        self.iterator = workers.start(loader, _Observer(self.request, indices), self.journal)
        return replace(call_user_code(next, self.iterator), request=serial)
