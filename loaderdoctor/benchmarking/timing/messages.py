"""What the supervisor asks of a benchmark session, and what it gets back."""

from dataclasses import dataclass
from pathlib import Path

from loaderdoctor.model.evidence import Event
from loaderdoctor.model.throughput import Settings, Stage, Window


@dataclass(frozen=True)
class WindowRequest:
    settings: Settings
    seconds: float
    """How long the steady window should last."""
    limit: float
    """When to settle for less, counted from the first batch."""
    slow_samples: bool
    """Whether to show progress on each sample, which would distort the timing of quick ones."""
    by_stage: bool = False


def request_file(folder: Path, number: int) -> Path:
    return folder / f"request-{number}"


class Ready(Event):
    device: str | None
    """The GPU's name."""
    gpus: int
    start_method: str


class Outcome(Event):
    request: int


class Measured(Outcome):
    window: Window
    stages: tuple[Stage, ...]
    unmoved: tuple[str, ...]


class LoaderBroke(Outcome):
    """The cause is in the events just before this one, unless it is given."""

    problem: str | None = None


class StepBroke(Outcome):
    problem: str
