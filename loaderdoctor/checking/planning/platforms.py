"""Which start methods can be tried on this platform, and what their results mean here.

It runs in the supervisor.
"""

import multiprocessing
from dataclasses import replace

from loaderdoctor.model.evidence import Died, NotChecked, NotChosen
from loaderdoctor.model.options import NO_WORKERS, CheckOptions
from loaderdoctor.model.runs import Run

_ABORTS = ("SIGABRT", "SIGSEGV", "SIGTRAP", "SIGILL")
_ABORTED = "macOS ended a forked worker, as it does once one uses the system's own libraries"


def why_left_out(method: str, options: CheckOptions) -> NotChecked | None:
    """Why a start method is not tried, if so."""
    if method == NO_WORKERS:  # This run is always made: it tells workers' faults from others.
        return None
    if method not in options.start_methods:
        return NotChosen("you chose other start methods", whole_run=True)
    if method not in multiprocessing.get_all_start_methods():
        return NotChecked("this platform does not have it", whole_run=True)
    return None


def without_macos_aborts(runs: list[Run]) -> list[Run]:
    """The runs, with those whose forked workers macOS aborted marked as not checked.

    Such aborts say nothing of fork on Linux, and harm only a script that asks for fork.
    """

    def has_aborted(run: Run) -> bool:
        return any(death.ending in _ABORTS for death in run.all(Died))

    aborting_anyway = {run.loader for run in runs if run.method != "fork" and has_aborted(run)}

    def excused(run: Run) -> Run:
        is_own_fault = run.loader.pinned_method == "fork" or run.loader in aborting_anyway
        if is_own_fault or not has_aborted(run):
            return run
        return replace(run, events=(NotChecked(_ABORTED, whole_run=True),))

    return [excused(run) for run in runs]
