"""The state of a patched project, and what a check of it must show for a repair to be kept.

It runs in the supervisor.
"""

import functools
from dataclasses import dataclass

from loaderdoctor.model.evidence import Compared, InternalError
from loaderdoctor.model.remedies import CallSetEpoch, OpenForWorkers, Remedy, ShardStream
from loaderdoctor.model.repairs import Repair
from loaderdoctor.model.runs import Evidence, Run
from loaderdoctor.model.words import listed, method_name, path_shape
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.rules.engine import Judged, judge
from loaderdoctor.rules.state_lost import lost_on_the_way

KEEP_WORKERS_FROM_STARTING = ("unpicklable", "unloadable", "unguarded-main", "too-many-fds")
Key = tuple[int, str, str]
"""A culprit's loader number, rule and path."""


def keys_of(fault: Judged) -> list[Key]:
    """A key for each of the fault's culprits, with the main one first."""
    finding = fault.finding
    return [(fault.loader, finding.rule, path or "") for path in (finding.path, *finding.also_at)]


def shapes_of(*faults: Judged) -> set[Key]:
    """The faults' keys, with each path reduced to its shape, so that like culprits are equal.

    A finding lists only the first few of its culprits.
    """
    keys = (key for fault in faults for key in keys_of(fault))
    return {(loader, rule, path_shape(path)) for loader, rule, path in keys}


def named(fault: Judged) -> str:
    """The fault as a message names it, such as "unpicklable at dataset.lock"."""
    finding = fault.finding
    if finding.path:
        return f"{finding.rule} at {finding.path}"
    return f"{finding.rule} ({finding.message})"


@dataclass(frozen=True)
class State:
    """The project after some repairs, and the evidence from a check of it."""

    project: Project
    evidence: Evidence
    repairs: tuple[Repair, ...] = ()

    @functools.cached_property
    def faults(self) -> list[Judged]:
        """The findings to repair: errors, warnings, and a missing set_epoch in training.

        The last is a note only because a check stops in the first epoch.
        """
        return [
            fault
            for fault in judge(self.evidence.runs)[0]
            if fault.finding.severity != "note"
            or (
                any(isinstance(remedy, CallSetEpoch) for remedy in fault.remedies)
                and self._is_in_training_loader(fault)
            )
        ]

    def _is_in_training_loader(self, fault: Judged) -> bool:
        return any(
            run.loader.for_training
            for run in self.evidence.runs
            if run.loader.number == fault.loader
        )

    @property
    def ran(self) -> set[tuple[int, str]]:
        """The loader number and start method of each run that was really checked."""
        runs = self.evidence.runs
        return {
            (run.loader.number, run.method)
            for run in runs
            if not run.skipped and not run.all(InternalError)
        }

    def runs_of(self, fault: Judged) -> list[Run]:
        """The runs of the fault's loader, under the start methods where the fault shows."""
        return [
            run
            for run in self.evidence.runs
            if run.loader.number == fault.loader and run.method in fault.finding.start_methods
        ]

    def blockers_of(self, fault: Judged) -> list[Judged]:
        """The other faults that keep workers from starting where this one shows."""
        return [
            other
            for other in self.faults
            if other.loader == fault.loader and other.finding.rule in KEEP_WORKERS_FROM_STARTING
            if set(other.finding.start_methods) & set(fault.finding.start_methods)
            if keys_of(fault)[0] not in keys_of(other)
        ]

    def like(self, fault: Judged) -> Judged | None:
        """This state's fault that has the main culprit of `fault`, if there is one."""
        return next((other for other in self.faults if keys_of(fault)[0] in keys_of(other)), None)


def _require_workers_read_the_same(patched: State, fault: Judged) -> None:
    """Raise NoRepair if workers read other samples than the main process.

    A dataset that ignores its index would now give every worker the file's first records.
    """
    for run in patched.runs_of(fault):
        if run.loader.shape == "map" and any(compared.differing for compared in run.all(Compared)):
            raise NoRepair("workers of the patched copy read other samples than the main process")


def _require_no_idle_workers(patched: State, fault: Judged) -> None:
    """Raise NoRepair if a worker now has no share, even where that is only a note."""
    for other in judge(patched.evidence.runs)[0]:
        if other.loader == fault.loader and other.finding.rule == "idle-workers":
            raise NoRepair("the change that was tried left a worker with nothing to read")


def _require_no_hidden_loss(patched: State, fault: Judged) -> None:
    """Raise NoRepair if a spawned worker lacks state that a forked one has.

    Where samples differ under fork too, no comparison can show what a spawned worker lacks.
    """
    runs = [run for run in patched.evidence.runs if run.loader.number == fault.loader]
    forked = [run for run in runs if run.method == "fork"]
    if not any(compared.differing for run in forked for compared in run.all(Compared)):
        return
    for run in patched.runs_of(fault):
        if lost := lost_on_the_way(run, forked):
            raise NoRepair(f"a spawned worker would have another value in {lost[0].place.path}")


def methods_that_ran(patched: State, fault: Judged) -> str:
    """The start methods under which the patched copy ran, listed in words.

    Those of the fault itself are among them, or else the repair is taken back.
    """
    blocked = {
        method
        for other in patched.faults
        if other.loader == fault.loader and other.finding.rule in KEEP_WORKERS_FROM_STARTING
        for method in other.finding.start_methods
        if method not in fault.finding.start_methods
    }
    runs = (run for run in patched.evidence.runs if not run.skipped and run.method not in blocked)
    return listed(dict.fromkeys(method_name(run.method) for run in runs))


def require_cured(state: State, patched: State, fault: Judged, remedy: Remedy) -> None:
    """Raise NoRepair unless the check of `patched` shows that `remedy` has cured the fault."""
    if patched.like(fault):
        raise NoRepair("the change that was tried did not cure it")
    if state.ran - patched.ran:
        raise NoRepair("the patched copy could not be checked under every start method")
    _require_no_hidden_loss(patched, fault)
    if isinstance(remedy, OpenForWorkers):
        _require_workers_read_the_same(patched, fault)
    if isinstance(remedy, ShardStream):
        _require_no_idle_workers(patched, fault)
