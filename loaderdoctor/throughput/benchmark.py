"""From a finished or interrupted sweep to its part of the report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from loaderdoctor.model.options import BenchOptions
from loaderdoctor.model.report import Finding, Report
from loaderdoctor.model.throughput import Benchmark, Point
from loaderdoctor.model.words import counted
from loaderdoctor.rules import thread_oversubscription
from loaderdoctor.throughput import statistics
from loaderdoctor.throughput.advice import TOLERANCE, recommend
from loaderdoctor.throughput.forecast import Forecaster
from loaderdoctor.throughput.sweep import Sweep

_TOO_UNCERTAIN = 0.15
_BUSY_MACHINE = 0.25


def _noise(points: Sequence[Point], ranks: int) -> str | None:
    windows = [window for point in points for window in point.windows]
    others = sum(window.other_cpu_share for window in windows) / len(windows)
    if others > _BUSY_MACHINE and ranks == 1:  # To one rank, the others look like strangers.
        return f"Too noisy to tell: other programs used {others:.0%} of the cores meanwhile."
    spread = statistics.uncertainty(max(points, key=statistics.rate))
    if spread == float("inf"):
        return "Too few batches to tell settings apart. Raise --budget."
    if spread > _TOO_UNCERTAIN:
        return f"Too noisy to tell: the best rate is uncertain by {spread:.0%}. Raise --budget."
    return None


def _caveats(sweep: Sweep, points: Sequence[Point]) -> Iterator[str]:
    loader = sweep.data.rig.loader
    yield from loader.remarks
    if 0 < (gpus := sweep.data.rig.ready.gpus) < (ranks := sweep.data.rig.ranks):
        yield f"The {ranks} ranks shared {counted(gpus, 'GPU')}, which slows their steps."
    windows = [window for point in points for window in point.windows]
    if not all(window.steady for window in windows):
        yield "Some windows ended before the queues had settled, so they are rough. Raise --budget."
    if any(window.reread for window in windows):
        why = (
            "Each window starts the stream again"
            if loader.shape == "stream"
            else "The epoch is short"
        )
        yield f"{why}, so samples were read repeatedly and may have come from the page cache."
    if loader.batch_size is None and windows:
        size = sum(windows[0].samples) / windows[0].batches
        yield f"The loader has no batch_size; its batches were found to hold {size:.3g} samples."
    if any(
        point.problem and not point.problem.startswith(("not run", "too slow"))
        for point in sweep.data.points()
    ):
        yield "`loaderdoctor check` explains the rows that failed."


def thread_findings(points: Sequence[Point], method: str) -> Iterator[Finding]:
    by_settings = {point.settings: point for point in points}
    for limited in (point for point in points if point.threads_limited):
        free = by_settings.get(replace(limited.settings, threads_limited=False))
        if free and statistics.clearly_faster(limited, free, TOLERANCE):
            yield thread_oversubscription.finding(limited, free, method)


def add_benchmark(
    report: Report, sweep: Sweep, options: BenchOptions, step: str, problem: str | None
) -> Report:
    data, rig = sweep.data, sweep.data.rig
    good, model = data.good_points(), data.model()
    points = data.points()
    on_curve = [point for point in points if point.settings == sweep.at(point.workers)]
    if not good and not problem and not report.interrupted:
        slow = any(str(point.problem).startswith("too slow") for point in points)
        problem = "No batches could be timed. " + (
            "Raise --budget, or lower --batch-size." if slow else "Run `loaderdoctor check`."
        )
    noise = _noise(good, rig.ranks) if good else None
    advice = recommend(good, sweep.current, rig.loader, model, data.cores) if good else None
    benchmark = Benchmark(
        loader=rig.loader.name,
        start_method=rig.ready.start_method,
        device=rig.ready.device or "cpu",
        simulated=rig.ready.device is None,
        step=step,
        current=sweep.current,
        seconds=data.spent,
        batch_size=rig.loader.batch_size,
        samples=rig.loader.samples,
        variants=tuple(point for point in points if point not in on_curve),
        stages=data.stages,
        unmoved=data.unmoved,
        noisy=noise is not None,
        notes=(*filter(None, [noise]), *_caveats(sweep, good)),
        problem=problem,
    )
    if options.gpus and model and advice:
        batches = rig.loader.batches and rig.loader.batches * rig.ranks
        forecaster = Forecaster(model, report.environment, rig.ready.gpus or None, batches)
        benchmark = replace(
            benchmark,
            forecast=forecaster.by_gpus(options.gpus, advice, fixed=bool(options.workers)),
            predicted=forecaster.by_workers(sweep.base.prefetch_factor),
        )
    elif options.gpus:
        note = "There is no forecast, since no run with workers was timed."
        benchmark = replace(benchmark, notes=(*benchmark.notes, note))
    findings = (*report.findings, *thread_findings(good, rig.ready.start_method))
    return replace(
        report, findings=findings, points=tuple(on_curve), recommended=advice, benchmark=benchmark
    )
