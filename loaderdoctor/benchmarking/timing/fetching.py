"""Times each batch in the process that reads it.

It runs in a reading process: a worker, or the session in the run without workers.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter, process_time, thread_time
from typing import Any, ClassVar

from loaderdoctor.benchmarking.speedups.applying import applied
from loaderdoctor.benchmarking.timing.messages import WindowRequest
from loaderdoctor.benchmarking.timing.stopwatch import Stopwatch
from loaderdoctor.benchmarking.timing.waits import WaitTimer
from loaderdoctor.frameworks.delivery import Delivery
from loaderdoctor.internals import processes
from loaderdoctor.model import stages
from loaderdoctor.model.evidence import SendFailed
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.indices import label
from loaderdoctor.probe.tap import Tap
from loaderdoctor.process.journal import Journal

READING = "reading", ""
COLLATING = "collate_fn", ""
change_in_force = ExitStack()
"""Holds the speed-up that this process reads with. Closing it undoes the speed-up."""


class TimingTap(Tap):
    """The tap of a benchmark. It times each batch, and wraps it in a Delivery with its times."""

    def __init__(
        self,
        request: WindowRequest,
        journal: Journal,
        dataset: Any,
        batched: bool,
        collate_fn: Any,
        drop_last: bool,
    ) -> None:
        from loaderdoctor.frameworks.parts import root_links, sent_to_workers
        from loaderdoctor.objects.batches import own_batch_size

        self._journal = journal
        self._slow_samples = request.slow_samples
        super().__init__(dataset, batched, collate_fn, drop_last)
        self._count_samples = len if self.batched else own_batch_size
        self._samples_in_batch = 0
        self._stopwatch = Stopwatch() if request.by_stage else None
        if self._stopwatch:
            self._stopwatch.attach(root_links(sent_to_workers(self.dataset, self.collate_fn)))
        self._wait_timer = WaitTimer() if request.by_wait else None
        self._cpu_clocks = process_time(), thread_time()

    def __getitem__(self, index: Any) -> Any:
        """Read one sample, and note in the journal which it is.

        Setting the stage lets the worker stop here, but would distort the time of quick samples.
        """
        if self._slow_samples or not self.batched:
            name = repr(index) if type(index) in (int, str) else label(index)
            self._journal.set_stage(stages.SAMPLE, name)
        elif type(index) is int:
            self._journal.marker[0] = index
        sample = self.dataset[index]
        self._journal.samples += 1
        return sample

    def _stream_with_stages(self) -> Iterator[Any]:
        """Yield the stream's samples, and show progress in the journal after each."""
        for sample in self.dataset:
            self._journal.samples += 1
            self._journal.set_stage(stages.SAMPLE)
            yield sample

    def __iter__(self) -> Iterator[Any]:
        return self._stream_with_stages() if self._slow_samples else iter(self.dataset)

    def collate(self, samples: Any) -> Any:
        if self.is_stream or not self.batched:
            self._samples_in_batch = self._count_samples(samples)
        if self._stopwatch:
            return self._stopwatch.time(COLLATING, self.collate_fn, samples)
        return self.collate_fn(samples)

    def _read(self, indices: Any) -> Any:
        """Fetch one batch. A stream that has ended is started again."""
        try:
            return super().fetch(indices)
        except StopIteration:
            if not self.is_stream:
                raise
        self.start_epoch()
        return super().fetch(indices)

    def fetch(self, indices: Any) -> Delivery:
        """Fetch one batch, and return it with the time and the CPU time that it took."""
        self._journal.set_stage(stages.SAMPLE, label(indices) if self.reads_batches else None)
        self._samples_in_batch = len(indices) if self.batched else 1
        started = perf_counter()
        stopwatch = self._stopwatch
        waits = None
        try:
            if self._wait_timer:
                batch, waits = self._wait_timer.time(self._read, indices)
                waits.samples = self._samples_in_batch
            elif stopwatch:
                batch = stopwatch.time(READING, self._read, indices)
            else:
                batch = self._read(indices)
        except Exception:
            self._journal.set_stage(stages.IDLE)  # Or the worker would seem to hang in this sample.
            raise
        seconds = perf_counter() - started
        process_before, thread_before = self._cpu_clocks
        process_now, thread_now = self._cpu_clocks = process_time(), thread_time()
        process_cpu = process_now - process_before
        other_threads_cpu = process_cpu - (thread_now - thread_before)
        self._journal.set_stage(stages.IDLE)
        by_stage = stopwatch.lap() if stopwatch else None
        return Delivery(
            batch,
            self._samples_in_batch,
            seconds,
            process_cpu,
            other_threads_cpu,
            by_stage,
            self._journal.worker,
            waits,
        )


def limit_threads() -> None:
    """Hold BLAS, OpenMP and OpenCV to one thread in this process, which is a worker."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


@dataclass(frozen=True)
class BenchObserver:
    """Puts a TimingTap into each reading process. The session makes it and sends it to workers."""

    as_trained: ClassVar[bool] = True
    request: WindowRequest

    def taps(self, journal: Journal, in_worker: bool) -> Callable[..., TimingTap]:
        """Return the function that makes this process's tap, with any speed-up applied."""

        def make_fetcher(
            dataset: Any, batched: bool, collate_fn: Any, drop_last: bool
        ) -> TimingTap:
            if in_worker and self.request.settings.threads_limited:
                limit_threads()
            change_in_force.close()  # A persistent worker makes a fetcher for each epoch.
            change = applied(self.request.change, dataset, collate_fn)
            dataset, collate_fn = change_in_force.enter_context(change)
            return TimingTap(self.request, journal, dataset, batched, collate_fn, drop_last)

        def report_lost_batch(message: Any, error: Exception) -> object:
            """Record that a batch could not be pickled, and return None to be sent in its place."""
            journal.record(SendFailed(describe_error(error), ()))
            return message[0], None

        if in_worker:
            processes.on_queue_pickling_error(report_lost_batch)
        return make_fetcher
