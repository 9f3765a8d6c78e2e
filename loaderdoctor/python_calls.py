"""What a caller in Python gets that the command line does not: keywords, and a tidy Ctrl-C.

It runs in the supervisor.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

from loaderdoctor.internals import standard_library
from loaderdoctor.machine.environment import in_notebook
from loaderdoctor.model import report as model
from loaderdoctor.model.arguments import with_arguments_filled
from loaderdoctor.model.errors import UsageError
from loaderdoctor.result import Report

P = ParamSpec("P")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been found by then."""

    def __init__(self, report: model.Report) -> None:
        super().__init__()
        self.report = Report.of(replace(report, interrupted=True))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of our frames."""
        return ["KeyboardInterrupt"]


def _with_keywords(report: Report) -> Report:
    """The report with Python's keywords wherever its messages name an argument."""
    return replace(with_arguments_filled(report, from_python=True), from_python=True)


def for_python(command: Callable[P, Report]) -> Callable[P, Report]:
    """Wrap a function of the API, so that its report and errors name keywords."""

    @functools.wraps(command)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Report:
        try:
            with standard_library.preferred():
                return _with_keywords(command(*arguments, **keywords))
        except UsageError as error:
            error.args = (with_arguments_filled(str(error), from_python=True),)
            raise
        except Interrupted as interrupted:
            interrupted.report = _with_keywords(interrupted.report)
            if in_notebook():
                sys.modules["IPython.display"].display(interrupted.report)
            raise

    return call
