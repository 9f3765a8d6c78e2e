"""Shared by the rules about samples that an epoch repeats or drops. It runs in the supervisor."""

from loaderdoctor.model.harms import CursorCompared, EpochCompared
from loaderdoctor.model.runs import Run
from loaderdoctor.model.words import counted


def tally(compared: EpochCompared, run: Run) -> str:
    """A sentence on how many samples the workers repeated and missed."""
    read = counted(compared.samples, run.unit)
    if not compared.whole:
        return f"Of the first {read}, {compared.duplicates:,} were repeats."
    if compared.samples != compared.expected:
        read += f" instead of {compared.expected:,}"
    return (
        f"With {run.launched.workers} workers an epoch has {read}: "
        f"{compared.duplicates:,} repeated and {compared.missing:,} missing."
    )


def is_about_samples(compared: EpochCompared) -> bool:
    """Whether a comparison shows a change in the samples, and not only in a few of their fields.

    One field of many that repeats is a schedule or a counter, and not the sample itself.
    """
    if not isinstance(compared, CursorCompared):
        return True
    many_values = max(2, compared.samples / 4)
    repeating_fields = [lost for lost in compared.lost_by_field if lost >= many_values]
    return len(repeating_fields) >= len(compared.lost_by_field) / 2
