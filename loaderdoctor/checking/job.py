"""What a session tells each reading process, and the record that it gets back.

The session and its workers use it. The supervisor imports it too, so it must not import torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderdoctor.model.code import Frame
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.harms import Mutated, Overwritten
from loaderdoctor.model.runs import HasEvents
from loaderdoctor.process.journal import Journal, get

if TYPE_CHECKING:
    from loaderdoctor.checking.session.offsets import WatchedFile
    from loaderdoctor.objects.fields import Digest
    from loaderdoctor.objects.state import Snapshot

# The names of the scenarios that session/scenarios.py plays.
FIRST_EPOCH = "first epoch"
SECOND_EPOCH = "second epoch"
SAME_SAMPLES = "same samples"
SAME_SAMPLES_AGAIN = "same samples again"
Row = tuple[Any, "Digest"]
"""A sample's index, which is None in a stream, and the checksums of its fields."""
READ_SECONDS = 4.0
"""How long an epoch is read for. A longer one is sampled, unless --full is given."""
MOST_ROWS = 50_000
"""How many digests each process keeps, which bounds memory however long the epoch."""


@dataclass(frozen=True)
class Finish:
    """The request that each worker gets in place of indices, after the epoch's last batch."""

    complete: bool


@dataclass(frozen=True)
class ReadJob:
    """The instructions for one reading process in one scenario.

    It is unpickled before a spawned worker may import torch.
    """

    seconds: float
    full: bool
    skipped: frozenset[str] = frozenset()
    """Samples that are known to crash or hang."""
    connections: frozenset[tuple[int, int]] = frozenset()
    """The device and inode of each socket or pipe that the session has open."""
    files: tuple["WatchedFile", ...] = ()
    """The session's open files, which forked workers inherit."""
    init_fn_at: Frame | None = None
    timeout: float = 0
    pin_memory: bool = False
    forks_after_cuda: bool = False
    """Whether training would fork its workers from a process that has touched CUDA."""
    scenario: str = FIRST_EPOCH
    same_samples: tuple[Any, ...] = ()
    """Samples that every worker reads, instead of an epoch."""
    select: tuple[str, ...] = ()
    """The rules that the user has selected, if any."""
    resumes_every_way: bool = False
    """Whether to resume twice, from an epoch's last step, and on through the next epoch."""

    @property
    def epoch(self) -> int:
        """0 in the first epoch, and 1 in every later scenario."""
        return 0 if self.scenario == FIRST_EPOCH else 1


class Intermediate(Event):
    """An event for a Comparison alone. It stays out of the evidence, so it may hold indices."""


@dataclass(frozen=True)
class EpochRecord(HasEvents):
    """What one process read in one scenario, and what its detectors recorded."""

    worker: int | None
    complete: bool
    samples: int
    rows: list[Row]
    first_batch: list[Any]
    """The indices of the first batch that collated. The next two fields hold indices too."""
    failed_samples: list[Any]
    failed_batches: list[list[Any]]
    state_before: "Snapshot"
    state_after: "Snapshot"
    events: tuple[Event, ...]

    @property
    def digests(self) -> list["Digest"]:
        return [row for _, row in self.rows]

    @property
    def keeps_state(self) -> bool:
        """Whether state that we can see explains why a second read gives another sample."""
        spoilt = any(event.what == "stored data" for event in self.all(Overwritten))
        return spoilt or any(event.kind == "cursor" for event in self.all(Mutated))


def run_file(journal: Journal, name: str) -> Path:
    """The path of a file in which processes of the current run pass things to each other."""
    return journal.folder / "-".join((*map(str, journal.key), name))


def read_run_files(journal: Journal, ending: str) -> list[Any]:
    """Load the run's files whose names have this ending, in the order of their workers."""
    pattern = run_file(journal, f"*-{ending}")
    records = map(get, pattern.parent.glob(pattern.name))
    return sorted(records, key=lambda record: record.worker or 0)
