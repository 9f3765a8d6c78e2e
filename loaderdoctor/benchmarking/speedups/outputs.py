"""How the batches of a changed pipeline compare with the original ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from loaderdoctor.objects import arrays
from loaderdoctor.objects.fields import checksum, leaves

_ROUNDING = 1e-5
_CLOSE = 0.03
"""The mean difference of two images, as a share of the range of their values."""
_SAME_DETAIL = 0.15
"""A blur or noise that acts at another scale moves few values far, but changes the detail."""
_SMALLEST_IMAGE = 16


class Comparison(NamedTuple):
    output: str
    sentence: str


def _is_image(value: Any) -> bool:
    sides = sorted(arrays.shape_of(value))[-2:] if arrays.is_readable(value) else []
    return len(sides) == 2 and len(arrays.shape_of(value)) > 2 and sides[0] >= _SMALLEST_IMAGE


def _difference(old: Any, new: Any) -> tuple[float, float, float]:
    """Between them, and between neighbours in each, as shares of the range."""
    import numpy

    old, new = (numpy.asarray(one).astype("float32") for one in (old, new))
    span, axis = float(old.max() - old.min()) or 1.0, int(numpy.argmax(old.shape))
    before, after = (float(abs(numpy.diff(one, axis=axis)).mean()) / span for one in (old, new))
    return float(abs(old - new).mean()) / span, before, after


def compare(original: Sequence[Any], changed: Sequence[Any]) -> Comparison | None:
    """None if anything but the pixels differs, such as a shape or a label."""
    differences = []
    for old_batch, new_batch in zip(original, changed, strict=True):
        old, new = dict(leaves(old_batch)), dict(leaves(new_batch))
        if old.keys() != new.keys():
            return None
        for before, after in zip(old.values(), map(new.get, old), strict=True):
            kinds = [(type(one), getattr(one, "dtype", None)) for one in (before, after)]
            if kinds[0] != kinds[1] or (known := checksum(before)) is None:
                return None
            if known == checksum(after):
                continue
            if not _is_image(before) or arrays.shape_of(before) != arrays.shape_of(after):
                return None
            differences.append(_difference(before, after))
    if not differences:
        return Comparison("identical", "The batches are identical.")
    mean, detail, new_detail = (
        sum(one) / len(differences) for one in zip(*differences, strict=True)
    )
    if mean <= _ROUNDING:
        return Comparison("close", "The batches differ only by rounding.")
    amount = f"pixels differ by {max(mean, 0.001):.1%} of their range on average"
    if mean <= _CLOSE and math.isclose(detail, new_detail, rel_tol=_SAME_DETAIL, abs_tol=1e-3):
        return Comparison("close", f"The output changes slightly: {amount}.")
    return Comparison("different", f"The output changes: {amount}.")
