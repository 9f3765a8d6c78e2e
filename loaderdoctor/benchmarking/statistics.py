"""Turns raw windows into the figures of one point, which is a row of the table.

It runs in the supervisor.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from loaderdoctor.model import averages
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.points import Point, Settings, Window, students_t

_BLOCKS_IN_WINDOW = 3
_HELPER_THREAD_SHARE = 0.05
_NEGLIGIBLE_SECONDS = 0.01


def _block_rates(window: Window) -> list[float]:
    """The samples a second in each third of a window.

    Single batches are too correlated to count as independent values, while stretches of whole
    rounds are not.
    """
    count = len(window.arrivals)
    blocks = min(_BLOCKS_IN_WINDOW, count)
    edges = [count * block // blocks for block in range(blocks + 1)]
    times = (0.0, *window.arrivals)
    return [
        sum(window.samples[start:end]) / max(times[end] - times[start], 1e-6)
        for start, end in zip(edges, edges[1:], strict=False)
    ]


def _half_width(windows: Sequence[Window]) -> float | None:
    """Half the width of the rate's 95% interval, or None if there is too little to tell."""
    rates = [rate for window in windows for rate in _block_rates(window)]
    if len(rates) < 2:
        return None
    t_value = students_t(len(rates))
    # Blocks of one window can agree while windows do not, so the interval spans both.
    drift = averages.pstdev(window.samples_per_second for window in windows)
    return max(t_value * averages.stdev(rates) / math.sqrt(len(rates)), drift)


def per_batch(windows: Sequence[Window], name: str) -> float:
    """The mean over all batches of a figure that windows hold for each batch."""
    total = sum(getattr(window, name) * window.batches for window in windows)
    return float(total / sum(window.batches for window in windows))


def fetch_seconds(windows: Sequence[Window]) -> list[float]:
    """The time that the reading process took over each batch of these windows."""
    return [seconds for window in windows for seconds in window.fetch_seconds]


def has_busy_threads(point: Point) -> bool:
    """Whether the workers' other threads take enough CPU time for a limit to be worth timing."""
    fetch = max(_NEGLIGIBLE_SECONDS, averages.fmean(fetch_seconds(point.windows)))
    return per_batch(point.windows, "helper_cpu_seconds") > _HELPER_THREAD_SHARE * fetch


def restart_seconds(point: Point) -> float:
    """What starting workers adds to each epoch, beyond the time that any first batch takes."""
    if not point.workers or point.first_batch_seconds is None:
        return 0.0
    return max(0.0, point.first_batch_seconds - averages.fmean(fetch_seconds(point.windows)))


def with_epoch(point: Point, batches: int | None, *, persistent: bool) -> Point:
    """The point with the minutes that an epoch of `batches` would take, if that is known."""
    if not batches or point.seconds_per_batch is None:
        return point
    seconds = batches * point.seconds_per_batch + (0.0 if persistent else restart_seconds(point))
    return replace(point, epoch_minutes=seconds / 60)


def summarise(settings: Settings, windows: Sequence[Window], loader: LoaderFound) -> Point:
    """The point that sums up all the windows of these settings, over all ranks."""
    by_rank = defaultdict(list)
    for window in windows:
        by_rank[window.rank].append(window)
    ranks = list(by_rank.values())
    rates = [
        sum(sum(window.samples) for window in rank_windows)
        / sum(window.seconds for window in rank_windows)
        for rank_windows in ranks
    ]
    paces = [
        sum(window.seconds for window in rank_windows)
        / sum(window.batches for window in rank_windows)
        for rank_windows in ranks
    ]
    widths = [_half_width(rank_windows) for rank_windows in ranks]
    width = sum(filter(None, widths))
    step = per_batch(windows, "step_seconds")
    disk = [
        window.disk_bytes / window.seconds for window in windows if window.disk_bytes is not None
    ]
    total = sum(rates)
    point = Point(
        **vars(settings),
        samples_per_second=total,
        interval=None if None in widths else (max(0.0, total - width), total + width),
        seconds_per_batch=max(paces),  # Ranks keep step with the slowest.
        wait_share=max(0.0, 1 - step / max(paces)),
        first_batch_seconds=averages.median(window.first_batch_seconds for window in windows),
        memory_bytes=sum(
            max(window.memory_bytes for window in rank_windows) for rank_windows in ranks
        ),
        disk_bytes_per_second=averages.fmean(disk) * len(ranks) if disk else None,
        rank_rates=tuple(rates) if len(ranks) > 1 else (),
        windows=tuple(windows),
    )
    return with_epoch(point, loader.batches, persistent=loader.persistent_workers)


def rate(point: Point) -> float:
    """The point's samples a second, or 0 if it failed."""
    return point.samples_per_second or 0.0


def uncertainty(point: Point) -> float:
    """Half the interval, as a share of the rate."""
    return (point.interval[1] - rate(point)) / rate(point) if point.interval else math.inf
