"""Times one window: it starts the workers, lets the queues settle, and then times whole rounds.

A round is one batch from each worker. It runs in a session.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter, process_time, thread_time
from typing import Any

import psutil

from loaderdoctor.benchmarking.speedups.applying import loop_statement
from loaderdoctor.benchmarking.timing import resources
from loaderdoctor.benchmarking.timing.fetching import BenchObserver
from loaderdoctor.benchmarking.timing.messages import Measured, WindowRequest
from loaderdoctor.benchmarking.timing.stopwatch import Label
from loaderdoctor.benchmarking.timing.waits import WaitProfile
from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.frameworks.consumer import Consumer
from loaderdoctor.frameworks.delivery import Delivery
from loaderdoctor.frameworks.parts import LoaderParts
from loaderdoctor.machine.limits import allowed_cores, usable_cores
from loaderdoctor.model import stages
from loaderdoctor.model.points import Window
from loaderdoctor.model.throughput import Stage
from loaderdoctor.objects import batches
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.probe import workers
from loaderdoctor.probe.boundary import call_user_code
from loaderdoctor.probe.session import PID_FILE
from loaderdoctor.process.journal import Journal, get
from loaderdoctor.process.reaping import descendants

_MOST_BATCH_TIMES = 1000
_MOST_ROUNDS = 200
"""About this many rounds of a window are recorded. Quicker ones are recorded in groups."""
_FEWEST_ROUNDS = 2


class StepError(Exception):
    """The training step raised."""


class NoBatch(Exception):
    """The loader ended, or a worker could not send its batch."""


class FreshIndices:
    """The sampler's indices, epoch after epoch, for all of a session's windows.

    Each window takes up where the last one stopped, so the page cache cannot flatter it.
    """

    def __init__(self, parts: LoaderParts) -> None:
        self.wrapped = False
        """Whether an epoch has been used up, so that samples are being read again."""
        self.drawn = 0
        """How many batches' indices have been given out."""
        self._source = self._endlessly(parts)

    def _endlessly(self, parts: LoaderParts) -> Iterator[Any]:
        while True:
            empty = True
            for indices in islice(parts.epoch(), parts.batches):
                empty = False
                self.drawn += 1
                yield indices
            if empty:
                return
            self.wrapped = True

    def __iter__(self) -> Iterator[Any]:
        return islice(self._source, None)  # A view: closing it leaves the source open.


@dataclass
class _Tally:
    """Totals over the batches of one window."""

    batches: int = 0
    samples: int = 0
    fetch_seconds: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0
    helper_cpu_seconds: float = 0.0
    step_cpu_seconds: float = 0.0
    stage_seconds: Counter[Label] = field(default_factory=Counter)
    waits: WaitProfile = field(default_factory=WaitProfile)
    rounds: list[tuple[int, float]] = field(default_factory=list)
    """At the end of each recorded round, the samples and the seconds so far."""


