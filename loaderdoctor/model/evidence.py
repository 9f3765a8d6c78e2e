"""What probes observe, as events.

Sessions and workers append them to their journals. The supervisor adds some of its own, and its
rules read them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from typing_extensions import dataclass_transform

from loaderdoctor.model.code import Culprit, Error, Frame, Place, Variables, innermost_of_yours
from loaderdoctor.model.frameworks import TORCH, Name
from loaderdoctor.model.report import Environment, Part

LARGE_PICKLE_BYTES = 100_000_000
"""The size from which the pickle that each spawned worker gets is reported."""


@dataclass_transform(frozen_default=True)
class Event:
    """One observation. Each subclass becomes a frozen dataclass, and is saved under its name."""

    kinds: ClassVar[dict[str, type]] = {}
    """Every subclass, by its name."""

    def __init_subclass__(cls) -> None:
        Event.kinds[cls.__name__] = dataclass(frozen=True)(cls)


E = TypeVar("E", bound=Event)


class LoaderFound(Event):
    """One of the target's loaders, and its settings."""

    number: int
    label: str
    """Which of the target's loaders this is; empty if there is only one."""
    name: str
    shape: Literal["map", "stream", "transform"]
    samples: int | None
    batches: int | None
    batch_size: int | None
    workers: int
    prefetch_factor: int
    persistent_workers: bool
    pin_memory: bool
    pinned_method: str | None
    """The start method that the user's code asks for."""
    remarks: tuple[str, ...] = ()
    reads_at: Frame | None = None
    """The user's __getitem__ or __iter__."""
    timeout: float = 0
    for_training: bool = True
    """False for a validation loader, say, which may repeat its epochs and be whole on each rank."""
    drop_last: bool = False
    own_class: str = ""
    """The subclass or wrapper whose own code iterates it, if there is one."""
    framework: Name = TORCH
    keeps_iterator: bool = False
    """Whether its own code cuts one endless iterator into epochs, as YOLO's loader does."""
    most_workers: int | None = None
    """The most workers that the framework allows this loader, if it has a limit."""
    variables: Variables = Variables()

    @property
    def keeps_workers(self) -> bool:
        """Whether the same workers serve one epoch after another."""
        return self.persistent_workers or self.keeps_iterator


class LoaderPassed(Event):
    """A command was let through a loader that it does not train with."""


class StoppedOnTheWay(Event):
    """With no fork to read it in, a command was ended at a loader that it would have gone past."""


class RanIn(Event):
    """A command's own Python and libraries, which may not be ours."""

    environment: Environment


class Built(Event):
    """A process has built the target, and is about to do its task."""

    resident_bytes: int
    grown_bytes: int
    """How much of that the build took."""
    pid: int
    local_ranks: int
    """How many processes on this machine will build the same loader."""


class Unusable(Event):
    """The target cannot be built."""

    message: str
    not_copied: bool = False


class Finished(Event):
    """A run, or a whole probe, has done all that it was asked to."""


class NotChecked(Event):
    """Something was left out, for this reason. It may be the whole run."""

    reason: str
    whole_run: bool = False


class NotChosen(NotChecked):
    """A run was left out, or could not be judged, because of the user's own choices."""


class TrainingNotReached(NotChecked):
    """A command failed or stalled between another loader and the one that it trains with."""


class CommandFailed(NotChecked):
    """A command failed in its own code, after its training loader had been checked."""


class InternalError(NotChecked):
    """A failure of loaderdoctor's own code."""

    @classmethod
    def of(cls, what: str, error: Error, whole_run: bool) -> "InternalError":
        """The event for an error that kept `what` from being checked."""
        where = f" at {error.frames[-1].location}" if error.frames else ""
        cause = f"loaderdoctor had an internal error{where} ({error}). Please report it"
        return cls(cause if whole_run else f"{what}, as {cause}", whole_run)


class ConnectionCut(Event):
    """A live target holds a connection of the caller's, which the probe may not use."""


