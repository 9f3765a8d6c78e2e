"""Evidence of faults that raise nothing: wrong data and wasted resources."""

from collections.abc import Sequence
from dataclasses import dataclass

from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.evidence import Event


@dataclass(frozen=True)
class Seeding:
    """How a worker_init_fn can seed a generator."""

    place: Place
    """The generator, or the pipeline that has a method for seeding it."""
    code: str
    """With {it} and {seed} to fill in."""
    module: str | None
    """The module to import, if it is a global."""


@dataclass(frozen=True)
class SharedRandomness(Event):
    """Two readers draw one stream of random numbers, and the samples depend on it."""

    place: Place | None
    """None for a generator hidden in a native library."""
    is_global: bool
    workers: tuple[int, int] | None
    """None if the two are one worker in two epochs."""
    alike: int
    samples: int
    seeded_at: Frame | None
    """The worker_init_fn, if there is one."""
    seeding: Seeding | None = None
    uses_opencv: bool = False


@dataclass(frozen=True)
class RepeatedOrder(Event):
    """A stream that changes its order with each pass here keeps one order in workers."""

    samples: int


@dataclass(frozen=True)
class EpochCompared(Event):
    """The samples that workers gave, counted against those without workers."""

    samples: int
    expected: int
    duplicates: int
    missing: int
    whole: bool


@dataclass(frozen=True)
class Mutated(Event):
    """State that reading changed in a worker's copy."""

    place: Place
    kind: str
    """One of:

    cache    gains an entry for each sample, and makes reading it again much faster
    record   a list or count that reading adds to and never looks at
    cursor   changes with each read, and so does the sample
    grown    a container that gained entries
    changed  a number that a pass over a stream changed
    """
    entries: int = 0
    samples: int = 0
    seconds_saved: float = 0.0
    """For each sample."""


@dataclass(frozen=True)
class Overwritten(Event):
    place: Place | None
    what: str
    """One of "sample" (before it was collated), "batch" (while queued) and "stored data"."""
    field: str
    count: int
    samples: int


@dataclass(frozen=True)
class Leaked(Event):
    resource: str
    """One of "memory" and "descriptors"."""
    per_sample: float
    place: Place | None
    endless: bool = True
    """False if it stops once every sample has been read."""


@dataclass(frozen=True)
class CopiedOnRead(Event):
    place: Place
    object_bytes: int
    grown_bytes: int
    samples: int


@dataclass(frozen=True)
class BatchSizes(Event):
    """Of the batches that one process made."""

    sizes: Sequence[int]
    tensor_bytes: int
    storages: int
    """In a typical batch."""
    largest_sample: str | None
    largest_shapes: str
    """Of the largest batch."""


@dataclass(frozen=True)
class Dragged(Event):
    """Tensors that are small views of storage which is sent whole."""

    field: str
    used_bytes: int
    sent_bytes: int
    batches: int
