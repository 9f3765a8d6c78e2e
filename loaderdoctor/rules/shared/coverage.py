"""Shared by the rules about samples that an epoch repeats or drops."""

from loaderdoctor.model.evidence import Run
from loaderdoctor.model.harms import EpochCompared
from loaderdoctor.rules.shared.scaling import workers_in


def tally(compared: EpochCompared, run: Run) -> str:
    if not compared.whole:
        return f"Of the first {compared.samples:,} samples, {compared.duplicates:,} were repeats."
    instead = f" instead of {compared.expected:,}" * (compared.samples != compared.expected)
    return (
        f"With {workers_in(run)} workers an epoch has {compared.samples:,} samples{instead}: "
        f"{compared.duplicates:,} repeated and {compared.missing:,} missing."
    )