class HoldsSharedMemory(Event):
    """A live target holds shared memory, or a queue or an event of multiprocessing."""


class WriteUnseen(Event):
    """A process wrote to a file, and the private view could not show that to every reader."""

    reason: str


class WorkerWroteFiles(Event):
    """A worker changed a file as it read, which later reads in the same start will see."""


class Launched(Event):
    """What the main process was like just before it started workers."""

    workers: int = 0
    threads: tuple[str, ...] = ()
    """Names of its other Python threads."""
    cuda_touched_at: Frame | None = None
    unguarded_at: Frame | None = None
    """The script's running top-level statement, if it is not under a main guard."""
    in_fork: bool = False
    """Whether this is a fork of the user's process, and so lacks its threads."""
    shared_memory_bytes: int | None = None
    descriptor_limit: int | None = None
    has_no_guard: bool = False
    """Whether nothing anywhere in the script asks which process is running it."""


class WorkerFromTemplate(Event):
    """A worker was forked from a process that had imported the script for an earlier run."""


class HelperFromTemplate(Event):
    """The same, for the process in which the search loaded the loader's objects."""


class FromEarlyForkserver(Event):
    """A process came from a forkserver that the session had forked before it built the target."""


class Read(Event):
    """How much of the first epoch one process read."""

    worker: int | None
    samples: int
    complete: bool


class YieldsBatches(Event):
    """The loader has batch_size=None, and what the dataset gives it is a batch already."""

    size: int


class Failure(Event):
    """Something that stops training. Exactly one rule explains each."""


class Raised(Failure):
    """A failure that came as an exception."""

    error: Error


class StartFailed(Raised):
    """The main process could not start a worker."""


class WorkerFailed(Raised):
    """A worker raised before its first sample."""

    stage: str
    """What it was doing: MAIN, LOAD or INIT in stages.py."""


class SampleFailed(Raised):
    """Reading a sample raised."""

    index: str | None
    """The sample's index as Python would write it, or None in a stream."""
    position: int
    """How many samples this process had read before."""
    in_python_file_call: bool = False
    """Whether one of Python's own file functions raised it, which see all of the private view."""


@dataclass(frozen=True)
class Form:
    """What collating cares about in one field of a sample: its size or its type."""

    kind: Literal["size", "type", "unsupported"]
    """What the description is about. "unsupported" is a type that the stock collate_fn refuses."""
    description: str
    """The form in words, such as "shape (3, 8)", "length 2" or "a string"."""
    shape: tuple[int, ...] = ()

    @classmethod
    def of_shape(cls, dimensions: Sequence[int | None]) -> "Form":
        """The form of an array with these dimensions. None stands for a dimension of any length."""
        names = ["n" if length is None else str(length) for length in dimensions]
        text = f"{names[0]}," if len(names) == 1 else ", ".join(names)
        return cls("size", f"shape ({text})", tuple(length or 0 for length in dimensions))


class CollateFailed(Raised):
    """Collating a batch raised."""

    index: str | None
    """The sample that is unlike the rest of its batch."""
    field: str | None
    odd: Form | None
    usual: Form | None
    """That field in the odd sample, and in the others unless none of them can be stacked."""


class SendFailed(Raised):
    """A worker could not pickle a batch."""

    culprits: tuple[Culprit, ...]


class ReceiveFailed(Raised):
    """The main process raised while it took a batch from a worker."""

    unpickling: bool


class SamplerFailed(Raised):
    """The sampler raised, or gave an index that cannot be sent to a worker."""

    unpicklable_index: bool = False


class Stopped(Failure):
    """A process that will never deliver its batch."""

    worker: int | None
    stage: str
    index: str | None
    stack: tuple[Frame, ...]

    @property
    def source(self) -> Frame | None:
        """The deepest line of the user's own code in its stack."""
        return innermost_of_yours(self.stack)


class Died(Stopped):
    """A process ended before it was asked to."""

    ending: str
    """A signal's name, or "exit code N"."""


