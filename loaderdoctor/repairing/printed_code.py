"""Taking out of a report the code that `fix` would not write without --unsafe.

It runs in the supervisor.
"""

from contextlib import suppress
from dataclasses import replace

from loaderdoctor.model.code import Frame
from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.remedies import AddSetstate, GuardGetattr, RegisterReducer
from loaderdoctor.model.report import Finding, Report
from loaderdoctor.model.runs import Evidence, Run
from loaderdoctor.repairing.edits.helpers import add_helpers
from loaderdoctor.repairing.edits.program_files import program_around
from loaderdoctor.repairing.edits.spawning import (
    what_copying_may_change,
    what_sending_may_change,
    what_spawning_may_change,
)
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.rules.engine import Judged, judge


def _frames_for(remedy: RegisterReducer, runs: list[Run]) -> list[Frame]:
    """Where the code may be pasted. For an object that only a library holds, that is any file."""
    frames = [frame for frame in (remedy.place.owner_at, remedy.place.source) if frame]
    if any(frame.yours for frame in frames):
        return frames
    trips = (trip for run in runs for trip in run.all(RoundTrip))
    return [Frame(file, 1, "", "") for trip in trips for file in trip.user_files]


def _what_adding_it_may_change(remedy: RegisterReducer, runs: list[Run]) -> str:
    """A sentence on the first file that can take the reducer, or on why none can, or else ""."""
    project = Project()
    refusal = ""
    for frame in _frames_for(remedy, runs):
        with suppress(NoRepair):  # It may be a library's, or a notebook's cell.
            source = project.source(frame)
            try:
                add_helpers(source, "reducers", remedy.helper)
            except NoRepair as reason:
                refusal = refusal or f"A reducer may break your file, as {reason}."
                continue
            return what_sending_may_change(source, project, runs, remedy.place.source)
    return refusal


def _what_editing_its_class_may_change(class_at: Frame, runs: list[Run]) -> str:
    project = Project()
    with suppress(NoRepair):
        program = program_around(project.source(class_at), project, runs)
        return what_spawning_may_change(program, runs)
    return ""


def _what_its_code_may_change(fault: Judged, evidence: Evidence) -> str:
    """A sentence on what may differ once the code for `fault` lets spawn start, or else ""."""
    runs = [run for run in evidence.runs if run.loader.number == fault.loader]
    for remedy in fault.remedies:
        if isinstance(remedy, RegisterReducer):
            return what_copying_may_change(runs) or _what_adding_it_may_change(remedy, runs)
        if isinstance(remedy, (GuardGetattr, AddSetstate)):
            return _what_editing_its_class_may_change(remedy.class_at, runs)
    return ""


def without_unsafe_code(report: Report, evidence: Evidence) -> Report:
    """The report, with a warning in place of the code of each fix that may change behaviour."""
    warnings = {
        (fault.finding.rule, fault.finding.path): changes
        for fault in judge(evidence.runs)[0]
        if fault.finding.fix_code and (changes := _what_its_code_may_change(fault, evidence))
    }

    def vetted(finding: Finding) -> Finding:
        if warning := warnings.get((finding.rule, finding.path)):
            return replace(finding, fix=f"{finding.fix} Take care: {warning}", fix_code="")
        return finding

    return replace(report, findings=tuple(map(vetted, report.findings)))
