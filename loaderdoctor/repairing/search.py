"""Trying remedies until none is left, and keeping those that are proved.

It runs in the supervisor.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.code import Frame
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import InternalError
from loaderdoctor.model.remedies import Remedy
from loaderdoctor.model.repairs import Declined, Repair
from loaderdoctor.model.words import counted, is_within
from loaderdoctor.objects.frames import describe_own_error
from loaderdoctor.repairing.digests import LoaderMade
from loaderdoctor.repairing.edits.base import Context, Proposal
from loaderdoctor.repairing.edits.table import EDITORS
from loaderdoctor.repairing.moved_lines import with_lines_moved
from loaderdoctor.repairing.probing import Prober, Readings
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.proof import (
    Key,
    State,
    keys_of,
    methods_that_ran,
    named,
    require_cured,
    shapes_of,
)
from loaderdoctor.repairing.sameness import require_same
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.rules.engine import Judged
from loaderdoctor.rules.selection import wanted_part

MOST_CHECKS = 40
_MOST_HIDDEN_LEVELS = 3
_COMPARED = {"batches": ("samples", "batches"), "samples": ("samples",), "nothing": ()}
"""What the proof compares, for each value of a remedy's `keeps`."""
_OF_ONE_OBJECT = ("unpicklable", "unloadable", "shared-handle")
"""The rules whose faults are each of one object, and none of which follows from another."""


class _NeedsUnsafe(NoRepair):
    """There is an edit, but it may change what worked, and the user has not allowed that."""


def _blocked_by(blocker: Judged, refusal: NoRepair) -> NoRepair:
    """Why a fault has no repair, given why its blocker has none."""
    blocks = f"{named(blocker)} would still keep workers from starting."
    if isinstance(refusal, _NeedsUnsafe):
        return _NeedsUnsafe(f"{blocks} The repair of that needs {Argument.UNSAFE}")
    return NoRepair(f"{blocks} That cannot be repaired, as {refusal}")


class _Edit(NamedTuple):
    """A proposal, with the fault and the remedy that it was made for."""

    fault: Judged
    remedy: Remedy
    proposal: Proposal


