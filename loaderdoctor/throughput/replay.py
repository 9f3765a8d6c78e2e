"""Predicting a setting that was not measured, by replaying measured batch times.

Means are not enough. Batches are delivered in order, so one slow batch holds up every worker.
"""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from loaderdoctor.model.throughput import Point, Window
from loaderdoctor.throughput.statistics import fetch_seconds, per_batch

_BATCHES_REPLAYED = 6000
_SATURATED = 0.85
"""The share of the cores above which workers slow each other down."""
_UNEVEN = 0.4


def core_use(window: Window, ranks: int = 1) -> float:
    """In cores."""
    cpu = window.worker_cpu_seconds + window.main_cpu_seconds
    return ranks * cpu * window.batches / window.seconds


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
        cpu = per_batch(crowded or windows, "worker_cpu_seconds")
        main = per_batch(windows, "main_cpu_seconds")
        ceiling = cores / max(cpu + main, 1e-9)
        if crowded:
            ceiling = ranks * sum(w.batches for w in crowded) / sum(w.seconds for w in crowded)
        most = max(windows, key=lambda one: one.settings.workers)
        return cls(
            fetches=tuple(fetch_seconds(calm)),
            cpu_seconds=cpu,
            main_seconds=main,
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

    def replay(self, workers: int, prefetch_factor: int, ranks: int = 1) -> float:
        """Seconds for each batch if cores were no limit. Ranks wait for each other every step."""
        depth = workers * prefetch_factor
        count = max(_BATCHES_REPLAYED // ranks, 10 * depth)
        draws = random.Random(0)
        free_at = [[0.0] * workers for _ in range(ranks)]
        taken_at = [0.0] * depth  # Taking a batch is what sends the indices of a later one.
        now = 0.0
        for number in range(count):
            worker = number % workers
            for own in free_at:
                own[worker] = max(own[worker], taken_at[number]) + draws.choice(self.fetches)
                now = max(now, own[worker])
            taken_at.append(now)
            now += self.main_seconds + self.step_seconds
        first, last = depth, count // workers * workers
        return (taken_at[depth + last - 1] - taken_at[depth + first - 1]) / (last - first)

    def seconds_per_batch(self, workers: int, prefetch_factor: int, ranks: int = 1) -> float:
        crowding = ranks / self.batches_per_second_at_most
        return max(self.replay(workers, prefetch_factor, ranks), crowding)

    def shared_bytes(self, workers: int, prefetch_factor: int) -> int:
        """With every queue full, and one batch in the loop's hands."""
        return self.batch_bytes * (workers * prefetch_factor + 1) if workers else 0

    def memory_bytes(self, workers: int, prefetch_factor: int) -> int:
        private = self.main_bytes + workers * self.worker_bytes
        return int(private) + self.shared_bytes(workers, prefetch_factor)
