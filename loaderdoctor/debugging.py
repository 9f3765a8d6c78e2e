"""The folder that --debug fills for a bug report. It holds no sample data and no secrets.

It runs in the supervisor.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from loaderdoctor.internals.processes import is_starting_up
from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model import report as model
from loaderdoctor.model import saved
from loaderdoctor.model.arguments import with_arguments_filled
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import CollateFailed, Event, SampleFailed
from loaderdoctor.model.lifetime import ErrorsCaught
from loaderdoctor.model.log import log
from loaderdoctor.model.runs import Evidence
from loaderdoctor.python_calls import Interrupted
from loaderdoctor.render.files import write_file
from loaderdoctor.result import Report
from loaderdoctor.rules.catalogue import RULES
from loaderdoctor.rules.verdicts import conclude

LOG = "loaderdoctor.log"
REPORT = "loaderdoctor-report.json"
EVIDENCE = "loaderdoctor-evidence.json"
_ABOUT_A_SAMPLE = (SampleFailed, CollateFailed, ErrorsCaught)


def without_data(evidence: Evidence, report: model.Report) -> Evidence:
    """The evidence without the errors' messages that could reveal a sample.

    An error about a sample that the report does not show keeps only the phrases that rules know.
    """
    shown = " ".join(
        f"{finding.message} {finding.detail} {finding.symptom}" for finding in report.findings
    )
    phrases = [phrase for rule in RULES.values() for phrase in rule.errors]

    def cleaned(event: Event) -> Event:
        if isinstance(event, _ABOUT_A_SAMPLE) and event.error.message not in shown:
            known = " ... ".join(phrase for phrase in phrases if phrase in event.error.message)
            return replace(event, error=replace(event.error, message=known or "(left out)"))
        return event

    runs = (replace(run, events=tuple(map(cleaned, run.events))) for run in evidence.runs)
    return replace(evidence, runs=tuple(runs))


def keep_evidence(evidence: Evidence, report: model.Report) -> None:
    """Write the evidence, without sample data, to the debug folder if there is one."""
    if folder := evidence.options.debug:
        write_file(Path(folder, EVIDENCE), saved.evidence_to_json(without_data(evidence, report)))


def judged(report: model.Report, evidence: Evidence) -> model.Report:
    """`report` with the rules' findings, which print no code that `fix` would call unsafe."""
    report = conclude(report, evidence)
    if any(finding.fix_code for finding in report.findings):  # The import takes a while.
        from loaderdoctor.repairing.printed_code import without_unsafe_code

        report = without_unsafe_code(report, evidence)
    return report


def judged_again(folder: Path) -> model.Report:
    """The report in a debug folder, with today's rules applied to the evidence beside it.

    A benchmark's evidence is the windows in its report, so that part is kept as it was.
    """
    report = saved.read_report(folder / REPORT)
    if not (folder / EVIDENCE).exists():
        return report
    rejudged = judged(report, saved.read_evidence(folder / EVIDENCE))
    from_benchmark = tuple(
        finding for finding in report.findings if finding.rule == "thread-oversubscription"
    )
    rejudged = replace(rejudged, findings=rejudged.findings + from_benchmark)
    return with_arguments_filled(rejudged, from_python=False)


@contextmanager
def debugging(folder: str | os.PathLike[str] | None) -> Iterator[Callable[[model.Report], Report]]:
    """Log to the debug folder, if one is given, while the block runs.

    Yields a function that takes the finished report, saves it in that folder, and returns it as the
    Report that users get.
    """
    if folder is None or is_starting_up():
        yield Report.of
        return

    def keep(report: model.Report) -> Report:
        with_flags = with_arguments_filled(report, from_python=False)
        write_file(Path(folder, REPORT), saved.to_json(with_flags))
        return Report.of(report)

    try:
        os.makedirs(folder, exist_ok=True)
        for name in (LOG, REPORT, EVIDENCE):
            Path(folder, name).unlink(missing_ok=True)
        handler = logging.FileHandler(Path(folder, LOG), encoding="utf-8")
        previous_level = log.level
    except OSError as error:
        raise UsageError(f"Cannot use {folder} as a debug folder: {error.strerror}.") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    with closing(handler):
        try:
            log.info("%s", describe_environment())
            yield keep
        except BaseException as error:  # Its message may quote the user's output.
            log.info("The command ended with %s.", type(error).__name__)
            if isinstance(error, Interrupted):
                keep(error.report)
            raise
        finally:
            log.removeHandler(handler)
            log.setLevel(previous_level)
