"""Predicts a setting that was not measured, by replaying measured batch times.

Means are not enough. Batches are delivered in order, so one slow batch holds up every worker. It
runs in the supervisor.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loaderdoctor.benchmarking.statistics import fetch_seconds, per_batch, uncertainty
from loaderdoctor.model import averages
from loaderdoctor.model.points import Point, Window

_BATCHES_REPLAYED = 6000
_SATURATED = 0.85
"""The share of the cores above which workers slow each other down."""
_UNEVEN = 0.4
"""Batch times are uneven if their standard deviation is over this share of their mean."""
_MODEL_ERROR = 0.03
_LONG_BATCH_SECONDS = 0.02
_SMALLEST_SLOWDOWN = 1.5
_SHARE_OF_FULL_SLOWDOWN = 0.7
"""If N times the readers make each batch N times as slow, they gain nothing. This is near that."""


def core_use(window: Window, ranks: int = 1) -> float:
    """How many cores the workers and the main process kept busy in a window, over all ranks."""
    cpu = window.worker_cpu_seconds + window.main_cpu_seconds
    return ranks * cpu * window.batches / window.seconds


def _waits_for_other_readers(window: Window, fetch_alone: float, fewest_workers: int) -> bool:
    """Whether even its quicker batches took so long that the added workers gained little.

    `fetch_alone` is a batch's mean time with `fewest_workers`. The window's lower quartile is held
    against it, since a few slow batches by chance would move the mean.
    """
    growth = window.settings.workers / fewest_workers
    quick_fetch = sorted(window.fetch_seconds)[len(window.fetch_seconds) // 4]
    is_waiting = window.worker_cpu_seconds < quick_fetch / (2 * growth)
    slowdown = max(_SMALLEST_SLOWDOWN, _SHARE_OF_FULL_SLOWDOWN * growth)
    return growth > 1 and is_waiting and quick_fetch > fetch_alone * slowdown


def _prediction_error(
    points: Sequence[Point], fetches: Sequence[float], crowded_core_shares: Sequence[float]
) -> float:
    """How far a predicted rate may be off, as a share of it."""
    sampling = 2 * averages.pstdev(fetches) / averages.fmean(fetches) / math.sqrt(len(fetches))
    # More workers may use the cores that were idle even in the crowded windows.
    idle = 1 - averages.fmean(crowded_core_shares or [1])
    noise = max(min(1.0, uncertainty(point)) for point in points if point.workers)
    return _MODEL_ERROR + max(sampling, noise) + max(0.0, idle)


@dataclass(frozen=True)
class Model:
    """A loader and its step, as measured. Times are for one batch, and sizes for one rank."""

    fetches: tuple[float, ...]
    """The times that a worker took to make a batch, for the replay to draw from."""
    cpu_seconds: float
    """The CPU time of a worker."""
    main_seconds: float
    """The CPU time of the main process, apart from the step and from pinning."""
    step_seconds: float
    batches_per_second_at_most: float
    """What all the machine's cores can prepare."""
    batch_size: float
    batch_bytes: int
    main_bytes: float
    worker_bytes: float
    pin_seconds: float = 0.0
    """The CPU time of pinning. It has a thread of its own, so it overlaps the step."""
    storage_batches_per_second: float = math.inf
    """The best rate measured, if more readers only slowed each other down with cores free."""
    uncertainty: float = 0.0
    """How far a predicted rate may be off, as a share of it."""
    ahead_seconds: float = 0.0
    """The part of the step that runs while the loop fetches the next batch."""
    is_pinned: bool = False
    batches_per_step: int = 1

    @classmethod
    def fit(cls, points: Sequence[Point], cores: float, ranks: int = 1) -> "Model | None":
        """The model of the windows that had workers, or None if there are none."""
        windows = [window for point in points if point.workers for window in point.windows]
        windows = [window for window in windows if not window.settings.threads_limited] or windows
        if not windows:
            return None
        crowded = [window for window in windows if core_use(window, ranks) > _SATURATED * cores]
        fewest = min(window.settings.workers for window in windows)
        # A crowded window's times include waiting for a core, which is the ceiling's job.
        calm = [
            window
            for window in windows
            if window not in crowded or window.settings.workers == fewest
        ]
        storage_rate = math.inf
        with_fewest = [window for window in calm if window.settings.workers == fewest]
        alone = averages.fmean(fetch_seconds(with_fewest))
        contended = [window for window in calm if _waits_for_other_readers(window, alone, fewest)]
        if contended:
            rates = (ranks / point.seconds_per_batch for point in points if point.seconds_per_batch)
            storage_rate = max(rates)
            calm = [window for window in calm if window not in contended]
        cpu = per_batch(crowded or windows, "worker_cpu_seconds")
        main = per_batch(windows, "main_cpu_seconds")
        pin = per_batch(windows, "pin_cpu_seconds")
        ceiling = cores / max(cpu + main, 1e-9)
        if crowded:
            ceiling = (
                ranks
                * sum(window.batches for window in crowded)
                / sum(window.seconds for window in crowded)
            )
        with_most_workers = max(windows, key=lambda window: window.settings.workers)
        fetches = fetch_seconds(calm)
        crowded_core_shares = [core_use(window, ranks) / cores for window in crowded]
        return cls(
            uncertainty=_prediction_error(points, fetches, crowded_core_shares),
            fetches=tuple(fetches),
            ahead_seconds=per_batch(windows, "ahead_seconds"),
            is_pinned=with_most_workers.settings.pin_memory,
            batches_per_step=with_most_workers.batches_per_step,
            cpu_seconds=cpu,
            main_seconds=main - pin,
            pin_seconds=pin,
            storage_batches_per_second=storage_rate,
            step_seconds=per_batch(windows, "step_seconds") + per_batch(windows, "copy_seconds"),
            batches_per_second_at_most=ceiling,
            batch_size=sum(sum(window.samples) for window in windows)
            / sum(window.batches for window in windows),
            batch_bytes=max(window.batch_bytes for window in windows),
            main_bytes=averages.median(window.main_memory_bytes for window in windows),
            worker_bytes=with_most_workers.worker_memory_bytes / with_most_workers.settings.workers,
        )

    @property
    def mean_fetch(self) -> float:
        return averages.fmean(self.fetches)

    @property
    def mostly_waits(self) -> bool:
        """Whether a worker uses the CPU for under half of a batch's time, as with slow storage."""
        return self.cpu_seconds < self.mean_fetch / 2

    @property
    def is_uneven(self) -> bool:
        return averages.pstdev(self.fetches) > _UNEVEN * self.mean_fetch

    @property
    def needs_long_windows(self) -> bool:
        """Whether batch times vary, and are so long that a short window holds few of them."""
        return self.is_uneven and self.mean_fetch > _LONG_BATCH_SECONDS

    def replay(self, workers: int, prefetch_factor: int, ranks: int = 1) -> float:
        """Simulate the loader, and return its seconds for each batch if cores were no limit.

        Each batch takes a time drawn from `fetches`. Ranks wait for each other at every step.
        """
        queued = workers * prefetch_factor
        count = max(_BATCHES_REPLAYED // ranks, 10 * queued)
        draws = random.Random(0)
        free_at = [[0.0] * workers for _ in range(ranks)]
        taken_at = [0.0] * queued  # Taking a batch is what sends the indices of a later one.
        now = 0.0
        step_seconds = self.loop_seconds * self.batches_per_step
        for number in range(count):
            worker = number % workers
            for rank_free_at in free_at:
                begins_at = max(rank_free_at[worker], taken_at[number])
                rank_free_at[worker] = begins_at + draws.choice(self.fetches)
                now = max(now, rank_free_at[worker])
            taken_at.append(now)
            if (number + 1) % self.batches_per_step == 0:
                now += step_seconds
        # The pace is that of whole rounds, after the batches that were queued at the start.
        first = queued
        last = count // workers * workers
        return (taken_at[queued + last - 1] - taken_at[queued + first - 1]) / (last - first)

    def seconds_per_batch(self, workers: int, prefetch_factor: int, ranks: int = 1) -> float:
        """The replayed pace, held to what the cores, the storage and the step allow."""
        return max(self.replay(workers, prefetch_factor, ranks), self.shortest_pace(ranks))

    def shortest_pace(self, ranks: int = 1) -> float:
        """The fewest seconds for each batch that any number of workers can reach."""
        most = min(self.batches_per_second_at_most, self.storage_batches_per_second)
        return max(self.loop_seconds, ranks / most)

    @property
    def loop_seconds(self) -> float:
        """The seconds that the loop takes for each batch, if data is always ready."""
        return max(self.pace_with(self.main_seconds), self.pin_seconds)

    def pace_with(self, fetch_seconds: float) -> float:
        """The seconds for each batch, if the loop itself spends `fetch_seconds` on getting it."""
        return self.step_seconds + max(0.0, fetch_seconds - self.ahead_seconds)

    def for_part_of_a_batch(self, share: float) -> "Model":
        """The model of a batch that is `share` times the size, with all times scaled to match."""
        return replace(
            self,
            fetches=tuple(seconds * share for seconds in self.fetches),
            cpu_seconds=self.cpu_seconds * share,
            main_seconds=self.main_seconds * share,
            step_seconds=self.step_seconds * share,
            pin_seconds=self.pin_seconds * share,
            ahead_seconds=self.ahead_seconds * share,
            batches_per_second_at_most=self.batches_per_second_at_most / share,
            storage_batches_per_second=self.storage_batches_per_second / share,
            batch_size=self.batch_size * share,
            batch_bytes=round(self.batch_bytes * share),
        )

    def shared_bytes(self, workers: int, prefetch_factor: int) -> int:
        """The shared memory in use with every queue full, and one batch in the loop's hands."""
        return self.batch_bytes * (workers * prefetch_factor + 1) if workers else 0

    def memory_bytes(self, workers: int, prefetch_factor: int) -> int:
        """The memory of the main process, its workers, their full queues and the pinned copies."""
        private = self.main_bytes + workers * self.worker_bytes
        queued = self.shared_bytes(workers, prefetch_factor)
        pinned = 0
        if self.is_pinned and queued:  # torch rounds each pinned block up to a power of two.
            pinned = queued // self.batch_bytes * 2 ** math.ceil(math.log2(self.batch_bytes))
        return int(private) + queued + pinned
