"""Predicting a setting that was not measured, by replaying measured batch times.

Means are not enough. Batches are delivered in order, so one slow batch holds up every worker.
"""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loaderdoctor.benchmarking.statistics import fetch_seconds, per_batch, uncertainty
from loaderdoctor.model.throughput import Point, Window

_BATCHES_REPLAYED = 6000
_SATURATED = 0.85
"""The share of the cores above which workers slow each other down."""
_UNEVEN = 0.4
_MODEL_ERROR = 0.03
_LONG_BATCH_SECONDS = 0.02


def core_use(window: Window, ranks: int = 1) -> float:
    """In cores."""
    cpu = window.worker_cpu_seconds + window.main_cpu_seconds
    return ranks * cpu * window.batches / window.seconds


def _waits_for_other_readers(window: Window, alone: float, fewest: int) -> bool:
    """Whether even its quicker batches took so long that the added workers gained little.

    A few slow batches by chance would move the mean.
    """
    added = window.settings.workers / fewest
    quick = sorted(window.fetch_seconds)[len(window.fetch_seconds) // 4]
    is_waiting = window.worker_cpu_seconds < quick / (2 * added)
    return added > 1 and is_waiting and quick > alone * max(1.5, 0.7 * added)


@dataclass(frozen=True)
class Model:
    """All times are for one batch, and all sizes for one rank."""

    fetches: tuple[float, ...]
    cpu_seconds: float
    main_seconds: float
    step_seconds: float
    batches_per_second_at_most: float
    """What all the machine's cores can prepare."""
    batch_size: float
    batch_bytes: int
    main_bytes: float
    worker_bytes: float
    pin_seconds: float = 0.0
    """In a thread of its own, so it overlaps the step. `main_seconds` is the loop's own."""
    storage_batches_per_second: float = math.inf
    """The best that was measured, if more readers only slowed each other down with cores free."""
    uncertainty: float = 0.0
    """How far a predicted rate may be off, as a share of it."""
    ahead_seconds: float = 0.0
    """The part of the step that runs while the loop fetches the next batch."""
    is_pinned: bool = False
    batches_per_step: int = 1

    @classmethod
    def fit(cls, points: Sequence[Point], cores: float, ranks: int = 1) -> "Model | None":
        windows = [window for point in points if point.workers for window in point.windows]
        windows = [one for one in windows if not one.settings.threads_limited] or windows
        if not windows:
            return None
        crowded = [one for one in windows if core_use(one, ranks) > _SATURATED * cores]
        fewest = min(one.settings.workers for one in windows)
        # A crowded window's times include waiting for a core, which is the ceiling's job.
        calm = [w for w in windows if w not in crowded or w.settings.workers == fewest]
        storage = math.inf
        alone = statistics.fmean(fetch_seconds([w for w in calm if w.settings.workers == fewest]))
        if contended := [one for one in calm if _waits_for_other_readers(one, alone, fewest)]:
            rates = (ranks / point.seconds_per_batch for point in points if point.seconds_per_batch)
            calm, storage = [one for one in calm if one not in contended], max(rates)
        cpu = per_batch(crowded or windows, "worker_cpu_seconds")
        main = per_batch(windows, "main_cpu_seconds")
        pin = per_batch(windows, "pin_cpu_seconds")
        ceiling = cores / max(cpu + main, 1e-9)
        if crowded:
            ceiling = ranks * sum(w.batches for w in crowded) / sum(w.seconds for w in crowded)
        most = max(windows, key=lambda one: one.settings.workers)
        fetches = fetch_seconds(calm)
        sampling = (
            2 * statistics.pstdev(fetches) / statistics.fmean(fetches) / math.sqrt(len(fetches))
        )
        # More workers may use the cores that were idle even in the crowded windows.
        idle = 1 - statistics.fmean([core_use(one, ranks) / cores for one in crowded] or [1])
        noise = max(min(1.0, uncertainty(point)) for point in points if point.workers)
        return cls(
            uncertainty=_MODEL_ERROR + max(sampling, noise) + max(0.0, idle),
            fetches=tuple(fetches),
            ahead_seconds=per_batch(windows, "ahead_seconds"),
            is_pinned=most.settings.pin_memory,
            batches_per_step=most.batches_per_step,
            cpu_seconds=cpu,
            main_seconds=main - pin,
            pin_seconds=pin,
            storage_batches_per_second=storage,
            step_seconds=per_batch(windows, "step_seconds") + per_batch(windows, "copy_seconds"),
            batches_per_second_at_most=ceiling,
            batch_size=sum(sum(w.samples) for w in windows) / sum(w.batches for w in windows),
            batch_bytes=max(one.batch_bytes for one in windows),
            main_bytes=statistics.median(one.main_memory_bytes for one in windows),
            worker_bytes=most.worker_memory_bytes / most.settings.workers,
        )

    @property
    def mean_fetch(self) -> float:
        return statistics.fmean(self.fetches)

    @property
    def mostly_waits(self) -> bool:
        return self.cpu_seconds < self.mean_fetch / 2

    @property
    def is_uneven(self) -> bool:
        return statistics.pstdev(self.fetches) > _UNEVEN * self.mean_fetch

    @property
    def needs_long_windows(self) -> bool:
        """Whether batch times vary, and are so long that a short window holds few of them."""
        return self.is_uneven and self.mean_fetch > _LONG_BATCH_SECONDS

    def replay(self, workers: int, prefetch_factor: int, ranks: int = 1) -> float:
        """Seconds for each batch if cores were no limit. Ranks wait for each other every step."""
        depth = workers * prefetch_factor
        count = max(_BATCHES_REPLAYED // ranks, 10 * depth)
        draws = random.Random(0)
        free_at = [[0.0] * workers for _ in range(ranks)]
        taken_at = [0.0] * depth  # Taking a batch is what sends the indices of a later one.
        now, step_seconds = 0.0, self.loop_seconds * self.batches_per_step
        for number in range(count):
            worker = number % workers
            for own in free_at:
                own[worker] = max(own[worker], taken_at[number]) + draws.choice(self.fetches)
                now = max(now, own[worker])
            taken_at.append(now)
            if (number + 1) % self.batches_per_step == 0:
                now += step_seconds
        first, last = depth, count // workers * workers
        return (taken_at[depth + last - 1] - taken_at[depth + first - 1]) / (last - first)

    def seconds_per_batch(self, workers: int, prefetch_factor: int, ranks: int = 1) -> float:
        return max(self.replay(workers, prefetch_factor, ranks), self.shortest_pace(ranks))

    def shortest_pace(self, ranks: int = 1) -> float:
        """Seconds for each batch, with any number of workers."""
        most = min(self.batches_per_second_at_most, self.storage_batches_per_second)
        return max(self.loop_seconds, ranks / most)

    @property
    def loop_seconds(self) -> float:
        """For each batch, if data is always ready."""
        return max(self.pace_with(self.main_seconds), self.pin_seconds)

    def pace_with(self, fetch_seconds: float) -> float:
        """For each batch, if the loop itself spends that long on getting it."""
        return self.step_seconds + max(0.0, fetch_seconds - self.ahead_seconds)

    def for_part_of_a_batch(self, share: float) -> "Model":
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
        """With every queue full, and one batch in the loop's hands."""
        return self.batch_bytes * (workers * prefetch_factor + 1) if workers else 0

    def memory_bytes(self, workers: int, prefetch_factor: int) -> int:
        private = self.main_bytes + workers * self.worker_bytes
        queued = self.shared_bytes(workers, prefetch_factor)
        pinned = 0
        if self.is_pinned and queued:  # torch rounds each pinned block up to a power of two.
            pinned = queued // self.batch_bytes * 2 ** math.ceil(math.log2(self.batch_bytes))
        return int(private) + queued + pinned