class Search:
    """Repairs one fault after another, and keeps each repair that is proved."""

    def __init__(self, prober: Prober, unsafe: bool) -> None:
        self.prober = prober
        self.unsafe = unsafe
        self._untouched = Project()
        self.state = State(self._untouched, prober.check(self._untouched, ""))
        self._refusals: dict[Key, NoRepair] = {}
        self.disproved: set[tuple[str, str | None]] = set()
        """The rule and path of each finding whose repair was tried, and taken back."""
        self._checks = 0
        self._readings: dict[object, Readings] = {}

    def _read(self, project: Project, again: bool = False) -> Readings:
        """The project's checksums, which are cached.

        `again` asks for a second, separate reading.
        """
        key = (*project.patched.items(), again)
        if key not in self._readings:
            self._readings[key] = self.prober.read(project)
        return self._readings[key]

    def _proposals(
        self, state: State, fault: Judged, remedy: Remedy, edited: Project | None = None
    ) -> Iterator[Proposal]:
        """The edits that the remedy's editor proposes, each with all that it may change.

        `edited` is the project to edit, if it has edits that `state` has not seen.
        It raises NoRepair if the editor declines or fails, or an edit needs --unsafe.
        """

        def made_at() -> Frame | None:
            for (_, loader), events in self._read(state.project).items():
                for event in events:
                    if loader == fault.loader and isinstance(event, LoaderMade):
                        return event.at
            return None

        runs = [run for run in state.evidence.runs if run.loader.number == fault.loader]
        context = Context(edited or state.project, made_at, state.evidence.of_command, runs)
        try:
            for proposal in EDITORS[type(remedy)](remedy, context):
                changes = f"{remedy.changes} {proposal.changes}".strip()
                if changes and not self.unsafe:
                    raise _NeedsUnsafe(f"it needs {Argument.UNSAFE}. {changes.rstrip('.')}")
                yield proposal._replace(changes=changes)
        except NoRepair:
            raise
        except Exception as error:
            failure = InternalError.of("", describe_own_error(error), whole_run=True)
            raise NoRepair(failure.reason) from error

    def _proved(self, state: State, edits: list[_Edit]) -> State:
        """The state with the edits made. It raises NoRepair unless the proof holds for each.

        Each edit is made on top of the one before, and all must keep the same things.
        """
        project = edits[-1].proposal.project
        if self._checks == MOST_CHECKS:
            raise NoRepair(f"one run tries at most {MOST_CHECKS} changes. Run it again for more")
        self._checks += 1
        try:
            same = ""
            if kinds := _COMPARED[edits[0].remedy.keeps]:
                again = functools.partial(self._read, state.project, again=True)
                count = require_same(self._read(state.project), self._read(project), again, kinds)
                same = f" Without workers, {counted(count, 'sample')} were read and are the same."
            patched = State(project, self.prober.check(project, f"proof {self._checks}: "))
        except UsageError as error:
            raise NoRepair(
                f"the patched copy failed: {str(error).splitlines()[0].rstrip('.')}"
            ) from None
        repairs = list(state.repairs)
        earlier = state.project
        for fault, remedy, proposal in edits:
            require_cured(state, patched, fault, remedy)
            repair = Repair(
                rule=fault.finding.rule,
                path=fault.finding.path,
                diff=proposal.project.diff_from(earlier),
                safe=not proposal.changes,
                summary=proposal.summary,
                changes=proposal.changes,
                proof=f"A patched copy was checked with {methods_that_ran(patched, fault)}.{same}",
                fault=fault.finding.message,
            )
            repairs.append(repair)
            earlier = proposal.project
        return replace(patched, repairs=tuple(repairs))

    def _without_new_faults(self, state: State, patched: State, depth: int) -> State:
        """`patched`, with the faults repaired that a failure had hidden in `state`.

        Any other new fault was brought by our edit, and raises NoRepair.
        """
        failed = {
            (fault.loader, method)
            for fault in state.faults
            if fault.finding.severity == "error"
            for method in fault.finding.start_methods
        }
        known = shapes_of(*state.faults)
        while new := next(
            (fault for fault in patched.faults if not shapes_of(fault) & known), None
        ):
            was_hidden = {(new.loader, method) for method in new.finding.start_methods} <= failed
            if not was_hidden or depth == _MOST_HIDDEN_LEVELS:
                raise NoRepair(f"the change that was tried brought {named(new)}")
            try:
                patched = self._repaired(patched, new, depth + 1)
            except NoRepair as refusal:
                raise type(refusal)(
                    f"it hides another fault, {named(new)}. That cannot be repaired, as {refusal}"
                ) from None
        return patched

    def _why_nothing_to_try(self, state: State, fault: Judged) -> NoRepair | None:
        """Why every editor declines the fault, or None if an edit can be tried. No check is run."""
        refusals = []
        for remedy in fault.remedies:
            try:
                if next(self._proposals(state, fault, remedy), None):
                    return None
            except NoRepair as refusal:
                refusals.append(refusal)
        # That an edit needs --unsafe is the most useful thing to know.
        refusals.sort(key=lambda refusal: not isinstance(refusal, _NeedsUnsafe))
        if refusals:
            return refusals[0]
        return NoRepair("the right change depends on what your code is meant to do")

    def _require_blockers_repairable(self, state: State, fault: Judged) -> None:
        """Raise NoRepair if another fault keeps workers from starting, and will not be repaired."""
        for blocker in state.blockers_of(fault):
            if not wanted_part(blocker.finding, self.prober.options):
                raise _blocked_by(blocker, NoRepair("you chose to leave that"))
            if refusal := self._why_nothing_to_try(state, blocker):
                raise _blocked_by(blocker, refusal)

    def _with_workers_started(self, patched: State, fault: Judged) -> State:
        """`patched`, with each fault repaired that still keeps workers from starting.

        A repair is not proved until real workers have run with it.
        """
        while blocker := next(iter(patched.blockers_of(fault)), None):
            try:
                patched = self._repaired(patched, blocker)
            except NoRepair as refusal:
                raise _blocked_by(blocker, refusal) from None
        return patched

    def _repaired(self, state: State, fault: Judged, depth: int = 0) -> State:
        """The state after the first of the fault's edits that is proved.

        If none is, it raises NoRepair with the reason of the last edit that was tried.
        """
        if nothing_to_try := self._why_nothing_to_try(state, fault):
            raise nothing_to_try
        self._require_blockers_repairable(state, fault)
        refusals = []
        for remedy in fault.remedies:
            with suppress(NoRepair):
                for proposal in self._proposals(state, fault, remedy):
                    try:
                        patched = self._proved(state, [_Edit(fault, remedy, proposal)])
                        patched = self._without_new_faults(state, patched, depth)
                        return self._with_workers_started(patched, fault)
                    except NoRepair as refusal:
                        refusals.append(refusal)
        self.disproved.add((fault.finding.rule, fault.finding.path))
        raise refusals[-1]

    def _wanted(self) -> list[Judged]:
        """The present faults that the user has not chosen to leave out."""
        return [
            fault for fault in self.state.faults if wanted_part(fault.finding, self.prober.options)
        ]

    def _next_fault(self) -> Judged | None:
        """The first wanted fault that has not been declined since the last repair."""
        return next(
            (fault for fault in self._wanted() if keys_of(fault)[0] not in self._refusals), None
        )

    def _first_edit(self, fault: Judged, edited: Project) -> _Edit | None:
        """The edit that would be tried first for the fault, made on top of `edited`."""
        for remedy in fault.remedies:
            with suppress(NoRepair):
                moved = with_lines_moved(remedy, self.state.project, edited)
                for proposal in self._proposals(self.state, fault, moved, edited):
                    return _Edit(fault, remedy, proposal)
        return None

    def _edits_that_go_together(self) -> list[_Edit]:
        """One edit for each faulty object that has one, each made on top of the one before."""
        edits: list[_Edit] = []
        project = self.state.project
        added: set[str] = set()
        for fault in self._wanted():
            path = fault.finding.path
            if fault.finding.rule not in _OF_ONE_OBJECT or not path:
                continue
            others = (edit.fault.finding.path or "" for edit in edits)
            if any(is_within(path, other) or is_within(other, path) for other in others):
                continue
            with suppress(NoRepair):
                self._require_blockers_repairable(self.state, fault)
                edit = self._first_edit(fault, project)
                if not edit or edit.remedy.keeps != "batches":
                    continue
                # An edit that only repeats earlier ones is needless, or is left to a later round.
                diff = edit.proposal.project.diff_from(project).splitlines()
                lines = {line for line in diff if line.startswith("+") and line[:4] != "+++ "}
                if lines - added:
                    added |= lines
                    edits.append(edit)
                    project = edit.proposal.project
        return edits

    def _repair_together(self) -> None:
        """Prove several repairs with one check. If that fails, the state stays as it was."""
        edits = self._edits_that_go_together()
        if len(edits) < 2:
            return
        with suppress(NoRepair):
            patched = self._without_new_faults(self.state, self._proved(self.state, edits), depth=0)
            for edit in edits:
                patched = self._with_workers_started(patched, edit.fault)
            self.state = patched

    def run(self) -> None:
        """Go on until each fault is repaired or declined. The result is in `state`."""
        self._repair_together()
        while fault := self._next_fault():
            try:
                self.state = self._repaired(self.state, fault)
            except NoRepair as refusal:
                self._refusals[keys_of(fault)[0]] = refusal
            else:
                self._refusals.clear()  # What failed may work now.

    @property
    def declined(self) -> tuple[Declined, ...]:
        """The faults that are left without a repair, each with its reason."""
        found = (
            Declined(
                fault.finding.rule,
                fault.finding.path,
                f"It was not repaired, as {refusal}.",
                needs_unsafe=isinstance(refusal, _NeedsUnsafe),
            )
            for fault in self._wanted()
            if (refusal := self._refusals.get(keys_of(fault)[0]))
        )
        return tuple(dict.fromkeys(found))
