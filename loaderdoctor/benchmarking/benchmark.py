"""Adds a finished or interrupted sweep to the report. It runs in the supervisor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from loaderdoctor.benchmarking import statistics
from loaderdoctor.benchmarking.advice import recommend
from loaderdoctor.benchmarking.forecast import Forecaster
from loaderdoctor.benchmarking.runner import Cause
from loaderdoctor.benchmarking.speedups.trials import Trials
from loaderdoctor.benchmarking.sweep import Sweep
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.options import BenchOptions
from loaderdoctor.model.points import Point, Settings
from loaderdoctor.model.report import Finding, Report
from loaderdoctor.model.throughput import Benchmark, Recommendation, Stage
from loaderdoctor.model.words import counted
from loaderdoctor.rules import thread_oversubscription

_TOO_UNCERTAIN = 0.15
"""The most that a leading rate may be uncertain by, as a share of it."""
_BUSY_MACHINE = 0.25
"""The largest share of the cores that other programs may use."""
_NOTABLE_TRANSFER = 0.1
"""A share of the time for each batch."""
_MORE_TIME = f"Raise {Argument.BUDGET}."


def noise_in(points: Sequence[Point], advice: Recommendation, current: Settings) -> str | None:
    """A sentence on why the measurements are too noisy to decide, or None if they are not."""
    windows = [window for point in points for window in point.windows]
    others = sum(window.other_cpu_share for window in windows) / len(windows)
    if others > _BUSY_MACHINE:
        return (
            f"Too noisy to tell: other programs used {others:.0%} of the cores meanwhile. "
            "Run it again when the machine is idle."
        )
    advised = [point for point in points if statistics.rate(point) == advice.samples_per_second]
    spread = max(map(statistics.uncertainty, [max(points, key=statistics.rate), *advised]))
    if spread == float("inf"):
        return f"Too few batches to tell settings apart. {_MORE_TIME}"
    if spread > _TOO_UNCERTAIN:
        return f"Too noisy to tell: a leading rate is uncertain by {spread:.0%}. {_MORE_TIME}"
    for row in points:
        is_overruled = row.settings == current and row not in advised
        if is_overruled and not any(point.beats(row) for point in points):
            return f"Too noisy to tell whether your own settings are slower. {_MORE_TIME}"
    return None


def _transfer_matters(stages: Sequence[Stage]) -> bool:
    transfer = sum(stage.seconds for stage in stages if stage.name == "transfer")
    return transfer > _NOTABLE_TRANSFER * sum(stage.seconds for stage in stages)


def _caveats(sweep: Sweep, points: Sequence[Point]) -> Iterator[str]:
    """Yield a note for each way in which the measurements may be unlike real training."""
    loader = sweep.data.runner.loader
    yield from loader.remarks
    if loader.own_class:
        yield (
            f"{loader.own_class}'s own code is not run. A stock DataLoader with its dataset, "
            "sampler and collate_fn stands in for it."
        )
    gpus = sweep.data.runner.ready.gpus
    ranks = sweep.data.runner.ranks
    if 0 < gpus < ranks:
        yield f"The {ranks} ranks shared {counted(gpus, 'GPU')}, which slows their steps."
    windows = [window for point in points for window in point.windows]
    if not all(window.steady for window in windows):
        yield f"Some windows ended before the queues had settled, so they are rough. {_MORE_TIME}"
    if any(window.reread for window in windows):
        is_stream = loader.shape == "stream"
        why = "Each window starts the stream again" if is_stream else "The epoch is short"
        yield f"{why}, so samples were read repeatedly and may have come from the page cache."
    if sweep.data.runner.ready.is_transfer_slowed and _transfer_matters(sweep.data.stages):
        yield (
            "Workers send tensors more slowly here than in training, as loaderdoctor checks each "
            "new file on this machine to keep yours safe. Rows with workers may be too low."
        )
    if sweep.can_pin and not sweep.base.pin_memory:
        yield "Batches were not pinned, as they hold tensors that are on the GPU already."
    if loader.batch_size is None and windows:
        size = sum(windows[0].samples) / windows[0].batches
        yield f"The loader has no batch_size; its batches were found to hold {size:.3g} samples."
    if sweep.data.has_failures:
        yield f"{Argument.CHECK} explains the rows that failed."


def thread_findings(points: Sequence[Point], method: str) -> Iterator[Finding]:
    """Yield a finding for each row with a thread limit that beats the same row without it."""
    by_settings = {point.settings: point for point in points}
    for limited in (point for point in points if point.threads_limited):
        unlimited = by_settings.get(replace(limited.settings, threads_limited=False))
        if unlimited and limited.beats(unlimited):
            yield thread_oversubscription.finding(limited, unlimited, method)


def _with_forecast(
    benchmark: Benchmark,
    forecaster: Forecaster,
    sweep: Sweep,
    advice: Recommendation,
    most_gpus: int,
) -> Benchmark:
    return replace(
        benchmark,
        forecast=forecaster.by_gpus(most_gpus, advice, fixed=len(sweep.counts) == 1),
        predicted=forecaster.by_workers(sweep.base.prefetch_factor),
    )


def add_benchmark(
    report: Report, sweep: Sweep, options: BenchOptions, step: str, problem: str | None
) -> Report:
    """The report with the sweep's rows, advice, forecast and findings.

    `step` describes the training step, and `problem` says why the sweep could not finish.
    """
    data = sweep.data
    runner = data.runner
    good = data.good_points()
    model = data.model()
    advice = None
    if good:
        advice = recommend(good, sweep.current, runner.loader, model, data.cores, data.waits)
    noise = noise_in(good, advice, sweep.current) if advice else None
    noise_notes = [noise] if noise else []
    # The table's epochs are those that the advice would give.
    persistent = (
        advice.persistent_workers if advice and advice.workers else runner.loader.persistent_workers
    )
    points = [
        statistics.with_epoch(point, runner.loader.batches, persistent=persistent)
        for point in data.points()
    ]
    on_curve = [point for point in points if point.settings == sweep.at(point.workers)]
    if not good and not problem and not report.interrupted:
        next_step = f"Raise {Argument.BUDGET}, or lower {Argument.BATCH_SIZE}."
        if data.has_failures:
            next_step = f"Run {Argument.CHECK}."
        elif {failure.cause for failure in data.failures.values()} == {Cause.NOT_RUN}:
            next_step = "Each row says why."
        problem = f"No batches could be timed. {next_step}"
    benchmark = Benchmark(
        loader=runner.loader.name,
        start_method=runner.ready.start_method,
        device=runner.ready.device or "cpu",
        simulated=runner.ready.device is None,
        step=step,
        step_ms=options.step_ms,
        current=sweep.current,
        seconds=data.spent,
        batch_size=runner.loader.batch_size,
        samples=runner.loader.samples,
        variants=tuple(point for point in points if point not in on_curve),
        stages=data.stages,
        unmoved=data.unmoved,
        noisy=noise is not None,
        notes=(*noise_notes, *_caveats(sweep, good)),
        problem=problem,
        node=options.node,
        epochs_persistent=persistent,
        framework=runner.loader.framework,
        waits=data.waits.waits() if data.waits else (),
        waits_workers=data.waits.workers if data.waits else 0,
    )
    if options.gpus and model and advice:
        batches = runner.loader.batches
        forecaster = Forecaster(
            model=model,
            environment=report.environment,
            gpus_here=runner.ready.gpus or None,
            batches=None if batches is None else batches * runner.ranks,
            node=options.node,
            ranks=runner.ranks,
        )
        benchmark = _with_forecast(benchmark, forecaster, sweep, advice, options.gpus)
    elif options.gpus:
        note = "There is no forecast, since no run with workers was timed."
        benchmark = replace(benchmark, notes=(*benchmark.notes, note))
    findings = (*report.findings, *thread_findings(good, runner.ready.start_method))
    return replace(
        report, findings=findings, points=tuple(on_curve), recommended=advice, benchmark=benchmark
    )


def add_speedups(report: Report, trials: Trials) -> Report:
    """The report with the slowest lines and the speed-ups, the largest gain first."""
    assert report.benchmark
    outcome = trials.outcome
    return replace(
        report,
        hot_lines=outcome.hot_lines,
        speedups=tuple(sorted(outcome.speedups, key=lambda speedup: -speedup.gain)),
        benchmark=replace(
            report.benchmark, speedup_notes=tuple(outcome.notes), video=outcome.video
        ),
        not_checked=(*report.not_checked, *trials.runner.own_errors),
    )
