"""What a benchmark measures and concludes."""

from dataclasses import dataclass

from loaderdoctor.model.frameworks import TORCH, Name

TOLERANCE = 0.05


@dataclass(frozen=True, order=True)
class Settings:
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
    arrivals: tuple[float, ...]
    """For each round of batches (one from every worker): its samples, and when it was done."""
    batches: int
    fetch_seconds: tuple[float, ...]
    """How long the reading process took over each batch, for the first few thousand."""
    worker_cpu_seconds: float
    helper_cpu_seconds: float
    main_cpu_seconds: float
    """For each batch: all of a worker's threads, its extra threads alone, and the main process."""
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
    """False if time ran out before the queues had settled."""
    reread: bool
    """Whether samples were read that an earlier window may have left in the page cache."""
    device_memory_bytes: int | None = None
    gpu_use: float | None = None
    rank: int | None = None
    pin_cpu_seconds: float = 0.0
    """The part of `main_cpu_seconds` that the pinning thread took, beside the training loop."""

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

    def beats(self, other: "Point") -> bool:
        """Beyond the noise: by over 5%, and with intervals that do not overlap."""
        ours, theirs = self.samples_per_second or 0, other.samples_per_second or 0
        low, high = (self.interval or [ours])[0], (other.interval or [theirs])[-1]
        return low > high and ours > theirs * (1 + TOLERANCE)


@dataclass(frozen=True)
class Recommendation:
    workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    threads_limited: bool
    samples_per_second: float
    arguments: str
    """To paste into the DataLoader call."""
    gain: float | None
    """Its rate, as a multiple of that with the loader's current settings."""
    bottleneck: str
    """One of "step", "cores", "storage", "main process", "transfer", "start-up", "workers"."""
    explanation: str
    keep: bool = False
    """Whether these are the loader's current settings."""


@dataclass(frozen=True)
class Stage:
    """Time for each batch in one stage, not counting the stages inside it."""

    name: str
    type_name: str
    seconds: float


@dataclass(frozen=True)
class Prediction:
    gpus: int
    workers: int
    """For each GPU. The other figures are totals."""
    global_batch: int
    samples_per_second: float
    seconds_per_batch: float
    epoch_minutes: float | None
    cores: float
    """What it takes to keep the step fed."""
    memory_bytes: int
    shared_memory_bytes: int
    lacking: tuple[str, ...] = ()
    """What the machine has too little of."""
    interval: tuple[float, float] | None = None
    """For `samples_per_second`, if the node is like this machine."""


@dataclass(frozen=True)
class HotLine:
    file: str
    line: int
    source: str
    share: float
    """Of the time that a worker takes over a batch."""


@dataclass(frozen=True)
class Speedup:
    change: str
    gain: float
    output: str
    """One of "identical", "close" and "different"."""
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
    """For each batch, with the script's own settings."""
    steps: int
    batch_size: int | None = None
    on_gpu: bool = False
    cores: float = 0.0
    """How many the step kept busy."""

    @property
    def wait_share(self) -> float:
        return self.wait_milliseconds / (self.wait_milliseconds + self.milliseconds)


@dataclass(frozen=True)
class Node:
    """The machine that a forecast describes. None stands for what this one has."""

    cores: float | None = None
    memory_bytes: int | None = None
    split_batch: bool = False
    """Whether one batch is split among the GPUs, rather than each having its own."""

    @property
    def is_elsewhere(self) -> bool:
        return self.cores is not None or self.memory_bytes is not None


@dataclass(frozen=True)
class Benchmark:
    loader: str
    start_method: str
    device: str
    simulated: bool
    step: str
    """Empty if batches were taken as fast as they came."""
    current: Settings
    seconds: float
    batch_size: int | None = None
    samples: int | None = None
    variants: tuple[Point, ...] = ()
    """Points with another prefetch_factor, thread limit or pinning than the sweep's."""
    stages: tuple[Stage, ...] = ()
    forecast: tuple[Prediction, ...] = ()
    predicted: tuple[Prediction, ...] = ()
    """For one GPU, by worker count."""
    unmoved: tuple[str, ...] = ()
    noisy: bool = False
    """If so, the first note says why, and the recommendation is only a guess."""
    notes: tuple[str, ...] = ()
    problem: str | None = None
    """Why the benchmark could not finish."""
    node: Node = Node()
    epochs_persistent: bool = False
    """Whether the minutes for an epoch are with persistent workers."""
    framework: Name = TORCH
    speedup_notes: tuple[str, ...] | None = None
    """What was tried in vain, or could not be. None unless speed-ups were asked for."""
