"""The changes to source that rules propose. `repairing/` makes and proves them."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.harms import Seeding


@dataclass(frozen=True)
class Remedy:
    changes: ClassVar[str] = ""
    """What it must change in the data or its order. If anything, it is unsafe."""
    keeps: ClassVar[Literal["batches", "samples", "nothing"]] = "batches"
    """What has to stay the same without workers."""


@dataclass(frozen=True)
class OpenInEachProcess(Remedy):
    place: Place
    for_fork: bool = False
    """Whether forked workers are harmed, rather than those that are sent a pickle."""


@dataclass(frozen=True)
class LeaveOutOfPickle(Remedy):
    place: Place


@dataclass(frozen=True)
class RebuildInWorker(Remedy):
    place: Place


@dataclass(frozen=True)
class SendClassAttribute(Remedy):
    place: Place


@dataclass(frozen=True)
class MoveToModule(Remedy):
    defined_at: Frame


@dataclass(frozen=True)
class GuardGetattr(Remedy):
    class_at: Frame
    guard: str


@dataclass(frozen=True)
class AddSetstate(Remedy):
    class_at: Frame


_NEW_DRAWS = "Workers will draw other random numbers than before, and new ones in each epoch."


@dataclass(frozen=True)
class SeedInWorkers(Remedy):
    changes = _NEW_DRAWS
    seedings: tuple[Seeding, ...]
    """None of them stands for OpenCV's generator."""
    init_fn: Frame | None
    reads_at: Frame | None


@dataclass(frozen=True)
class VaryWorkerSeeds(Remedy):
    changes = _NEW_DRAWS
    init_fn: Frame


@dataclass(frozen=True)
class ShardStream(Remedy):
    changes = (
        "With workers, an epoch will hold each sample once, so it will have fewer batches and "
        "another order."
    )
    reads_at: Frame


@dataclass(frozen=True)
class ReturnCopy(Remedy):
    keeps = "samples"
    reads_at: Frame
    field: str


@dataclass(frozen=True)
class CopyBeforeChange(Remedy):
    place: Place


@dataclass(frozen=True)
class CloneView(Remedy):
    reads_at: Frame


@dataclass(frozen=True)
class GuardMain(Remedy):
    reached_at: Frame


@dataclass(frozen=True)
class CallSetEpoch(Remedy):
    changes = "Each epoch will be shuffled anew, and each rank will read other samples in it."
    keeps = "nothing"
    made_at: Frame
