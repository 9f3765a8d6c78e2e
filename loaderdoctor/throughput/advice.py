"""The settings to use, and what limits the loader once it has them."""

from collections.abc import Sequence
from dataclasses import replace

from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.throughput import Point, Recommendation, Settings
from loaderdoctor.model.words import duration
from loaderdoctor.throughput import statistics
from loaderdoctor.throughput.replay import Model, core_use
from loaderdoctor.throughput.statistics import per_batch, rate

TOLERANCE = 0.05
_MOST_OF = 0.75
_STEP_IS_FED = 0.1
_MUCH_OF_AN_EPOCH = 0.3


def _speed(point: Point, loader: LoaderFound, *, persistent: bool = True) -> float:
    """In batches a second, over a whole epoch where its length is known."""
    if loader.batches:
        return loader.batches / statistics.epoch_seconds(
            point, loader.batches, persistent=persistent
        )
    return 1 / (point.seconds_per_batch or 1)


def _is_justified(point: Point, points: Sequence[Point]) -> bool:
    """A thread limit is advised only if it measurably beats going without."""
    plain = {one.settings: one for one in points}
    if point.threads_limited:
        other = plain.get(replace(point.settings, threads_limited=False))
        return other is not None and statistics.clearly_faster(point, other, TOLERANCE)
    return True


def choose(points: Sequence[Point], loader: LoaderFound, model: Model | None) -> Point:
    """The fewest workers, and then the plainest settings, within 5% of the best."""
    points = [point for point in points if _is_justified(point, points)]
    if model and model.is_uneven and model.mostly_waits:
        # A short window can miss the slow batches by luck. The replay has all that were seen.
        paces = {
            point.settings: model.seconds_per_batch(point.workers, point.prefetch_factor)
            for point in points
            if point.workers
        }
        goal = min(paces.values(), default=0) * (1 + TOLERANCE)
        points = [point for point in points if paces.get(point.settings, 0) <= goal]
    best = max(_speed(point, loader) for point in points)
    enough = [point for point in points if _speed(point, loader) >= best * (1 - TOLERANCE)]
    return min(enough, key=lambda point: point.settings)


def _bottleneck(point: Point, loader: LoaderFound, cores: float) -> tuple[str, str]:
    windows, pace = point.windows, point.seconds_per_batch or 1
    ranks = max(1, len(point.rank_rates))
    fetch = sum(times := statistics.fetch_seconds(windows)) / len(times)
    main = per_batch(windows, "main_cpu_seconds")
    cpu = per_batch(windows, "worker_cpu_seconds") if point.workers else main
    used = sum(core_use(window, ranks) for window in windows) / len(windows)
    free = cores * (1 - sum(window.other_cpu_share for window in windows) / len(windows))
    epoch = loader.batches and statistics.epoch_seconds(point, loader.batches, persistent=False)
    start = statistics.restart_seconds(point) + (fetch if point.workers else 0)
    if epoch and start > _MUCH_OF_AN_EPOCH * epoch:
        return "start-up", f"the first batch takes {duration(start)} of a {duration(epoch)} epoch"
    if (point.wait_share or 0) < _STEP_IS_FED:
        return "step", f"it waits for data only {point.wait_share:.0%} of the time"
    if (copy := per_batch(windows, "copy_seconds")) > pace * (point.wait_share or 0) / 2:
        return "transfer", f"copying each batch to the device takes {duration(copy)}"
    if main > _MOST_OF * pace * (point.wait_share or 1):
        doing = "receive" if point.workers else "read"
        return "main process", f"it needs {duration(main)} to {doing} each batch"
    if used > _MOST_OF * free:
        return "cores", f"loading keeps {used:.1f} of {cores:g} cores busy"
    if cpu < fetch / 2:
        return "storage", f"reading waits {1 - cpu / fetch:.0%} of the time, without using the CPU"
    return "workers", "each is busy and cores are free, so more than were timed may help"


def _arguments(settings: Settings, persistent: bool) -> str:
    words = [f"num_workers={settings.workers}"]
    if settings.workers and settings.prefetch_factor != Settings(0).prefetch_factor:
        words.append(f"prefetch_factor={settings.prefetch_factor}")
    words += ["persistent_workers=True"] * persistent + ["pin_memory=True"] * settings.pin_memory
    return ", ".join(words + ["worker_init_fn=limit_threads"] * settings.threads_limited)


def recommend(
    points: Sequence[Point],
    current: Settings,
    loader: LoaderFound,
    model: Model | None,
    cores: float,
) -> Recommendation:
    point = choose(points, loader, model)
    speed = _speed(point, loader)
    worth_keeping = speed > _speed(point, loader, persistent=False) * (1 + TOLERANCE)
    persistent = bool(point.workers) and (loader.persistent_workers or worth_keeping)
    now = next((one for one in points if one.settings == current), None)
    gain = None
    if now:
        before = _speed(now, loader, persistent=loader.persistent_workers)
        gain = _speed(point, loader, persistent=persistent) / before
    bottleneck, evidence = _bottleneck(point, loader, cores)
    limit = {"step": "the step", "main process": "the main process", "workers": "the worker count"}
    explanation = f"The limit is {limit.get(bottleneck, bottleneck)}: {evidence}."
    if now and (now.wait_share or 0) < TOLERANCE:
        explanation = f"The loader is not your problem. {explanation}"
    elif point.workers == 0 and len(points) > 1:
        explanation = f"Use 0 workers: more were no faster. {explanation}"
    return Recommendation(
        workers=point.workers,
        prefetch_factor=point.prefetch_factor if point.workers else None,
        persistent_workers=persistent,
        pin_memory=point.pin_memory,
        threads_limited=point.threads_limited,
        samples_per_second=rate(point),
        arguments=_arguments(point.settings, persistent),
        gain=gain,
        bottleneck=bottleneck,
        explanation=explanation,
    )
