"""What the supervisor asks of a benchmark session, and what it gets back.

The supervisor makes the requests, and the session records the answers. Workers see requests too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loaderdoctor.benchmarking.speedups.change import Change
from loaderdoctor.benchmarking.timing.waits import WaitProfile
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.points import Settings, Window
from loaderdoctor.model.throughput import HotLine, Stage, VideoWork

if TYPE_CHECKING:
    from loaderdoctor.benchmarking.speedups.pipeline import Timings


@dataclass(frozen=True)
class WindowRequest:
    """Asks a session to time one window with these settings."""

    settings: Settings
    seconds: float
    """How long the steady window should last."""
    limit: float
    """The seconds from the first batch after which to settle for a shorter window."""
    slow_samples: bool
    """Whether to show progress on each sample, which would distort the timing of quick ones."""
    by_stage: bool = False
    """Whether to time reading, each transform and collating apart."""
    by_wait: bool = False
    """Whether to split the workers' time into computing and the kinds of waiting."""
    change: Change | None = None
    """A speed-up to read with."""
    converts: bool = False
    """Whether to run the change's part of the training loop."""
    in_order: bool = True
    persistent: bool = False
    whole_epochs: bool = False


@dataclass(frozen=True)
class AnalysisRequest:
    """Asks a session for the slowest lines, and for changes that may make them faster."""

    timings: "Timings"
    change: Change | None
    """A change to compare with the original, instead of looking for changes."""
    seconds: float = 0.0
    settings: Settings = Settings(1)


def request_file(folder: Path, number: int) -> Path:
    """The file through which the supervisor hands the session the request with this number."""
    return folder / f"request-{number}"


class Ready(Event):
    """The session has built the target, and takes requests."""

    device: str | None
    """The GPU's name, or None if the step runs without one."""
    gpus: int
    start_method: str
    can_pin: bool
    is_transfer_slowed: bool
    """Whether the gatekeeper is asked about each tensor that a worker sends."""


class IndicesDrawn(Event):
    """How many batches the session's windows have asked for so far, timed or not."""

    batches: int


class Answer(Event):
    """A session's answer to the request with this number."""

    request: int


class Measured(Answer):
    """A window was timed."""

    window: Window
    stages: tuple[Stage, ...]
    unmoved: tuple[str, ...]
    """The parts of a batch that were not moved to the GPU."""
    waits: WaitProfile | None = None
    throttled_share: float = 0.0
    """For what share of the window a cgroup's quota held its processes back."""


class EpochsTimed(Answer):
    """Whole epochs were timed."""

    samples_per_second: float


class Analysed(Answer):
    """The pipeline was analysed, unless there is an obstacle."""

    hot_lines: tuple[HotLine, ...]
    changes: tuple[Change, ...]
    obstacle: str | None = None
    not_tried: tuple[str, ...] = ()
    """A sentence for each change that bears on much of the time, and why it was not proposed."""
    video: VideoWork | None = None


class LoaderBroke(Answer):
    """The loader failed. Unless `problem` gives the cause, the events just before this one do."""

    problem: str | None = None


class StepBroke(Answer):
    """The training step raised, which no other setting would cure."""

    problem: str
