"""The geometry of the throughput curve, which the HTML template draws as inline SVG.

Across is in percent and down is in pixels, so that labels keep their size at any width. It runs in
the supervisor.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from loaderdoctor.model.points import Point
from loaderdoctor.model.report import Report
from loaderdoctor.render import figures

HEIGHT = 250
TOP = 26
BOTTOM = 206
_VARIANT_SHIFT = 2
"""How far a variant's dot is moved to the right, so that it does not hide the usual one."""
_TICKS = 5
_HEADROOM = 1.04
_HIGHEST_INTERVAL = 1.25
"""The chart makes room for an interval up to this multiple of its rate."""


@dataclass(frozen=True)
class Dot:
    """One measured point of the chart, with its interval."""

    x: float
    y: float
    low: float
    high: float
    recommended: bool
    variation: str


@dataclass(frozen=True)
class Chart:
    """The positions of all that the throughput chart draws."""

    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    step_limit: float | None
    """The height at which the step would never wait."""

    @property
    def segments(self) -> list[tuple[Dot, Dot]]:
        """The pairs of dots that the curve joins. Variants are not on it."""
        return list(pairwise(dot for dot in self.dots if not dot.variation))


def _tick_size(top: float) -> float:
    """The smallest round step between ticks with which a few ticks reach `top`."""
    magnitude = 10.0 ** math.floor(math.log10(top / _TICKS))
    return next(magnitude * step for step in (1, 2, 5, 10) if magnitude * step * _TICKS >= top)


def _upper(point: Point) -> float:
    """The highest rate that the chart must have room for, to show this point."""
    rate = point.samples_per_second or 0
    return min(point.interval[1], _HIGHEST_INTERVAL * rate) if point.interval else rate


def _step_limit(point: Point) -> float | None:
    """The rate at which the step would never wait, if it is fed over half of the time."""
    if point.wait_share is None:
        return None
    fed_share = 1 - point.wait_share
    return (point.samples_per_second or 0) / fed_share if fed_share > 0.5 else None


def chart_of(report: Report) -> Chart | None:
    """The chart of a report's measured points, or None if it has none."""
    points = [point for point in report.all_points if point.samples_per_second]
    if not points:
        return None
    best = max(points, key=_upper)
    limit = _step_limit(best)
    top = max(_upper(best), limit or 0) * _HEADROOM
    tick = _tick_size(top)
    ticks = math.ceil(top / tick)
    counts = sorted({point.workers for point in points})

    def x(workers: int) -> float:
        return round((counts.index(workers) + 0.5) * 100 / len(counts), 1)

    def y(rate: float) -> float:
        return round(BOTTOM - min(1, rate / (ticks * tick)) * (BOTTOM - TOP), 1)

    dots = []
    for point in points:
        rate = point.samples_per_second or 0
        variation = figures.variation(point, report)
        low, high = point.interval or (rate, rate)
        chosen = figures.is_recommended(point, report.recommended)
        across = x(point.workers)
        if variation:
            across += _VARIANT_SHIFT
        dots.append(Dot(across, y(rate), y(low), y(high), chosen, variation))
    return Chart(
        dots=dots,
        x_ticks=[(x(count), str(count)) for count in counts],
        y_ticks=[(y(number * tick), f"{number * tick:,.10g}") for number in range(ticks + 1)],
        step_limit=y(limit) if limit else None,
    )
