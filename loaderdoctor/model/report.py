"""The result of a command: what is saved as JSON and rendered.

The supervisor or the watcher makes the report. Sessions make some of its pieces, such as a Part.
"""

from dataclasses import dataclass, field

from loaderdoctor.model.account import Account
from loaderdoctor.model.code import Frame
from loaderdoctor.model.frameworks import TORCH, Name
from loaderdoctor.model.points import Point
from loaderdoctor.model.repairs import Fixing, Repair
from loaderdoctor.model.throughput import (
    Benchmark,
    Confirmed,
    HotLine,
    OwnStep,
    Recommendation,
    Speedup,
)
from loaderdoctor.model.version import VERSION
from loaderdoctor.model.watched import Watched

SCHEMA_VERSION = 1
SEVERITIES = ("error", "warning", "note")
VERDICTS = ("fail", "warn", "skipped", "ok")
"""What a report can say of a start method, worst first."""


@dataclass(frozen=True)
class Finding:
    """One fault, with its culprit, its evidence and its fix."""

    rule: str
    severity: str
    path: str | None
    message: str
    fix: str
    start_methods: tuple[str, ...] = ()
    also_at: tuple[str, ...] = ()
    count: int = 1
    """How many alike culprits were folded into this finding."""
    detail: str = ""
    symptom: str = ""
    """What the user sees without this tool."""
    fix_code: str = ""
    source: Frame | None = None
    stack: tuple[Frame, ...] = ()
    loader: str = ""
    ranks: tuple[int, ...] = ()
    also_in: tuple[str, ...] = ()
    """The labels of a command's other loaders that have the same culprit."""
    has_remedy: bool = False
    """Whether `fix` has a kind of repair to try for it."""

    def is_in(self, label: str) -> bool:
        """Whether it applies to the loader with this label."""
        return label == self.loader or label in self.also_in


@dataclass(frozen=True)
class Part:
    """One thing that is sent to workers, and how its round trip went."""

    path: str
    type_name: str
    depth: int
    result: str
    """One of "ok", "unpicklable", "unloadable" and "not loaded"."""
    pickled_bytes: int
    shared_bytes: int
    """Tensor data, which travels through shared memory instead of the pickle."""


@dataclass(frozen=True)
class Coverage:
    """How much of an epoch was read."""

    samples_read: int
    samples: int | None
    complete: bool = False


@dataclass(frozen=True)
class LoaderReport:
    """One loader's verdict and coverage under each start method."""

    label: str
    name: str
    shape: str
    samples: int | None
    batch_size: int | None
    workers: int
    start_methods: dict[str, str]
    coverage: dict[str, Coverage]
    pinned_method: str | None = None
    parts: tuple[Part, ...] = ()
    remarks: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    """The ranks that it was checked on. `samples` and `coverage` are the first one's."""
    for_training: bool = True
    as_written: tuple[str, ...] = ()
    """The start methods that ran the loader's own code. A stock loader stood in elsewhere."""
    framework: Name = TORCH
    partly_checked: tuple[str, ...] = ()
    """The start methods under which some check could not be made or finished."""
    own_batch_size: int | None = None
    """The size of the dataset's own batches, if it yields whole ones.

    `samples` and `coverage` then count those.
    """
    account: Account | None = None
    """Where the samples of an epoch go. Only a training loader has one."""


@dataclass(frozen=True)
class Environment:
    """The Python, the libraries and the machine that a report is about."""

    python: str
    torch: str
    platform: str
    cores: float
    memory_bytes: int
    shared_memory_bytes: int | None
    default_start_method: str
    libraries: dict[str, str] = field(default_factory=dict)
    loaderdoctor: str = VERSION


@dataclass(frozen=True, repr=False)
class Report:
    """All that one command has found. docs/json.md describes its fields."""

    target: str
    environment: Environment
    start_methods: dict[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    coverage: Coverage | None = None
    loaders: tuple[LoaderReport, ...] = ()
    not_checked: tuple[str, ...] = ()
    ignored: int = 0
    fail_on: str = "error"
    interrupted: bool = False
    points: tuple[Point, ...] = ()
    recommended: Recommendation | None = None
    benchmark: Benchmark | None = None
    schema_version: int = SCHEMA_VERSION
    ran_nothing: bool = False
    """Whether none of the start methods that were asked for could be run."""
    ignored_findings: tuple[Finding, ...] = ()
    from_python: bool = False
    """Whether its advice names keywords rather than flags."""
    watched: Watched | None = None
    hot_lines: tuple[HotLine, ...] = ()
    speedups: tuple[Speedup, ...] = ()
    own_step: OwnStep | None = None
    repairs: tuple[Repair, ...] = ()
    fixing: Fixing | None = None
    confirmed: Confirmed | None = None
    missed_training: bool = False
    """Whether the command failed or stalled before it came to its training loader."""
    expected_gaps: tuple[str, ...] = ()
    """The gaps in `not_checked` that follow from the user's own choices, or the framework."""
    rules_not_applied: tuple[str, ...] = ()
    """The rules that were not looked for, as --select did not need them."""
    target_words: tuple[str, ...] = ()
    """The words that name the target on our command line, without its arguments.

    A live object has none.
    """
    command_loaders: str = ""
    """The value of --loaders, if a command was let run past its training loader."""
    command_failed: bool = False
    """Whether the command, being let run on, failed after its training loader was checked."""
    chosen_samples: tuple[str, ...] = ()
    """The indices that were read instead of an epoch."""

    @property
    def all_points(self) -> list[Point]:
        """The rows of a benchmark's sweep, and then its variants."""
        return [*self.points, *(self.benchmark.variants if self.benchmark else ())]

    @property
    def current_point(self) -> Point | None:
        """The row for the loader's own settings."""
        current = self.benchmark.current if self.benchmark else None
        return next((point for point in self.all_points if point.settings == current), None)

    @property
    def recommended_point(self) -> Point | None:
        """The row for the recommended settings."""
        advice = self.recommended
        if not advice:
            return None
        advised = (advice.workers, advice.samples_per_second)
        for point in self.all_points:
            if (point.workers, point.samples_per_second) == advised:
                return point
        return None

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The errors and warnings."""
        return tuple(finding for finding in self.findings if finding.severity != "note")

    @property
    def failing(self) -> tuple[Finding, ...]:
        """The findings at or above the failure level."""
        levels = SEVERITIES[: SEVERITIES.index(self.fail_on) + 1]
        return tuple(finding for finding in self.findings if finding.severity in levels)

    @property
    def ok(self) -> bool:
        """Whether no finding fails it, and the command could do what it was asked to."""
        has_problem = any(part and part.problem for part in (self.benchmark, self.fixing))
        return not (self.failing or self.ran_nothing or self.missed_training or has_problem)
