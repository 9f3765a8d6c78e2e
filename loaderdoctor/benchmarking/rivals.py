"""Which rows of a sweep noise still leaves in doubt. It runs in the supervisor."""

import math

from loaderdoctor.benchmarking.advice import choose
from loaderdoctor.benchmarking.measuring import Measurements
from loaderdoctor.benchmarking.statistics import rate, uncertainty
from loaderdoctor.model.points import FEWEST_PAIRS, TOLERANCE, Point, Settings

PRECISE = 0.025
"""A rate whose uncertainty is under this share of it needs no more windows."""
SETTLED = 0.1
"""A rate whose uncertainty is under this share of it is known well enough to advise on."""
_HOPELESS = 0.6
"""A row with at most this share of the chosen row's rate is too slow to have been only unlucky."""


def best_and_rivals(data: Measurements, current_settings: Settings) -> tuple[Point, list[Point]]:
    """The best row so far, and the rows that more data could put in its place."""
    points = data.good_points()
    chosen = choose(points, data.model())

    def is_rival(other: Point) -> bool:
        """Whether noise leaves it open if `other` should take the chosen row's place."""
        plainer, larger = sorted((chosen, other), key=lambda point: point.settings)
        noise = math.hypot(uncertainty(chosen), uncertainty(other))
        lead = rate(larger) / rate(plainer) - 1
        is_unclear = abs(lead - TOLERANCE) < noise or uncertainty(other) > SETTLED * 3
        return is_unclear and noise > PRECISE

    def may_have_been_unlucky(other: Point) -> bool:
        """Whether `other` is not far behind, and has shared few turns with the chosen row.

        Load comes and goes, so one window may be slow throughout, with a narrow interval.
        """
        is_paired = len(chosen.gains_over(other)) >= FEWEST_PAIRS
        return not is_paired and rate(other) > _HOPELESS * rate(chosen)

    is_busy = data.is_machine_busy
    rivals = [
        other
        for other in points
        if other is not chosen and (is_rival(other) or (is_busy and may_have_been_unlucky(other)))
    ]
    current = next((point for point in points if point.settings == current_settings), chosen)
    if (
        current not in (chosen, *rivals)
        and rate(chosen) > rate(current) * (1 + TOLERANCE)
        and not chosen.beats(current)
    ):
        rivals.append(current)
    return chosen, rivals
