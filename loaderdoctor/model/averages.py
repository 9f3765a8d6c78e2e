"""Means, medians and deviations. Any process may use them.

We do not import Python's `statistics`. Many projects have a statistics.py of their own, and inside
their command only one of the two can have that name.
"""

import math
from collections.abc import Iterable


def fmean(values: Iterable[float]) -> float:
    numbers = list(values)
    return math.fsum(numbers) / len(numbers)


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(fmean(map(math.log, values)))


def median_low(values: Iterable[float]) -> float:
    """The middle value, or the lower of the two in the middle."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2


def _sum_of_squares(numbers: list[float]) -> float:
    mean = fmean(numbers)
    return math.fsum((number - mean) ** 2 for number in numbers)


def stdev(values: Iterable[float]) -> float:
    """The standard deviation of a sample."""
    numbers = list(values)
    return math.sqrt(_sum_of_squares(numbers) / (len(numbers) - 1))


def pstdev(values: Iterable[float]) -> float:
    """The standard deviation of a whole population."""
    numbers = list(values)
    return math.sqrt(_sum_of_squares(numbers) / len(numbers))
