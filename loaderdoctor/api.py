"""The only place that joins targets, probes, rules and reports."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model.options import DEFAULT_PATIENCE, START_METHODS, CheckOptions
from loaderdoctor.model.report import Report
from loaderdoctor.probe.supervisor.checking import Gathering
from loaderdoctor.probe.supervisor.lab import open_lab
from loaderdoctor.rules.verdicts import conclude, require_known_rules
from loaderdoctor.targets.target import Target

Names = str | Iterable[str] | None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been found by then."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def _names(given: Names) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _silently(status: str) -> None:
    pass


def check(
    target: str,
    *,
    start_methods: Names = None,
    workers: int | None = None,
    batch_size: int | None = None,
    collate_fn: str | None = None,
    full: bool = False,
    select: Names = None,
    ignore: Names = None,
    fail_on: str = "error",
    patience: float = DEFAULT_PATIENCE,
    jobs: int | None = None,
    progress: Callable[[str], None] = _silently,
) -> Report:
    """Read `target` through real workers under each start method, and report what goes wrong.

    The arguments are the flags of `loaderdoctor check`. Raises UsageError if the target or the
    call is unusable.
    """
    options = CheckOptions(
        _names(start_methods) or START_METHODS,
        workers,
        full,
        _names(select),
        _names(ignore),
        fail_on,
        patience,
        jobs,
    )
    require_known_rules(options)
    subject = Target.of(target, batch_size, collate_fn)
    with open_lab(options.patience) as lab:
        report = Report(str(subject), describe_environment())
        gathering = Gathering(lab, subject, options, progress)
        try:
            gathering.gather()
        except KeyboardInterrupt:
            partial = conclude(replace(report, interrupted=True), gathering.runs(), options)
            raise Interrupted(partial) from None
    return conclude(report, gathering.runs(), options)
