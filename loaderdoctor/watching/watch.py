"""Runs a job to its end, with a report that is kept up to date. It runs in the watcher."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import monotonic

from loaderdoctor.hooking.launching import FOREIGN_PYTHON_FILE, environment_with_hook
from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model.code import Error
from loaderdoctor.model.evidence import InternalError
from loaderdoctor.model.report import Finding, Report
from loaderdoctor.model.watched import Watched
from loaderdoctor.objects.frames import describe_own_error
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.roles import short_name
from loaderdoctor.watching.causes import cause_of_waiting
from loaderdoctor.watching.findings import MOST_FINDINGS
from loaderdoctor.watching.followed import unmeasurable_growth
from loaderdoctor.watching.incidents import Incidents
from loaderdoctor.watching.job import Job
from loaderdoctor.watching.stragglers import notes_on_stragglers
from loaderdoctor.watching.watcher import Watcher

_LOOK_SECONDS = 0.25
_REPORT_SECONDS = 30.0
_NEWS_SECONDS = 3.0
"""How long a new finding is held back. If it ends the job, the last report alone tells of it."""
_SHELL_SIGNAL_BASE = 128

Publish = Callable[[Report, list[Finding]], None]
"""Takes the report so far, and the findings that are new in it."""


def _notes_on_waiting(watcher: Watcher) -> Iterator[str]:
    """The report's remarks on how long the training loops waited for their batches."""
    worst = {}
    for loader in sorted(watcher.loaders.values(), key=lambda loader: loader.summary().wait_share):
        summary = loader.summary()
        if summary.starves_training:
            worst[summary.label] = summary.wait_share, cause_of_waiting(loader)
    read_ahead = (
        loader.notes.label for loader in watcher.loaders.values() if loader.notes.is_read_ahead
    )
    for label in dict.fromkeys(read_ahead):
        yield f"A thread reads {label} ahead, so its waits are that thread's and not the loop's."
    yield from notes_on_stragglers(
        loader.summary() for loader in watcher.loaders.values() if not loader.notes.is_read_ahead
    )
    for label, (share, cause) in worst.items():
        sentences = (
            f"The loop over {label} spent {share:.0%} of its time waiting for batches.",
            cause,
            f"`loaderdoctor bench --in-loader {short_name(label)}` on this command "
            "measures which settings would help.",
        )
        yield " ".join(filter(None, sentences))
    if any(loader.notes.uses_gpu for loader in watcher.loaders.values()):
        yield "These are the host's waits, which may overlap work that the GPU has queued."


def _gaps(watcher: Watcher, exit_code: int | None) -> Iterator[str]:
    """What could not be watched, as sentences for what the report did not check."""
    yield from watcher.gaps
    if any(loader.notes.workers for loader in watcher.loaders.values()):
        yield from unmeasurable_growth()
    if watcher.findings.overflowed:
        yield f"incidents after the first {MOST_FINDINGS}."
    if watcher.loaders or exit_code is None:
        return
    with suppress(OSError):
        python = (watcher.folder / FOREIGN_PYTHON_FILE).read_text()
        yield f"the job, as it runs {python}, which does not have this version of loaderdoctor."
        return
    if exit_code:
        yield "the job, as no DataLoader was seen before it failed."
        return
    yield (
        "the job, as no DataLoader was seen. A launcher that overwrites PYTHONPATH, and "
        "`python -I`, hide them."
    )


def _in_one_line(error: Error) -> str:
    where = f" at {error.source.location}" if error.source else ""
    return f"{str(error).splitlines()[0].rstrip('.')}{where}"


class _Reporter:
    """Makes the report from what the watcher knows, whenever that is due."""

    def __init__(self, command: Command, watcher: Watcher, publish: Publish) -> None:
        self._watcher = watcher
        self._publish = publish
        self._command = command
        self._own_environment = describe_environment()
        self._started = monotonic()
        self._published_at = -_REPORT_SECONDS

    def update(self, exit_code: int | None) -> None:
        """Publish a report if the findings have changed, the last one is old, or the job has ended.

        `exit_code` is None while the job runs.
        """
        watcher = self._watcher
        findings = watcher.findings
        now = monotonic()
        is_old = now - self._published_at > _REPORT_SECONDS
        has_news = bool(findings.new) and now - findings.new_since > _NEWS_SECONDS
        if exit_code is None and not (findings.changed or has_news or is_old):
            return
        followed = sorted(watcher.loaders.values(), key=lambda loader: loader.notes.first_iterated)
        loaders = tuple(loader.summary() for loader in followed)
        report = Report(
            str(self._command),
            watcher.environment or self._own_environment,
            target_words=("--", *self._command.shown_words),
            findings=findings.all(),
            not_checked=tuple(_gaps(watcher, exit_code)),
            watched=Watched(
                now - self._started,
                exit_code,
                loaders,
                tuple(_notes_on_waiting(watcher)),
                _in_one_line(watcher.uncaught) if exit_code and watcher.uncaught else "",
            ),
        )
        new: list[Finding] = []
        if has_news:
            new = findings.new
            findings.new = []
        findings.changed = False
        self._published_at = now
        self._publish(report, new)


def as_shell_code(code: int) -> int:
    """The exit code as a shell gives it: 128 plus the number of a signal that ended the process."""
    return _SHELL_SIGNAL_BASE - code if code < 0 else code


def _follow_to_its_end(
    job: Job, command: Command, folder: Path, stall: float, publish: Publish
) -> None:
    watcher = Watcher(folder, job, Incidents(command.words), stall)
    reporter = _Reporter(command, watcher, publish)
    while (code := job.wait(_LOOK_SECONDS)) is None:
        watcher.look()
        reporter.update(None)
    watcher.conclude(code)
    reporter.update(as_shell_code(code))


def watch(command: Command, stall: float, publish: Publish, warn: Callable[[str], None]) -> int:
    """Run the job under watch, and return its exit code, or minus the signal that ended it.

    `stall` is how many seconds without progress count as a hang. Once the job has started, no
    failure of ours ends it.
    """
    command.require_program()
    with ExitStack() as stack:
        folder = environment = None
        try:
            folder = Path(tempfile.mkdtemp(prefix="loaderdoctor-"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            environment = environment_with_hook(
                LOADERDOCTOR_WATCH=str(folder), LOADERDOCTOR_WATCHER=str(os.getpid())
            )
        except OSError as error:
            warn(f"The job runs unwatched, as there is no temporary folder: {error}.")
        job = stack.enter_context(closing(Job(command.words_to_start, environment)))
        if folder:
            try:
                _follow_to_its_end(job, command, folder, stall, publish)
            except Exception as error:
                shutil.rmtree(folder, ignore_errors=True)  # The job then stops writing to it.
                cause = InternalError.of("", describe_own_error(error), whole_run=True).reason
                if isinstance(error, OSError):
                    cause = str(error)
                warn(f"The job goes on unwatched, as {cause}.")
        return job.wait(None) or 0
