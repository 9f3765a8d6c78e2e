"""What a benchmark finds beside its points, and what it concludes.

Sessions measure the script's own step, and the supervisor makes the rest.
"""

from dataclasses import dataclass, field
from typing import Literal

from loaderdoctor.model.code import Frame
from loaderdoctor.model.frameworks import TORCH, Name
from loaderdoctor.model.points import Point, Settings


@dataclass(frozen=True)
class Recommendation:
    """The settings that a benchmark advises, and their measured rate."""

    workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    threads_limited: bool
    samples_per_second: float
    arguments: str
    """The settings as text, to paste into the DataLoader call."""
    gain: float | None
    """Its rate, as a multiple of that with the loader's current settings."""
    bottleneck: str
    """What limits the rate.

    One of "step", "cores", "affinity", "storage", "network", "lock", "repeated-work", "shards",
    "main process", "transfer", "start-up" and "workers".
    """
    explanation: str
    keep: bool = False
    """Whether these are the loader's current settings."""
    caveat: str = ""
    """The part of `explanation` that holds for a guess too."""
    instead_of: str = ""
    """The arguments of the table's best row, if that advice was withdrawn."""


@dataclass(frozen=True)
class Stage:
    """Time for each batch in one stage, not counting the stages inside it."""

    name: str
    type_name: str
    seconds: float


WaitKind = Literal["computing", "core", "disk", "network", "lock", "sleep", "thread", "other"]


@dataclass(frozen=True)
class Wait:
    """One part of the time that a worker takes over a batch."""

    kind: WaitKind
    """Here "core" is waiting for a core, and "thread" for another thread of the worker.

    "other" is a wait inside a native call that does not show what it is for.
    """
    seconds: float
    share: float
    source: Frame | None = None
    """The user's line that has the most of it."""


@dataclass(frozen=True)
class VideoWork:
    """What a video library was asked to do, as means for one sample."""

    library: str
    opens: float
    seeks: float | None
    """None for a library that seeks by itself."""
    frames_decoded: float
    """The frames that the library gave. It decodes more on the way to a seek's target."""
    frames_used: float | None
    """The frames in a sample, if its shape tells."""


@dataclass(frozen=True)
class Prediction:
    """The forecast for one number of GPUs and workers."""

    gpus: int
    workers: int
    """The workers for each GPU. The other figures are totals."""
    global_batch: int
    samples_per_second: float
    seconds_per_batch: float
    epoch_minutes: float | None
    cores: float
    """How many cores it takes to keep the step fed."""
    memory_bytes: int
    shared_memory_bytes: int
    lacking: tuple[str, ...] = ()
    """What the machine has too little of."""
    interval: tuple[float, float] | None = None
    """The range of `samples_per_second`, if the node is like this machine."""


@dataclass(frozen=True)
class HotLine:
    """A line of the user's code, and its share of the time that a batch takes."""

    file: str
    line: int
    source: str
    share: float
    """Its share of the time that a worker takes over a batch."""


@dataclass(frozen=True)
class Speedup:
    """A change that made the loader faster, with its measured gain and its code."""

    change: str
    gain: float
    output: str
    """How its batches compare with the original's: "identical", "close" or "different"."""
    code: str
    interval: tuple[float, float]
    workers: int
    """The count that it and the original were timed with."""
    detail: str = ""


@dataclass(frozen=True)
class OwnStep:
    """A script's training step, timed in the script."""

    milliseconds: float
    wait_milliseconds: float
    """How long the loop waited for each batch, with the script's own settings."""
    steps: int
    batch_size: int | None = None
    on_gpu: bool = False
    cores: float = 0.0
    """How many cores the step kept busy."""
    ahead_milliseconds: float = 0.0
    """The part of the step that the GPU does while the loop fetches the next batch."""
    batches_per_step: int = 1
    """How many the loop fetches before it trains on them. The times are for one of them."""
    copy_milliseconds: float = 0.0
    """The part of the step that copying a batch to the GPU takes."""
    has_backward_pass: bool = True
    loader: str = ""
    other_wait_shares: dict[str, float] = field(default_factory=dict)
    """The share of time spent waiting for each other loader that the loop trains on.

    Waiting for those is part of the step.
    """

    @property
    def wait_share(self) -> float:
        """The share of the loop's time that it spent waiting for batches."""
        return self.wait_milliseconds / (self.wait_milliseconds + self.milliseconds)


@dataclass(frozen=True)
class Confirmed:
    """How the advice did in a script's own loop."""

    arguments: str
    """The advice that was tried."""
    gain: float | None = None
    """The loop's rate with the advice, as a multiple of that with its own settings."""
    gains: tuple[float, ...] = ()
    """The gain in each pair of runs."""
    withdrawn: bool = False
    """Whether the advice was withdrawn. The report then recommends the present settings."""
    problem: str | None = None
    """Why there is no gain: the loop failed with the advice, or it could not be tried."""
    first_epoch_gain: float | None = None
    """The gain in the first epoch, if that differs from the rest.

    `gain` is then for later epochs, in which persistent workers need no start.
    """

    @property
    def holds(self) -> bool:
        """Whether the advice was tried, and still stands."""
        return self.gain is not None and not self.withdrawn


@dataclass(frozen=True)
class Node:
    """The machine that a forecast describes. None stands for what this one has."""

    cores: float | None = None
    memory_bytes: int | None = None
    split_batch: bool = False
    """Whether one batch is split among the GPUs, rather than each having its own."""

    @property
    def is_elsewhere(self) -> bool:
        """Whether it describes another machine than this one."""
        return self.cores is not None or self.memory_bytes is not None


@dataclass(frozen=True)
class Benchmark:
    """How a benchmark was run, and what it found beside its points and its advice."""

    loader: str
    start_method: str
    device: str
    simulated: bool
    step: str
    """The training step in words, or empty if batches were taken as fast as they came."""
    current: Settings
    seconds: float
    batch_size: int | None = None
    samples: int | None = None
    variants: tuple[Point, ...] = ()
    """Points with another prefetch_factor, thread limit or pinning than the sweep's."""
    stages: tuple[Stage, ...] = ()
    forecast: tuple[Prediction, ...] = ()
    predicted: tuple[Prediction, ...] = ()
    """The forecast for one GPU, by worker count."""
    unmoved: tuple[str, ...] = ()
    """The parts of a batch that were not moved to the device."""
    noisy: bool = False
    """Whether the timings were too noisy to trust.

    If so, the first note says why, and the recommendation is only a guess.
    """
    notes: tuple[str, ...] = ()
    problem: str | None = None
    """Why the benchmark could not finish."""
    node: Node = Node()
    epochs_persistent: bool = False
    """Whether the minutes for an epoch are with persistent workers."""
    framework: Name = TORCH
    speedup_notes: tuple[str, ...] | None = None
    """What was tried in vain, or could not be. None unless speed-ups were asked for."""
    waits: tuple[Wait, ...] = ()
    """What a worker's time goes on, largest first."""
    waits_workers: int = 0
    """How many workers there were while that was measured."""
    video: VideoWork | None = None
    step_ms: float | None = None
    """The length of the step, if the user gave it."""