class WindowRun:
    """Times one window, in the session's main process."""

    def __init__(
        self,
        request: WindowRequest,
        parts: LoaderParts,
        indices: FreshIndices,
        consumer: Consumer,
        journal: Journal,
    ) -> None:
        self.request = request
        self.parts = parts
        self.indices = indices
        self.consumer = consumer
        self.journal = journal
        self.iterator: Any = None
        steps = math.ceil(max(1, request.settings.workers) / consumer.batches_per_step)
        self._batches_in_round = steps * consumer.batches_per_step
        """A batch from each worker, rounded up to whole steps."""
        self._taken = 0
        self._delivering_workers: set[int | None] = set()
        self._batch_bytes = 0
        self._first_batch_at = 0.0
        self._tally = _Tally()

    def _loader(self, indices: Iterable[Any]) -> Any:
        """A loader with the request's settings, which reads these indices."""
        settings = self.request.settings
        return self.parts.loader(
            settings.workers,
            self.journal.key.method,
            indices,
            pin_memory=settings.pin_memory,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=self.request.persistent,
            **({} if self.parts.in_order and self.request.in_order else {"in_order": False}),
        )

    def _start(self, loader: Any) -> None:
        """Start the workers, and give the consumer any part of a speed-up that runs in the loop."""
        change = self.request.change
        if change and change.in_loop and self.request.converts:
            self.consumer.convert = loop_statement(change)
        else:
            self.consumer.convert = None
        self.iterator = workers.start(loader, BenchObserver(self.request), self.journal)

    def _step(self, batch: Any) -> None:
        """Run the training step on one batch. Raises StepError if it fails."""
        self.journal.set_stage(stages.STEP)
        cpu_before = thread_time()
        try:
            self.consumer.take(batch)
        except Exception as raised:
            error = describe_error(raised)
            where = f" at {error.source.location}" if error.source else ""
            raise StepError(
                f"The step failed on batch {self._taken:,} ({batches.shapes(batch)}){where}: "
                f"{error}"
            ) from None
        self._tally.step_cpu_seconds += thread_time() - cpu_before

    def _take_round(self) -> None:
        """Take one round of batches, run the step on each, and add them to the tally."""
        tally = self._tally
        for _ in range(self._batches_in_round):
            self.journal.set_stage(stages.WAIT)
            delivery: Delivery | None = call_user_code(next, self.iterator, None)
            if delivery is None:
                raise NoBatch
            self._taken += 1
            self._delivering_workers.add(delivery.worker)
            if self._taken == 1:
                self._first_batch_at = perf_counter()
            if self._taken <= self._batches_in_round:
                self._batch_bytes = max(self._batch_bytes, batches.size_in_bytes(delivery.batch))
            self._step(delivery.batch)
            tally.batches += 1
            tally.samples += delivery.samples
            tally.cpu_seconds += delivery.cpu_seconds
            tally.helper_cpu_seconds += delivery.helper_cpu_seconds
            tally.stage_seconds.update(delivery.stages or {})
            if delivery.waits:
                tally.waits.add(delivery.waits)
            if tally.batches <= _MOST_BATCH_TIMES:
                tally.fetch_seconds.append(delivery.seconds)

    def _has_time_for(self, seconds: float) -> bool:
        """Whether that many more seconds would stay within the request's limit."""
        return perf_counter() + seconds < self._first_batch_at + self.request.limit

    def _warm_up(self) -> bool:
        """Skip the batches that were queued at the start. Returns whether there was time to."""
        self._take_round()
        round_seconds = max(self._tally.fetch_seconds)
        settings = self.request.settings
        for _ in range(settings.prefetch_factor - 1 if settings.workers else 0):
            if not self._has_time_for((_FEWEST_ROUNDS + 1) * round_seconds):
                return False
            started = perf_counter()
            self._take_round()
            round_seconds = perf_counter() - started
        return True

    def _time_rounds(self, started: float) -> None:
        """Take rounds until the window is long enough, or its limit is near."""
        tally = self._tally
        rounds = 0
        last_recorded = 0.0
        while True:
            self._take_round()
            rounds += 1
            elapsed = perf_counter() - started
            enough = elapsed >= self.request.seconds and rounds >= _FEWEST_ROUNDS
            done = enough or not self._has_time_for(elapsed / rounds)
            if done or elapsed - last_recorded >= self.request.seconds / _MOST_ROUNDS:
                tally.rounds.append((tally.samples, elapsed))
                last_recorded = elapsed
            if done:
                return

    def _idle_workers(self) -> int:
        """How many workers had no share of a stream. In order, the others each have had a turn."""
        count = self.request.settings.workers
        takes_turns = self.parts.in_order and self.request.in_order
        if not (self.parts.is_stream and takes_turns) or None in self._delivering_workers:
            return 0
        return max(0, count - len(self._delivering_workers))

    def answer(self, serial: int) -> Measured:
        """Time the window, and return it with the CPU, disk and memory that it used."""
        shared_before = resources.shared_memory_used()
        launched = perf_counter()
        self._start(self._loader(self.indices))
        steady = self._warm_up()

        # Read the counters now, since that is too slow to do inside the timed stretch.
        this_process = psutil.Process()
        children = descendants(this_process)
        launcher = psutil.Process(get(self.journal.folder / PID_FILE))
        rank_processes = [this_process, *children]
        job_processes = [launcher, *descendants(launcher)]
        pinning_thread = loader_hooks().pinning_thread_id(self.iterator)
        pin_before = resources.thread_cpu_seconds(pinning_thread)
        before = resources.read_counters(rank_processes, job_processes)
        counted_from = perf_counter()
        if self.consumer.ahead_seconds_per_batch:  # The device has caught up meanwhile.
            self._take_round()

        self.consumer.edge()  # This discards the step's totals from the warm-up.
        cpu_before = process_time()
        tally = self._tally = _Tally()
        started = perf_counter()
        self._time_rounds(started)
        totals = self.consumer.edge()
        seconds = perf_counter() - started
        counted_seconds = perf_counter() - counted_from
        main_cpu = process_time() - cpu_before - tally.step_cpu_seconds
        main_cpu -= totals.other_threads_cpu_seconds
        after = resources.read_counters(rank_processes, job_processes)
        pin_cpu = min(main_cpu, resources.thread_cpu_seconds(pinning_thread) - pin_before)
        self.journal.set_stage(stages.WAIT)

        settings = self.request.settings
        worker_cpu = tally.cpu_seconds if settings.workers else 0.0
        helper_cpu = tally.helper_cpu_seconds if settings.workers else 0.0
        # /dev/shm is the whole machine's, so no more is counted than full queues could hold.
        most_shared = self._batch_bytes * (settings.workers * settings.prefetch_factor + 1)
        counts = [0, *(samples for samples, _ in tally.rounds)]
        disk_bytes = after.disk_bytes
        if disk_bytes:
            disk_bytes -= before.disk_bytes or 0
        window = Window(
            settings=settings,
            seconds=seconds,
            samples=tuple(now - then for then, now in zip(counts, counts[1:], strict=False)),
            arrivals=tuple(round(elapsed, 6) for _, elapsed in tally.rounds),
            batches=tally.batches,
            fetch_seconds=tuple(round(fetch, 7) for fetch in tally.fetch_seconds),
            worker_cpu_seconds=worker_cpu / tally.batches,
            helper_cpu_seconds=helper_cpu / tally.batches,
            main_cpu_seconds=max(0.0, main_cpu) / tally.batches,
            step_seconds=totals.step_seconds / tally.batches,
            copy_seconds=totals.copy_seconds / tally.batches,
            first_batch_seconds=self._first_batch_at - launched,
            live_workers=loader_hooks().live_workers(
                self.iterator, loader_hooks().workers_of(self.iterator)
            ),
            main_memory_bytes=this_process.memory_info().rss,
            worker_memory_bytes=resources.private_bytes(children),
            shared_memory_bytes=min(
                most_shared, max(0, resources.shared_memory_used() - shared_before)
            ),
            batch_bytes=self._batch_bytes,
            disk_bytes=disk_bytes,
            other_cpu_share=resources.share_lost_to_others(
                before, after, counted_seconds, len(allowed_cores()), usable_cores()
            ),
            steady=steady,
            reread=self.indices.wrapped or self.parts.is_stream,
            device_memory_bytes=totals.device_memory_bytes,
            gpu_use=totals.gpu_use,
            rank=self.journal.key.rank,
            pin_cpu_seconds=max(0.0, pin_cpu) / tally.batches,
            ahead_seconds=self.consumer.ahead_seconds_per_batch,
            batches_per_step=self.consumer.batches_per_step,
            idle_workers=self._idle_workers(),
        )
        timed_stages = (
            Stage(name, type_name, total / tally.batches)
            for (name, type_name), total in tally.stage_seconds.items()
        )
        return Measured(
            request=serial,
            window=window,
            stages=tuple(timed_stages),
            unmoved=self.consumer.unmoved or (),
            waits=tally.waits if self.request.by_wait else None,
            throttled_share=(after.throttled_seconds - before.throttled_seconds) / counted_seconds,
        )