class Stalled(Stopped):
    """A process made no progress for so many seconds."""

    seconds: float
    busy: bool
    waits_for_thread: bool = False
    """Whether the kernel had it waiting for another thread, as on a mutex."""


class SlowBatch(Event):
    """A worker took longer over one batch than the loader's own timeout."""

    seconds: float
    index: str | None
    """Its slowest sample."""


class WaitsOn(Event):
    """The lock, thread or pool that a stalled process was waiting for."""

    place: Place
    certain: bool = True
    """Whether it is known to block. A library's object is only known to have been called."""


class RoundTrip(Event):
    """What pickling and unpickling showed of the parts that are sent to workers."""

    parts: tuple[Part, ...]
    culprits: tuple[Culprit, ...]
    pickled_bytes: int
    storages: int = 0
    heaviest: Place | None = None
    """What makes up most of the pickle, if that is large."""
    most_tensors: Place | None = None
    shared_array: Place | None = None
    """A NumPy array in shared memory or a map, which a pickle copies. Sought if workers failed."""
    array_view: Place | None = None
    """An array that a pickle lays out anew, or parts from another. Sought if workers failed."""
    tensor: Place | None = None
    """A tensor on the CPU, which a pickle moves to shared memory. Sought if workers failed."""
    libraries_held: tuple[tuple[str, str], ...] = ()
    """Each library whose objects are sent, with the path of one. Listed if workers failed."""
    pickles_itself: Place | None = None
    """An object of the user's that chooses what its pickle has. Sought if workers failed."""
    user_files: tuple[str, ...] = ()
    """The files of the user's modules that had been imported. Listed if workers failed."""
    writing_lines: tuple[tuple[str, int], ...] = ()
    """The top-level lines of those that had changed a file. Listed if workers failed."""
    global_generator: Place | None = None
    """Python's or NumPy's own generator, which a pickle copies. Sought if workers failed."""
    with_nan_key: Place | None = None
    """A dict or a set with a key that is found only by its identity. Sought if workers failed."""
    attributes_with_sets: tuple[str, ...] = ()
    """The attributes that hold a set of strings, or several. Sought if workers failed."""


class BatchSuspects(Event):
    """Parts of a batch that did not survive a trial round trip inside the worker."""

    culprits: tuple[Culprit, ...]


class Retried(Event):
    """Failed reads, tried again in the main process of the same build."""

    failed: tuple[str | None, ...]
    passed: tuple[str | None, ...]
    collating: bool


class ReadAlone(Event):
    """Samples at which a worker stopped or failed, and which were then read without workers."""

    indices: tuple[str, ...]


class Compared(Event):
    """Workers' samples against the main process's, on fields that are repeatable there."""

    samples: int
    differing: int
    fields: tuple[str, ...]
    same_count: bool = True
    """Whether a whole epoch of a stream has the same length with workers as without."""


Home = Literal["global", "class", "instance", "library"]
"""Where a piece of state is kept.

"library" is the inside of a library's object, which that object's own pickling loses.
"""


@dataclass(frozen=True)
class StateGap:
    """An attribute or global that a worker lacks, or has another value for."""

    place: Place
    home: Home
    missing: bool


class StateCompared(Event):
    """State that reading a sample uses, and that a worker lacks or has another value for."""

    gaps: tuple[StateGap, ...]
    worker_aware: bool
    """Whether the code sets up each worker differently on purpose."""


class HandleShared(Event):
    """A file or connection that the main process opened and workers then read through."""

    place: Place | None
    medium: Literal["file", "connection"]
    use_seen: bool
    """Whether a read through it was observed.

    It is False for a connection inside a C library, or a file that no sample was seen to read.
    """
    locked: bool
    """Whether a lock that works across processes was taken while reading."""


class SamplerEpochs(Event):
    """The script began an epoch with a DistributedSampler that shuffles."""

    epochs: int
    advanced: bool
    """Whether the script, or a library that it runs in, sets the sampler's epoch."""
    made_at: Frame | None
