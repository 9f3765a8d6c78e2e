"""The only place that joins targets, probes, rules and reports."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.options import (
    DEFAULT_BUDGET,
    DEFAULT_PATIENCE,
    START_METHODS,
    WORKER_METHODS,
    BenchOptions,
    CheckOptions,
)
from loaderdoctor.model.report import Report
from loaderdoctor.probe.bench.task import BenchTask
from loaderdoctor.probe.runtime.session import Plan
from loaderdoctor.probe.supervisor.checking import Gathering
from loaderdoctor.probe.supervisor.lab import open_lab
from loaderdoctor.probe.supervisor.rig import Rig
from loaderdoctor.rules.verdicts import conclude, require_known_rules
from loaderdoctor.targets.spec import parse_spec
from loaderdoctor.targets.target import Target
from loaderdoctor.throughput.benchmark import add_benchmark
from loaderdoctor.throughput.measuring import Abandoned, Measurements
from loaderdoctor.throughput.sweep import Sweep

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


def _bench(
    report: Report | None,
    subject: Target,
    step: str | None,
    options: BenchOptions,
    progress: Callable[[str], None],
) -> Report:
    step_spec = parse_spec(step) if step else None
    task = BenchTask(options.start_method, options.device, step_spec, options.step_ms)
    described = str(step_spec or "") or (
        f"a {options.step_ms:g} ms step" if options.step_ms else ""
    )
    with open_lab(options.patience) as lab:
        report = report or Report(str(subject), describe_environment())
        rig = Rig(lab, Plan(subject, task, options.start_method), progress)
        if rig.loader.shape == "transform":
            raise UsageError("A lone transform cannot be timed. Name a dataset that uses it.")
        sweep, problem = Sweep(Measurements(rig, options.budget), options.workers), None
        try:
            sweep.run()
        except Abandoned as error:
            problem = str(error)
        except KeyboardInterrupt:
            report = replace(report, interrupted=True)
            raise Interrupted(add_benchmark(report, sweep, options, described, None)) from None
    return add_benchmark(report, sweep, options, described, problem)


def bench(
    target: str,
    *,
    workers: int | Iterable[int] | None = None,
    step: str | None = None,
    step_ms: float | None = None,
    device: str = "auto",
    budget: float = DEFAULT_BUDGET,
    gpus: int | None = None,
    start_method: str | None = None,
    batch_size: int | None = None,
    collate_fn: str | None = None,
    patience: float = DEFAULT_PATIENCE,
    progress: Callable[[str], None] = _silently,
) -> Report:
    """Measure `target`'s throughput against the number of workers, and recommend settings.

    The arguments are the flags of `loaderdoctor bench`.
    """
    counts = (workers,) if isinstance(workers, int) else tuple(workers or ())
    options = BenchOptions(counts, step_ms, device, budget, gpus, start_method, patience)
    return _bench(None, Target.of(target, batch_size, collate_fn), step, options, progress)


def _working_method(report: Report) -> str | None:
    """The one that the user's code would use, if it works, and otherwise the first that does."""
    preferred = report.loaders[0].pinned_method or report.environment.default_start_method
    verdicts = report.loaders[0].start_methods
    return next((m for m in (preferred, *WORKER_METHODS) if verdicts[m] in ("ok", "warn")), None)


def diagnose(
    target: str,
    *,
    start_methods: Names = None,
    full: bool = False,
    select: Names = None,
    ignore: Names = None,
    fail_on: str = "error",
    jobs: int | None = None,
    workers: int | Iterable[int] | None = None,
    step: str | None = None,
    step_ms: float | None = None,
    device: str = "auto",
    budget: float = DEFAULT_BUDGET,
    gpus: int | None = None,
    batch_size: int | None = None,
    collate_fn: str | None = None,
    patience: float = DEFAULT_PATIENCE,
    progress: Callable[[str], None] = _silently,
) -> Report:
    """`check`, then `bench` under a start method that works. `workers` is for the benchmark."""
    counts = (workers,) if isinstance(workers, int) else tuple(workers or ())
    options = BenchOptions(counts, step_ms, device, budget, gpus, None, patience)
    report = check(
        target,
        start_methods=start_methods,
        batch_size=batch_size,
        collate_fn=collate_fn,
        full=full,
        select=select,
        ignore=ignore,
        fail_on=fail_on,
        patience=patience,
        jobs=jobs,
        progress=progress,
    )
    method = _working_method(report)
    if method is None or report.loaders[0].shape == "transform":
        why = "a lone transform cannot be timed" if method else "no start method works yet"
        return replace(report, not_checked=(*report.not_checked, f"throughput, as {why}."))
    subject = Target.of(target, batch_size, collate_fn)
    return _bench(report, subject, step, replace(options, start_method=method), progress)
