"""Repairs, from the target to the report and the files. It runs in the supervisor."""

from contextlib import nullcontext
from dataclasses import replace
from types import FunctionType

from loaderdoctor.internals.processes import is_starting_up
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.frameworks import TORCH
from loaderdoctor.model.options import CheckOptions
from loaderdoctor.model.repairs import Fixing
from loaderdoctor.model.report import Report
from loaderdoctor.operations.check import blank_report, report_from
from loaderdoctor.python_calls import Interrupted
from loaderdoctor.render.progress import Progress, progress_line
from loaderdoctor.repairing.probing import Prober
from loaderdoctor.repairing.project import shown
from loaderdoctor.repairing.search import Search
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.target import Target


def as_spec_or_command(target: object) -> str | Command:
    """The target in a form that can be built anew from patched files, as a live object cannot."""
    if isinstance(target, Command) and target.loaders != 1:
        raise UsageError(
            "fix runs a command many times, so it cannot let it train. Leave out `loaders`."
        )
    if isinstance(target, (str, Command)):
        return target
    if isinstance(target, (type, FunctionType)):
        is_local = "<" in target.__qualname__
        if not is_local and target.__module__ != "__main__":
            return f"{target.__module__}:{target.__qualname__}"
    raise UsageError(
        "fix builds the target from a patched copy of its file. Give it a class or function "
        'of a module, a spec such as "mydataset:Cls", or a Command.'
    )


def _report_of(search: Search, target: Target, fixing: Fixing) -> Report:
    """The findings that remain with the search's repairs in place, and those repairs.

    A finding's code is not offered for pasting once it has failed the proof.
    """
    report = report_from(target, search.state.evidence)
    findings = tuple(
        replace(finding, fix_code="")
        if (finding.rule, finding.path) in search.disproved
        else finding
        for finding in report.findings
    )
    return replace(report, findings=findings, repairs=search.state.repairs, fixing=fixing)


def run_fix(
    target: Target, options: CheckOptions, apply: bool, unsafe: bool, progress: Progress | None
) -> Report:
    """Search for proved repairs, write them if `apply` is set, and return the report."""
    if is_starting_up():  # A worker of an outer check is running the script that called it.
        return blank_report(target, options)
    with nullcontext(progress) if progress else progress_line() as show_progress:
        search = Search(Prober(target, options, show_progress), unsafe)
        if any(run.loader.framework != TORCH for run in search.state.evidence.runs):
            raise UsageError(
                f"fix repairs only PyTorch's loaders. {Argument.CHECK} says how to repair this one."
            )
        try:
            search.run()
        except KeyboardInterrupt:
            raise Interrupted(_report_of(search, target, Fixing())) from None
    fixing = Fixing(search.declined)
    if apply:
        project = search.state.project
        try:
            project.write()
            fixing = replace(fixing, written=tuple(map(shown, project.patched)))
        except UsageError as error:  # The proved diffs should not be lost with it.
            fixing = replace(fixing, problem=str(error))
    return _report_of(search, target, fixing)
