"""What a caller in Python gets that the command line does not: keywords, and a tidy Ctrl-C."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

from loaderdoctor.machine.environment import in_notebook
from loaderdoctor.model import report as model
from loaderdoctor.model.errors import UsageError
from loaderdoctor.result import Report

P = ParamSpec("P")
# Whole phrases of ours, so that a flag in the user's own error message stays as it is.
_KEYWORDS = {
    "aise --patience": "aise `patience`",
    "aise --budget": "aise `budget`",
    "lower --batch-size": "lower `batch_size`",
    "--loaders all ": '`Command(..., loaders="all")` ',
    "--batch-size cannot": "`batch_size` cannot",
    "--device cuda needs": '`device="cuda"` needs',
    "--device xpu needs": '`device="xpu"` needs',
    "--device mps needs": '`device="mps"` needs',
    "Give --device cpu": 'Give `device="cpu"`',
    "--ranks needs": "`ranks` needs",
    "without --full": "without `full=True`",
    "needs --unsafe": "needs `unsafe=True`",
    "Give --step-ms": "Give `step_ms`",
    "add --gpus N": "add `gpus=N`",
    "`loaderdoctor check`": "`loaderdoctor.check`",
}


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been found by then."""

    def __init__(self, report: model.Report) -> None:
        super().__init__()
        self.report = Report.of(replace(report, interrupted=True))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of our frames."""
        return ["KeyboardInterrupt"]


def _with_keywords(text: str) -> str:
    for flag, keyword in _KEYWORDS.items():
        text = text.replace(flag, keyword)
    return text


def _in_python(report: Report) -> Report:
    benchmark = report.benchmark and replace(
        report.benchmark,
        notes=tuple(map(_with_keywords, report.benchmark.notes)),
        problem=report.benchmark.problem and _with_keywords(report.benchmark.problem),
    )
    return replace(
        report,
        findings=tuple(
            replace(one, fix=_with_keywords(one.fix), detail=_with_keywords(one.detail))
            for one in report.findings
        ),
        not_checked=tuple(map(_with_keywords, report.not_checked)),
        benchmark=benchmark,
        fixing=report.fixing
        and replace(
            report.fixing,
            declined=tuple(
                replace(one, reason=_with_keywords(one.reason)) for one in report.fixing.declined
            ),
        ),
        from_python=True,
    )


def for_python(command: Callable[P, Report]) -> Callable[P, Report]:
    @functools.wraps(command)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Report:
        try:
            return _in_python(command(*arguments, **keywords))
        except UsageError as error:
            error.args = (_with_keywords(str(error)),)
            raise
        except Interrupted as interrupted:
            interrupted.report = _in_python(interrupted.report)
            if in_notebook():
                sys.modules["IPython.display"].display(interrupted.report)
            raise

    return call
