"""One session's share of a check.

The supervisor makes a CheckTask, and the session performs it. The supervisor must not import torch,
so what only the session needs is imported inside the methods.
"""

from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from loaderdoctor.checking.job import READ_SECONDS, ReadJob
from loaderdoctor.model.evidence import Finished, NotChecked
from loaderdoctor.model.frameworks import MINDSPORE, NOT_OFFERED, TORCH
from loaderdoctor.model.options import NO_WORKERS, PICKLING_METHODS
from loaderdoctor.probe import session
from loaderdoctor.probe.boundary import why_not_checked
from loaderdoctor.probe.workers import start_forkserver
from loaderdoctor.process.journal import Journal, RunKey
from loaderdoctor.targets.roles import labels_meant_by
from loaderdoctor.targets.target import can_fork_caller

if TYPE_CHECKING:
    from loaderdoctor.checking.session.after_reading import AfterReading
    from loaderdoctor.checking.session.as_written.forks import Forks
    from loaderdoctor.checking.session.loader_run import LoaderRun
    from loaderdoctor.frameworks.parts import LoaderParts
    from loaderdoctor.probe.worker_templates import WorkerTemplates

FEWEST_WORKERS = 2
"""Faults of sharing and sharding need two workers to show."""


def worker_count(asked: int | None, loaders_own: int) -> int:
    """How many workers a run has: as many as were asked for, or else the loader's own number."""
    return asked or max(FEWEST_WORKERS, loaders_own)


class _Shared(NamedTuple):
    """The processes that serve all the runs of a session."""

    forks: "Forks"
    templates: "WorkerTemplates"


