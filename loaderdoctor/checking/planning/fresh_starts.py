"""Finds the runs to make again, as a shortcut in starting workers may have decided what they show.

It runs in the supervisor. The shortcuts are in probe/: worker_templates.py and early_forkserver.py.
"""

from collections import defaultdict
from collections.abc import Sequence

from loaderdoctor.model.evidence import (
    Failure,
    FromEarlyForkserver,
    HelperFromTemplate,
    NotChecked,
    WorkerFailed,
    WorkerFromTemplate,
)
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.model.runs import Run
from loaderdoctor.rules.engine import Judged, judge
from loaderdoctor.rules.shared.culprits import culprits_of


def _troubles(run: Run, faults: Sequence[Judged]) -> set[object]:
    """What each finding in the run says, and the reason for each gap in it."""
    troubles: set[object] = {gap.reason for gap in run.all(NotChecked)}
    for fault in faults:
        if fault.loader == run.loader.number and run.method in fault.finding.start_methods:
            troubles.add((fault.finding.rule, fault.finding.message, fault.finding.source))
    return troubles


def _load_errors(run: Run) -> set[str]:
    return {str(culprit.error) for culprit in culprits_of(run, "load")}


def _harm(run: Run) -> tuple[bool, set[str]]:
    """Whether workers failed, and the fields that they read otherwise than the main process.

    A rule may make no finding of that unless both start methods show it.
    """
    return bool(run.all(Failure)), run.differing_fields


def _is_like_spawn(run: Run, runs: Sequence[Run], faults: Sequence[Judged]) -> bool:
    """Whether the same loader has been checked under spawn, with the same troubles and harm."""
    return any(
        _troubles(other, faults) == _troubles(run, faults) and _harm(other) == _harm(run)
        for other in runs
        if other.method == "spawn" and other.loader.number == run.loader.number
    )


def unconfirmed_runs(runs: Sequence[Run]) -> list[Run]:
    """The runs that used a template, and show something that no fresh process has shown.

    That may be a worker of any loader under the same start method, or the main process. A run
    with an early forkserver is among them unless it shows just what spawn does.
    """
    faults, _ = judge(runs)
    by_method: dict[str, set[object]] = defaultdict(set)
    without_workers: dict[int, set[object]] = defaultdict(set)
    load_errors: set[str] = set()
    for run in runs:
        if run.method == NO_WORKERS:
            without_workers[run.loader.number] |= _troubles(run, faults)
        elif not run.all(WorkerFromTemplate):
            by_method[run.method] |= _troubles(run, faults)
            load_errors |= {str(failure.error) for failure in run.all(WorkerFailed)}
        if not run.all(HelperFromTemplate):
            load_errors |= _load_errors(run)
    unconfirmed = []
    for run in runs:
        confirmed = by_method[run.method] | without_workers[run.loader.number]
        has_new_trouble = run.all(WorkerFromTemplate) and _troubles(run, faults) - confirmed
        is_unlike_spawn = run.all(FromEarlyForkserver) and not _is_like_spawn(run, runs, faults)
        if has_new_trouble or is_unlike_spawn or _load_errors(run) - load_errors:
            unconfirmed.append(run)
    return unconfirmed
