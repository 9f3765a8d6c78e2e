"""What the processes of a watched job write in their status files.

The watched job makes these objects, and the watcher reads them.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from loaderdoctor.model.code import Error, Frame, Place
from loaderdoctor.model.evidence import CollateFailed
from loaderdoctor.model.lifetime import ErrorsCaught
from loaderdoctor.model.report import Environment

ReadStep = Literal["sample", "collate", "init", "send", "exit"]
"""What a reading process was doing when it raised. "exit" is SystemExit or the like in a sample."""


class Assignment(NamedTuple):
    """What a worker is told about the loader that starts it."""

    loader: str
    """The name of that loader's status file."""
    epoch: int
    persistent: bool
    began_at: float
    """When the epoch began, on the monotonic clock, which processes share."""


@dataclass(frozen=True)
class ReadError:
    """An exception in a reading process, and what that process was doing."""

    during: ReadStep
    error: Error
    epoch: int
    index: str | None = None
    misfit: CollateFailed | None = None


@dataclass(frozen=True)
class LargeBatch:
    """One of the largest batches that a process has made."""

    size: int
    index: str | None
    """The index of its largest sample."""
    shapes: str


@dataclass(frozen=True)
class GrowthOwner:
    """A worker's answer when the watcher asks what it is that keeps growing."""

    is_cache: bool
    """Whether all that grows is keyed or bounded, rather than appended to or out of sight."""
    full_at: float | None = None
    """How many samples the worker will have read when it is full, if it has a bound."""
    samples: int | None = None
    """The length of the dataset, which bounds a cache that is keyed by sample."""


@dataclass(frozen=True)
class Swallowed:
    """Totals over the reads that one process has traced."""

    samples: int = 0
    attempts: dict[Frame, int] = field(default_factory=dict)
    """How many reads met each `except` clause that may skip an item of a stream."""
    caught: tuple[ErrorsCaught, ...] = ()


@dataclass
class ReaderNotes:
    """What a reading process says: a worker, or the main process for a loader without workers."""

    pid: int
    loader: str
    in_worker: bool
    worker: int | None = None
    """The worker's id. It is None until worker_init_fn has run."""
    is_stream: bool = False
    thread: int = 0
    native_thread: int = 0
    """The thread that reads, by Python's id and by the system's."""
    stack_thread: int = 0
    """The system's id of the thread that writes stacks. Only a worker has one."""
    growth_owner: GrowthOwner | None = None
    start: tuple[int, float] | None = None
    """The epoch that the worker was started for, and how long that took."""
    errors: list[ReadError] = field(default_factory=list)
    """The latest few errors."""
    error_count: int = 0
    slowest: list[tuple[float, str]] = field(default_factory=list)
    """The seconds and the index of each of the slowest samples."""
    large: list[LargeBatch] = field(default_factory=list)
    swallowed: Swallowed = field(default_factory=Swallowed)


class Outlier(NamedTuple):
    """A batch that is far larger than the usual one."""

    size: int
    usual: int
    epoch: int
    batch: int


@dataclass
class LoaderNotes:
    """What the main process says of one loader."""

    pid: int
    rank: int | None
    label: str
    name: str
    first_iterated: float
    for_training: bool
    workers: int = 0
    start_method: str | None = None
    persistent: bool = False
    queued_batches: int = 0
    uses_gpu: bool = False
    is_read_ahead: bool = False
    """Whether a thread other than the main one takes its batches."""
    error: tuple[int, Error] | None = None
    """The latest error that the training loop got from it, with its epoch."""
    outlier: Outlier | None = None
    """Set while a batch far larger than any before is one of the last two."""
    stale: tuple[int, Place] | None = None
    """The epoch and the place of a changed value that persistent workers never see."""
    same_order_epochs: int = 0
    """How many epochs have ended with one epoch number in the sampler, or 0 if it advanced."""
    made_at: Frame | None = None


@dataclass
class ProcessNotes:
    """What a process says apart from its loaders and its reading."""

    pid: int
    exit_codes: dict[int, int] = field(default_factory=dict)
    """By pid, the exit codes of its latest children that ended badly or too early."""
    gaps: list[str] = field(default_factory=list)
    """What it could not watch, as sentences for the report."""
    environment: Environment | None = None
    """The job's own Python and libraries. Only a process that iterates a loader tells them."""
    uncaught: Error | None = None
    """The exception that ended it, if it had iterated a loader."""
