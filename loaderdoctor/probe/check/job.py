"""What each reading process is told, and the notes that it hands back to the main process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderdoctor.probe.runtime.journal import Journal, RunKey, get, put

if TYPE_CHECKING:
    from loaderdoctor.objects.fields import Digest
    from loaderdoctor.probe.check.state import Snapshot

READ_SECONDS = 4.0
"""A longer epoch is sampled, unless --full is given."""
MOST_ROWS = 50_000
"""Digests kept by each process, which bounds memory however long the epoch."""


@dataclass(frozen=True)
class Finish:
    """Sent to each worker in place of indices, once the epoch's last batch has been sent."""

    complete: bool


@dataclass(frozen=True)
class ReadJob:
    """This is unpickled before a spawned worker may import torch."""

    seconds: float
    full: bool
    skipped: frozenset[str] = frozenset()
    """Samples that are known to crash or hang."""
    connections: frozenset[tuple[int, int]] = frozenset()
    files: tuple[Any, ...] = ()
    has_init_fn: bool = False
    epoch: int = 0

    def observe(self, journal: Journal) -> None:
        from loaderdoctor.probe.check.reader import observe_worker

        observe_worker(self, journal)


@dataclass
class Notes:
    worker: int | None
    epoch: int
    complete: bool = False
    samples: int = 0
    rows: list[tuple[Any, "Digest"]] = field(default_factory=list)
    """Each sample's index and digest, in the order read."""
    drew_random_numbers: bool = False
    repeatable: list[tuple[Any, "Digest"]] = field(default_factory=list)
    """For a few samples, the fields that came out alike twice with the generators pinned."""
    first_batch: list[Any] = field(default_factory=list)
    first_batch_digest: "Digest" = field(default_factory=dict)
    failed_samples: list[Any] = field(default_factory=list)
    failed_batches: list[list[Any]] = field(default_factory=list)
    state_before: "Snapshot" = field(default_factory=dict)
    state_after: "Snapshot" = field(default_factory=dict)
    shared_files: set[int] | None = None

    def hand_over(self, journal: Journal) -> None:
        put(journal.folder / f"{_stem(journal.key)}-{self.epoch}-{self.worker}.notes", self)


def _stem(key: RunKey) -> str:
    return "-".join(map(str, key))


def collect_notes(folder: Path, key: RunKey) -> list[Notes]:
    notes = [get(file) for file in folder.glob(f"{_stem(key)}-*.notes")]
    return sorted(notes, key=lambda one: (one.epoch, one.worker or 0))
