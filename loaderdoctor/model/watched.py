"""Where a watched job's time went. The watcher makes these records for its report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Epochs:
    """One epoch, or a run of them in a long job."""

    first: int
    last: int
    batches: int
    wait_seconds: float
    loop_seconds: float
    worker_memory_bytes: int
    """The most that was resident in one worker."""

    @property
    def wait_share(self) -> float:
        """The share of the loop's time that it spent waiting for batches."""
        return self.wait_seconds / self.loop_seconds if self.loop_seconds else 0.0


@dataclass(frozen=True)
class SlowSample:
    """One of the samples that took longest to read."""

    path: str
    seconds: float


@dataclass(frozen=True)
class WatchedLoader:
    """One loader of a watched job, on one rank, and the time that the loop waited for it."""

    label: str
    name: str
    rank: int | None
    workers: int
    start_method: str | None
    batches: int
    wait_share: float
    """The share of the time from each epoch's start to its last batch that the loop waited."""
    wait_seconds: float
    epochs: tuple[Epochs, ...]
    slowest: tuple[SlowSample, ...]
    for_training: bool = True
    starves_training: bool = False
    """Whether a training loop spent over a tenth of its own time waiting for it."""


@dataclass(frozen=True)
class Watched:
    """A watched job, which may still be running."""

    seconds: float
    exit_code: int | None
    """None while the job runs."""
    loaders: tuple[WatchedLoader, ...]
    notes: tuple[str, ...] = ()
    error: str = ""
    """The exception that a failed job ended with, and its line, if it had iterated a loader."""
