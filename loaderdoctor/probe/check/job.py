"""What each reading process is told, and the notes that it hands back to the main process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderdoctor.model.code import Frame
from loaderdoctor.probe.runtime.journal import Journal, get, put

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
    init_fn_at: Frame | None = None
    timeout: float = 0
    epoch: int = 0
    twins: tuple[Any, ...] = ()
    """Samples that every worker reads, instead of an epoch."""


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
    unrepeatable: list[Any] = field(default_factory=list)
    keeps_state: bool = False
    """Whether state that we can see explains why they are not."""
    repeats_epochs: bool = False
    first_batch: list[Any] = field(default_factory=list)
    first_batch_digest: "Digest" = field(default_factory=dict)
    failed_samples: list[Any] = field(default_factory=list)
    failed_batches: list[list[Any]] = field(default_factory=list)
    state_before: "Snapshot" = field(default_factory=dict)
    state_after: "Snapshot" = field(default_factory=dict)
    shared_files: set[int] | None = None

    def hand_over(self, journal: Journal) -> None:
        put(run_file(journal, f"{self.epoch}-{self.worker}.notes"), self)


def run_file(journal: Journal, name: str) -> Path:
    """For processes of the journal's current run to pass things to each other."""
    return journal.folder / "-".join((*map(str, journal.key), name))


def collect_notes(journal: Journal, epoch: int) -> list[Notes]:
    pattern = run_file(journal, f"{epoch}-*.notes")
    return sorted(map(get, pattern.parent.glob(pattern.name)), key=lambda one: one.worker or 0)
