"""A check, from the target to the report. It runs in the supervisor."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module

from loaderdoctor.checking.planning.collector import Collector
from loaderdoctor.checking.planning.live_limits import searched_in_place
from loaderdoctor.debugging import judged, keep_evidence
from loaderdoctor.internals.processes import is_starting_up
from loaderdoctor.machine.environment import describe_environment, in_notebook, library_versions
from loaderdoctor.model.errors import NotCopied
from loaderdoctor.model.evidence import NotChecked
from loaderdoctor.model.options import CheckOptions
from loaderdoctor.model.report import Report
from loaderdoctor.model.runs import Evidence
from loaderdoctor.private_files.read_only import writes_refused
from loaderdoctor.probe.supervisor import Supervisor, open_supervisor
from loaderdoctor.python_calls import Interrupted
from loaderdoctor.render.progress import Progress, progress_line
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.edited_modules import edited_modules
from loaderdoctor.targets.target import Target


def blank_report(target: Target, options: CheckOptions) -> Report:
    """A report that names the target and this machine, and has no results yet."""
    loaders = target.source.loaders if isinstance(target.source, Command) else 1
    return Report(
        str(target),
        describe_environment(),
        fail_on=options.fail_on,
        target_words=target.words,
        command_loaders="" if loaders == 1 else str(loaders),
    )


@contextmanager
def probing(
    target: Target, patience: float, progress: Progress | None
) -> Iterator[tuple[Supervisor, Progress]]:
    """Yield a supervisor for the target's sessions, and the function that shows progress."""
    # The supervisor comes first: it may fork this process, and a progress line has a thread.
    with (
        open_supervisor(target, patience) as supervisor,
        nullcontext(progress) if progress else progress_line() as show_progress,
    ):
        yield supervisor, show_progress


def _edits_not_checked() -> Iterator[NotChecked]:
    """A gap for each module that a notebook has in an older form than its file."""
    for name in edited_modules():
        yield NotChecked(
            f"your edits to {name}, as it was imported before them. Restart the kernel, or call "
            f"`importlib.reload({name})` and make the dataset again."
        )


def report_from(target: Target, evidence: Evidence) -> Report:
    """Apply the rules to the evidence, and keep that in the debug folder if there is one."""
    if target.forks_caller and in_notebook():
        evidence = replace(evidence, events=(*evidence.events, *_edits_not_checked()))
    report = judged(blank_report(target, evidence.options), evidence)
    keep_evidence(evidence, report)
    return report


def _prepare_for_report() -> None:
    """Do the slow parts of making a report now, while the session server is still starting."""
    library_versions()
    import_module("loaderdoctor.render.text")


def run_check(target: Target, options: CheckOptions, progress: Progress | None) -> Report:
    """Probe the target, and return the report. After Ctrl-C, Interrupted holds a partial one.

    A live target that cannot be copied to a session is only searched, in this process.
    """
    if is_starting_up():  # A worker of an outer check is running the script that called it.
        return blank_report(target, options)
    try:
        probed = target if target.forks_caller else target.copied()
        with probing(probed, options.patience, progress) as (supervisor, show_progress):
            _prepare_for_report()
            collector = Collector(supervisor, probed, options, show_progress)
            try:
                collector.collect()
            except KeyboardInterrupt:
                supervisor.end_sessions(show_progress)
                collector.drop_unconfirmed_runs()
                raise Interrupted(report_from(target, collector.gathered(target))) from None
        return report_from(target, collector.gathered(target))
    except NotCopied as error:
        if not target.is_built_already:
            raise
        with writes_refused(str(target)):
            runs = tuple(searched_in_place(target, options, error))
        return report_from(target, Evidence(runs, options))
