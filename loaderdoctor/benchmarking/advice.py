"""Chooses the settings to advise, and names what limits the loader once it has them.

It runs in the supervisor. A point, or row, holds the figures of one combination of settings.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from loaderdoctor.benchmarking import statistics
from loaderdoctor.benchmarking.replay import Model, core_use
from loaderdoctor.benchmarking.statistics import per_batch, rate
from loaderdoctor.benchmarking.waiting import MeasuredWaits
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.frameworks import FRAMEWORKS, Framework
from loaderdoctor.model.points import TOLERANCE, Point, Settings
from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Recommendation
from loaderdoctor.model.words import counted, duration

_MOST_OF = 0.75
_SOME_OF = 0.1
_STEP_IS_FED = 0.1
"""A loop that waits for data less than this share of its time is limited by its step."""
_CLEARLY_SLOWER = 0.1
_MUCH_OF_AN_EPOCH = 0.3
_SEEN_IN_WORKERS = ("lock", "network", "affinity", "repeated-work", "shards")
"""The limits that are measured inside workers, so that noise in the rates does not touch them."""


def _is_justified(point: Point, points: Sequence[Point]) -> bool:
    """Whether the point has no thread limit, or beats the same settings without the limit."""
    unlimited = replace(point.settings, threads_limited=False)
    return not point.threads_limited or any(
        other.settings == unlimited and point.beats(other) for other in points
    )


def _best_in_replay(rows: list[Point], model: Model) -> list[Point]:
    """Of the rows with workers that measured near the fastest, those that replay as fastest.

    A short window can miss the slow batches by luck. The replay has all that were seen, and may
    choose among rows that the measurements could not tell apart.
    """
    best = max(map(rate, rows))
    near = [row for row in rows if row.workers and rate(row) >= best * (1 - 2 * TOLERANCE)]
    paces = [model.seconds_per_batch(row.workers, row.prefetch_factor) for row in near]
    goal = min(paces, default=0) * (1 + TOLERANCE)
    return [row for row, pace in zip(near, paces, strict=True) if pace <= goal]


def choose(points: Sequence[Point], model: Model | None, current: Point | None = None) -> Point:
    """The row to advise: the fewest workers, and then the plainest settings, that none beats.

    `current` is the user's own row, which stays unless another beats it or it is clearly slower.
    """
    unbeaten = [point for point in points if not any(other.beats(point) for other in points)]
    # Noise can leave a slow row unbeaten.
    fastest = max(map(rate, points))
    unbeaten = [point for point in unbeaten if rate(point) >= fastest * (1 - _CLEARLY_SLOWER)]
    if current and current in unbeaten:
        return current
    # Each of these filters is skipped if it would leave no row.
    rows = [point for point in unbeaten if not current or point.beats(current)] or unbeaten
    rows = [point for point in rows if _is_justified(point, points)] or rows
    if model and model.is_uneven and model.mostly_waits:
        rows = _best_in_replay(rows, model) or rows
    best = max(map(rate, rows))
    enough = [point for point in rows if rate(point) * (1 + TOLERANCE) >= best]
    plainest = min(enough, key=lambda point: point.settings)
    if current:  # Where pinning makes no difference, the user's choice stays.
        as_pinned_now = replace(plainest.settings, pin_memory=current.pin_memory)
        return next((point for point in enough if point.settings == as_pinned_now), plainest)
    return plainest


def _most_busy_workers(points: Sequence[Point]) -> int | None:
    """How many workers a stream has a share for, if some row had more than that."""
    windows = (window for point in points for window in point.windows if window.idle_workers)
    return max((window.settings.workers - window.idle_workers for window in windows), default=None)


def _bottleneck(
    point: Point,
    points: Sequence[Point],
    loader: LoaderFound,
    cores: float,
    waits: MeasuredWaits | None,
) -> tuple[str, str]:
    """The name of what limits `point`, and a sentence that explains it.

    The sentence holds no figure that the report lacks.
    """
    windows = point.windows
    pace = point.seconds_per_batch or 1
    ranks = max(1, len(point.rank_rates))
    fetch_times = statistics.fetch_seconds(windows)
    mean_fetch = sum(fetch_times) / len(fetch_times)
    main_cpu = per_batch(windows, "main_cpu_seconds")
    reading_cpu = per_batch(windows, "worker_cpu_seconds") if point.workers else main_cpu
    cores_used = sum(core_use(window, ranks) for window in windows) / len(windows)
    others_share = sum(window.other_cpu_share for window in windows) / len(windows)
    wait_share = point.wait_share or 0
    start_seconds = (point.first_batch_seconds or 0) if point.workers else 0
    if loader.batches and start_seconds > _MUCH_OF_AN_EPOCH * (
        start_seconds + loader.batches * pace
    ):
        return (
            "start-up",
            "The limit is start-up: much of each epoch goes on waiting for its first batch.",
        )
    if wait_share < _STEP_IS_FED:
        return (
            "step",
            f"The limit is the step: it waits for data only {wait_share:.0%} of the time.",
        )
    if per_batch(windows, "copy_seconds") > pace * wait_share / 2:
        return "transfer", "The limit is copying each batch to the device."
    if waits and (cause := waits.cause_of_a_flat_curve(cores)):
        return cause
    if main_cpu > _MOST_OF * pace * (wait_share or 1):
        doing = "receiving" if point.workers else "reading"
        return "main process", f"The limit is the main process, which is busy {doing} batches."
    if waits and (cause := waits.throttling(cores)):
        return cause
    # On a busy machine, even workers that mostly wait can fill what is left of the cores.
    mostly_waits = waits is not None and waits.waiting_share > _MOST_OF
    if cores_used > _MOST_OF * cores * (1 - others_share) and not mostly_waits:
        busy = "loading and other programs keep" if others_share > _SOME_OF else "loading keeps"
        return "cores", f"The limit is cores: {busy} them busy."
    if (with_shares := _most_busy_workers(points)) and point.workers >= with_shares:
        return "shards", (
            f"The limit is shards: only {counted(with_shares, 'worker')} got a share of the "
            "stream, and any more were idle. Cut the data into more shards."
        )
    if reading_cpu < mean_fetch / 2:
        unnamed = "storage", "The limit is waiting: reading mostly waits, without using the CPU."
        return (waits.longest_wait() if waits else None) or unnamed
    if any(other.workers > point.workers for other in points):
        return "workers", "Cores are free, yet more workers were no faster."
    return "workers", "Each worker is busy and cores are free, so more than were timed may help."


def _arguments(
    settings: Settings, current: Settings, persistent: bool, framework: Framework
) -> str:
    """The loader's arguments for `settings`, as source.

    A default is named only if it is a change.
    """
    words = [f"{framework.workers_argument}={settings.workers}"]
    prefetch_factors = {settings.prefetch_factor, current.prefetch_factor}
    if settings.workers and prefetch_factors != {Settings(0).prefetch_factor}:
        words.append(f"prefetch_factor={settings.prefetch_factor}")
    if persistent:
        words.append("persistent_workers=True")
    if settings.pin_memory or current.pin_memory:
        words.append(f"pin_memory={settings.pin_memory}")
    if settings.threads_limited:
        words.append("worker_init_fn=limit_threads")
    return ", ".join(words)


def recommend(
    points: Sequence[Point],
    current: Settings,
    loader: LoaderFound,
    model: Model | None,
    cores: float,
    waits: MeasuredWaits | None = None,
) -> Recommendation:
    """The advice: the chosen row's settings, whether workers should persist, and the reasons."""
    current_row = next((row for row in points if row.settings == current), None)
    point = choose(points, model, current_row)
    epoch_seconds = (loader.batches or math.inf) * (point.seconds_per_batch or 1)
    worth_keeping = (
        not loader.keeps_workers and statistics.restart_seconds(point) > TOLERANCE * epoch_seconds
    )
    framework = FRAMEWORKS[loader.framework]
    can_persist = bool(point.workers) and framework.has_loader_settings
    persistent = can_persist and (loader.persistent_workers or worth_keeping)
    bottleneck, explanation = _bottleneck(point, points, loader, cores, waits)
    cause = explanation if bottleneck in _SEEN_IN_WORKERS else ""
    if current_row and (current_row.wait_share or 0) < TOLERANCE:
        explanation = f"The loader is not your problem. {explanation}"
    elif point.workers == 0 and len(points) > 1:
        explanation = f"Use 0 workers: more were no faster. {explanation}"
    caveat = ""
    newly_persistent = persistent and not loader.persistent_workers
    if newly_persistent:
        caveat = (
            f"Persistent workers shorten the {duration(point.first_batch_seconds or 0)} until "
            "each epoch's first batch, but do not see later changes to the dataset."
        )
    return Recommendation(
        workers=point.workers,
        prefetch_factor=point.prefetch_factor if point.workers else None,
        persistent_workers=persistent,
        pin_memory=point.pin_memory,
        threads_limited=point.threads_limited,
        samples_per_second=rate(point),
        arguments=_arguments(point.settings, current, persistent, framework),
        gain=rate(point) / rate(current_row) if current_row else None,
        bottleneck=bottleneck,
        explanation=f"{explanation} {caveat}".strip(),
        caveat=f"{cause} {caveat}".strip(),
        keep=point is current_row and not newly_persistent,
    )


def keep_current(report: Report, loader: LoaderFound, explanation: str) -> Recommendation | None:
    """Advice to keep the present settings, in place of advice that is withdrawn.

    It is None if the present settings have no measured rate.
    """
    assert report.benchmark and report.recommended
    own = report.own_step
    current = report.benchmark.current
    row = report.current_point
    measured = row.samples_per_second if row else None
    if own and not measured:
        measured = 1000 * (own.batch_size or 1) / (own.milliseconds + own.wait_milliseconds)
    if not measured:
        return None
    framework = FRAMEWORKS[loader.framework]
    return Recommendation(
        workers=current.workers,
        prefetch_factor=current.prefetch_factor if current.workers else None,
        persistent_workers=loader.persistent_workers,
        pin_memory=current.pin_memory,
        threads_limited=False,
        samples_per_second=measured,
        arguments=_arguments(current, current, loader.persistent_workers, framework),
        gain=1.0,
        bottleneck=report.recommended.bottleneck,
        explanation=explanation,
        keep=True,
        instead_of=report.recommended.arguments,
    )
