"""The timed windows of a benchmark, and the points that sum them up.

Sessions measure the windows, and the supervisor makes the points.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from loaderdoctor.model import averages

TOLERANCE = 0.05
"""The share by which two rates may differ and still count as the same."""
FEWEST_PAIRS = 3
"""How many turns must have timed two rows, for them to be compared turn by turn."""
_STUDENTS_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18)
"""The values for 1, 2, 3 and more degrees of freedom."""


def students_t(count: int) -> float:
    """Student's t for a 95% interval around the mean of `count` values."""
    return _STUDENTS_T[min(count - 2, len(_STUDENTS_T) - 1)]


@dataclass(frozen=True, order=True)
class Settings:
    """The arguments of a loader that a benchmark varies."""

    workers: int
    prefetch_factor: int = 2
    threads_limited: bool = False
    """Whether OpenCV and BLAS were held to one thread in each worker."""
    pin_memory: bool = False


@dataclass(frozen=True)
class Window:
    """One steady stretch of one loader: the raw samples behind a point."""

    settings: Settings
    seconds: float
    samples: tuple[int, ...]
    """For each round of batches (one from every worker), how many samples it had."""
    arrivals: tuple[float, ...]
    """For each round, when it was done."""
    batches: int
    fetch_seconds: tuple[float, ...]
    """How long the reading process took over each batch, for the first thousand."""
    worker_cpu_seconds: float
    """The CPU time for each batch in all of a worker's threads."""
    helper_cpu_seconds: float
    """The part of that in its extra threads."""
    main_cpu_seconds: float
    """The CPU time for each batch in the main process."""
    step_seconds: float
    copy_seconds: float
    first_batch_seconds: float
    live_workers: int
    main_memory_bytes: int
    worker_memory_bytes: int
    shared_memory_bytes: int
    batch_bytes: int
    disk_bytes: int | None
    other_cpu_share: float
    """The share of our cores that other programs used meanwhile."""
    steady: bool
    """Whether the queues had settled before time ran out."""
    reread: bool
    """Whether samples were read that an earlier window may have left in the page cache."""
    device_memory_bytes: int | None = None
    gpu_use: float | None = None
    rank: int | None = None
    pin_cpu_seconds: float = 0.0
    """The part of `main_cpu_seconds` that the pinning thread took, beside the training loop."""
    turn: int = 0
    """The number of its turn.

    Windows of one turn ran one after another, and so met much the same load.
    """
    ahead_seconds: float = 0.0
    """The part of `step_seconds` that ran beside the loop's wait for the next batch."""
    batches_per_step: int = 1
    idle_workers: int = 0
    """How many of the workers had no share of a stream."""

    @property
    def samples_per_second(self) -> float:
        return sum(self.samples) / self.seconds

    @property
    def memory_bytes(self) -> int:
        return self.main_memory_bytes + self.worker_memory_bytes + self.shared_memory_bytes


@dataclass(frozen=True)
class Point:
    """One row of the sweep. If it has a `problem`, its figures are None."""

    workers: int
    prefetch_factor: int = 2
    threads_limited: bool = False
    pin_memory: bool = False
    problem: str | None = None
    samples_per_second: float | None = None
    interval: tuple[float, float] | None = None
    seconds_per_batch: float | None = None
    wait_share: float | None = None
    first_batch_seconds: float | None = None
    epoch_minutes: float | None = None
    memory_bytes: int | None = None
    disk_bytes_per_second: float | None = None
    rank_rates: tuple[float, ...] = ()
    windows: tuple[Window, ...] = ()

    @property
    def settings(self) -> Settings:
        return Settings(self.workers, self.prefetch_factor, self.threads_limited, self.pin_memory)

    def _rates_by_turn(self) -> dict[int, float]:
        """The mean samples per second of its windows in each turn."""
        rates = defaultdict(list)
        for window in self.windows:
            rates[window.turn].append(window.samples_per_second)
        return {turn: averages.fmean(in_turn) for turn, in_turn in rates.items()}

    def gains_over(self, other: "Point") -> list[float]:
        """Its rate as a multiple of the other's, in each turn that timed both."""
        ours, theirs = self._rates_by_turn(), other._rates_by_turn()
        return [ours[turn] / theirs[turn] for turn in ours if turn in theirs]

    def beats(self, other: "Point") -> bool:
        """Whether it is faster than the other by over 5%, and by more than the noise.

        That is shown either turn by turn, or by intervals that do not overlap.
        """
        ours = self.samples_per_second or 0
        theirs = other.samples_per_second or 0
        if ours <= theirs * (1 + TOLERANCE):
            return False
        gains = self.gains_over(other)
        if len(gains) >= FEWEST_PAIRS:
            logs = [math.log(gain) for gain in gains]
            error = students_t(len(logs)) * averages.stdev(logs) / math.sqrt(len(logs))
            if averages.fmean(logs) > error:
                return True
        if len(gains) > 1 and averages.geometric_mean(gains) <= 1:
            return False  # Its lead comes from turns that the other row was not in.
        our_lowest = self.interval[0] if self.interval else ours
        their_highest = other.interval[-1] if other.interval else theirs
        return our_lowest > their_highest