@dataclass(frozen=True)
class CheckTask:
    """What a check's session does with the target that it has built: the runs of some methods."""

    takes_one_loader: ClassVar[bool] = False
    methods: tuple[str, ...]
    workers: int | None
    full: bool
    endless_seconds: float
    """With `full`, how long to read what has no known end."""
    thorough: bool
    """Whether to make the further passes that are cheap only under fork, whatever the method."""
    done: frozenset[RunKey] = frozenset()
    """The runs that earlier sessions have made."""
    skipped: frozenset[str] = frozenset()
    """The labels of samples that are known to crash or hang."""
    only: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    """By loader, samples to read instead of an epoch."""
    samples: tuple[Any, ...] = ()
    """The samples that the user asked to have read instead of an epoch."""
    in_loader: str | None = None
    """The name of the one loader to check. Without it, `samples` are in the training loader."""
    select: tuple[str, ...] = ()
    """The rules that the user has selected, if any."""
    shares_starts: bool = False
    """Whether a command's later loaders may get their workers from templates."""

    def _why_left_out(self, parts: "LoaderParts", all_parts: dict[int, "LoaderParts"]) -> str:
        """Why the loader is not read, or "" if it is.

        A script's name for a loader depends on when it is seen, so one name may mean several
        labels.
        """
        wanted = self.in_loader
        if not self.samples and wanted is None:
            return parts.unusable
        others = all_parts.values()
        if wanted is None:
            chosen = [other for other in others if other.for_training][:1]
        else:
            labels = labels_meant_by(wanted, [other.label for other in others])
            chosen = [other for other in others if other.label in labels]
        if parts not in chosen:
            return "you chose another loader"
        return "a stream has no indices" if parts.is_stream and self.samples else parts.unusable

    def _read(
        self, parts: "LoaderParts", journal: Journal, suspected: bool, shared: _Shared
    ) -> "LoaderRun":
        """Play the scenarios of the journal's current run, and return that run.

        `suspected` says that an earlier run calls for the later scenarios.
        """
        from loaderdoctor.checking.session.loader_run import LoaderRun
        from loaderdoctor.checking.session.scenarios import play_scenarios

        seconds = READ_SECONDS
        if self.full:
            seconds = float("inf") if parts.known_batches else self.endless_seconds
        every_way = self.thorough or journal.key.method not in PICKLING_METHODS
        job = ReadJob(
            seconds, self.full, self.skipped, select=self.select, resumes_every_way=every_way
        )
        run = LoaderRun(
            parts, worker_count(self.workers, parts.workers), job, journal, shared.templates
        )
        run.sampler.only_samples = self.only.get(journal.key.loader, self.samples)
        play_scenarios(
            run, shared.forks, thorough=self.thorough or suspected or run.method == "fork"
        )
        return run

    def _forkserver_comes_later(self, parts: "LoaderParts", key: RunKey) -> bool:
        """Whether this session will also check the loader of the run `key` under forkserver."""
        is_offered = parts.framework == TORCH and "forkserver" in parts.start_methods
        is_due = "forkserver" in self.methods and key._replace(method="forkserver") not in self.done
        return is_offered and is_due

    def _make_run(
        self,
        parts: "LoaderParts",
        afterwards: "AfterReading | None",
        journal: Journal,
        runs: list["LoaderRun"],
        shared: _Shared,
    ) -> None:
        """Make the journal's current run and add it to `runs`, or record why it cannot be made."""
        from loaderdoctor.checking.session.mindspore import with_dill
        from loaderdoctor.checking.session.round_trip import round_trip, too_large_to_send

        method = journal.key.method
        count = worker_count(self.workers, parts.workers)
        if method != NO_WORKERS and method not in parts.start_methods:
            journal.record(NotChecked(NOT_OFFERED, whole_run=True))
            return
        if (
            method in PICKLING_METHODS
            and parts.framework == MINDSPORE
            and (harm := with_dill.would_do_harm(parts))
        ):
            journal.record(NotChecked(harm, whole_run=True))
            return
        if method in PICKLING_METHODS and (reason := too_large_to_send(parts, count, journal)):
            journal.record(NotChecked(reason, whole_run=True))
            journal.record(round_trip(parts, method, None, journal, shared.templates))
            return
        if method == "spawn" and self._forkserver_comes_later(parts, journal.key):
            start_forkserver(is_main_guarded=not session.facts.unguarded_at)
        # A stream's order is compared last, so one launch of a program cannot wait for that.
        earlier = (other for other in runs if other.parts is parts)
        suspected = any(other.repeats_epochs or parts.is_stream for other in earlier)
        run = self._read(parts, journal, suspected, shared)
        runs.append(run)
        if method in PICKLING_METHODS and parts.framework == MINDSPORE:
            journal.record(with_dill.round_trip(parts, run.started, journal))
        elif method in PICKLING_METHODS:
            journal.record(round_trip(parts, method, run.started, journal, shared.templates))
        elif method == NO_WORKERS and afterwards:
            afterwards.record(count, self.full)

    def perform(self, all_parts: dict[int, "LoaderParts"], journal: Journal) -> None:
        """Make the task's runs of the loaders that the session has built."""
        from loaderdoctor.checking.session.as_written.detecting import detectors_for
        from loaderdoctor.checking.session.as_written.forks import Forks
        from loaderdoctor.probe.worker_templates import WorkerTemplates

        shares_starts = (
            self.shares_starts
            and len(all_parts) > 1
            and can_fork_caller()
            and all(parts.framework == TORCH for parts in all_parts.values())
        )
        with (
            closing(Forks(all_parts, journal)) as forks,
            closing(WorkerTemplates(journal, shares_starts)) as templates,
        ):
            has_detectors = any(detectors_for(parts, self.select) for parts in all_parts.values())
            if has_detectors and not (self.only or self.samples):
                forks.start()
            self._make_runs(all_parts, journal, _Shared(forks, templates))

    def _make_runs(
        self, all_parts: dict[int, "LoaderParts"], journal: Journal, shared: _Shared
    ) -> None:
        """Make each run that is not done yet, and then compare each with the session's own reads.

        All work with workers comes first, since reading here changes what they would get.
        """
        from loaderdoctor.checking.detectors.ranks.stream_share import record_if_empty
        from loaderdoctor.checking.session.after_reading import AfterReading
        from loaderdoctor.checking.session.comparing import compare_with_baseline

        rank = journal.key.rank
        methods = sorted(self.methods, key=lambda method: method == NO_WORKERS)
        keys = [RunKey(rank, number, method) for method in methods for number in all_parts]
        runs: list[LoaderRun] = []
        afterwards: dict[int, AfterReading] = {}
        if NO_WORKERS in methods and not (self.only or self.samples):
            for number, parts in all_parts.items():
                afterwards[number] = AfterReading(parts, journal, self.select)
        for key in keys:
            if key in self.done:
                continue
            journal.key = key
            parts = all_parts[journal.key.loader]
            try:
                if reason := self._why_left_out(parts, all_parts):
                    journal.record(NotChecked(reason, whole_run=True))
                else:
                    self._make_run(parts, afterwards.get(key.loader), journal, runs, shared)
            except (MemoryError, OSError):
                raise
            except Exception as error:
                journal.record(why_not_checked("the loader", error, whole_run=True))
            if not any(run.key == journal.key and run.offsets for run in runs):
                journal.record(Finished())  # The others await their baseline.
        for run in runs:
            if run.offsets:
                journal.key = run.key
                if run.started or run.offsets.moved:
                    compare_with_baseline(run)
                else:
                    record_if_empty(run)
                run.offsets.close()
                journal.record(Finished())
