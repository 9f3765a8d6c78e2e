"""Where batches are read: torch's own fetcher, with a clock around each batch."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple

from loaderdoctor.internals import loaders, processes
from loaderdoctor.model import stages
from loaderdoctor.model.evidence import SendFailed
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.indices import label
from loaderdoctor.probe.bench.orders import Order
from loaderdoctor.probe.bench.stopwatch import Label, Stopwatch
from loaderdoctor.probe.runtime.journal import Journal
from loaderdoctor.probe.runtime.workers import fetch_with

READING = "reading", ""
COLLATING = "collate_fn", ""


class Delivery(NamedTuple):
    batch: Any
    samples: int
    seconds: float
    cpu_seconds: float
    helper_cpu_seconds: float
    """Since the last batch, so that they cover the thread that pickles and sends."""
    stages: dict[Label, float] | None


class _Beating:
    """Shows which sample is being read, and lets the worker stop between two of them."""

    def __init__(self, dataset: Any, journal: Journal) -> None:
        self._dataset = dataset
        self._journal = journal

    def __getitem__(self, index: Any) -> Any:
        self._journal.beat(
            stages.SAMPLE, repr(index) if type(index) in (int, str) else label(index)
        )
        sample = self._dataset[index]
        self._journal.samples += 1
        return sample

    def __iter__(self) -> Any:
        for sample in self._dataset:
            self._journal.samples += 1
            self._journal.beat(stages.SAMPLE)
            yield sample


class _Marking:
    """For samples so quick that a beat for each would distort their timing."""

    def __init__(self, dataset: Any, journal: Journal) -> None:
        self._dataset = dataset
        self._marker = journal.marker

    def __getitems__(self, indices: Any) -> list[Any]:
        dataset, marker, samples = self._dataset, self._marker, []
        for index in indices:
            if type(index) is int:
                marker[0] = index
            samples.append(dataset[index])
        return samples


class TimedFetcher:
    def __init__(
        self,
        order: Order,
        journal: Journal,
        dataset: Any,
        batched: bool,
        collate_fn: Callable[[Any], Any],
        drop_last: bool,
    ) -> None:
        from torch.utils.data import IterableDataset

        from loaderdoctor.probe.bench.moving import own_batch_size
        from loaderdoctor.targets.recipe import named_parts, reads_whole_batches, root_steps

        self._journal = journal
        self._collate_fn = collate_fn
        self._count = len if batched else own_batch_size
        self._samples = 0
        self._stopwatch = Stopwatch() if order.by_stage else None
        if self._stopwatch:
            self._stopwatch.attach(root_steps(named_parts(dataset, collate_fn)))
        self._is_stream = isinstance(dataset, IterableDataset)
        self._in_one_call = batched and not self._is_stream and reads_whole_batches(dataset)
        if not self._in_one_call and (order.slow_samples or not (batched or self._is_stream)):
            dataset = _Beating(dataset, journal)
        elif not (self._in_one_call or self._is_stream):
            dataset = _Marking(dataset, journal)
        self._settings = self._is_stream, dataset, batched, self._collate, drop_last
        self._fetcher = loaders.stock_fetcher(*self._settings)
        self._clocks = process_time(), thread_time()
        self._batched = batched

    def _collate(self, samples: Any) -> Any:
        if self._is_stream or not self._batched:
            self._samples = self._count(samples)
        if self._stopwatch:
            return self._stopwatch.time(COLLATING, self._collate_fn, samples)
        return self._collate_fn(samples)

    def _read(self, indices: Any) -> Any:
        try:
            return self._fetcher.fetch(indices)
        except StopIteration:
            if not self._is_stream:
                raise
        self._fetcher = loaders.stock_fetcher(*self._settings)  # A short stream starts again.
        return self._fetcher.fetch(indices)

    def fetch(self, indices: Any) -> Delivery:
        self._journal.beat(stages.SAMPLE, label(indices) if self._in_one_call else None)
        self._samples = len(indices) if self._batched else 1
        started = perf_counter()
        watch = self._stopwatch
        batch = watch.time(READING, self._read, indices) if watch else self._read(indices)
        seconds = perf_counter() - started
        before, self._clocks = self._clocks, (process_time(), thread_time())
        total, own = (now - then for now, then in zip(self._clocks, before, strict=True))
        self._journal.beat(stages.IDLE)
        by_stage = watch.lap() if watch else None
        return Delivery(batch, self._samples, seconds, total, total - own, by_stage)


def limit_threads() -> None:
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


@dataclass(frozen=True)
class BenchObserver:
    order: Order

    def observe(self, journal: Journal) -> None:
        def make_fetcher(*settings: Any) -> TimedFetcher:
            if self.order.settings.threads_limited:
                limit_threads()
            return TimedFetcher(self.order, journal, *settings)

        def report_lost_batch(message: Any, error: Exception) -> object:
            journal.record(SendFailed(describe_error(error), ()))
            return message[0], None

        fetch_with(make_fetcher, journal)
        processes.on_queue_pickling_error(report_lost_batch)
