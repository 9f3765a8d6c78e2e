"""Shared by the rules about samples that an epoch repeats or drops."""

from loaderdoctor.model.evidence import Run
from loaderdoctor.model.harms import CursorCompared, EpochCompared


def tally(compared: EpochCompared, run: Run) -> str:
    if not compared.whole:
        return f"Of the first {compared.samples:,} samples, {compared.duplicates:,} were repeats."
    instead = f" instead of {compared.expected:,}" * (compared.samples != compared.expected)
    return (
        f"With {run.launched.workers} workers an epoch has {compared.samples:,} samples{instead}: "
        f"{compared.duplicates:,} repeated and {compared.missing:,} missing."
    )


def is_about_samples(compared: EpochCompared) -> bool:
    """One field of many that repeats is a schedule or a counter, and not the sample itself."""
    if not isinstance(compared, CursorCompared):
        return True
    repeating = sum(lost >= max(2, compared.samples / 4) for lost in compared.lost_by_field)
    return 2 * repeating >= len(compared.lost_by_field)
