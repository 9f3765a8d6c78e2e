"""Shared by the rules that report what a pickling search found."""

import re
from collections.abc import Iterable
from dataclasses import replace

from loaderdoctor.model import stages
from loaderdoctor.model.code import Culprit
from loaderdoctor.model.evidence import Event, Failure, RoundTrip, Run, Stalled, StartFailed
from loaderdoctor.rules.base import Fault, Fix
from loaderdoctor.rules.shared.fixes import explain_culprit


def start_failures(run: Run) -> list[Failure]:
    """Whatever kept workers from getting their copy of the dataset."""
    return [
        event
        for event in run.all(Failure)
        if isinstance(event, StartFailed)
        or getattr(event, "stage", None) in (stages.LOAD, stages.MAIN)
        if not isinstance(event, Stalled)
    ]


def culprits_of(run: Run, side: str) -> list[Culprit]:
    found = (culprit for trip in run.all(RoundTrip) for culprit in trip.culprits)
    return [culprit for culprit in found if culprit.side == side]


def culprit_fault(
    culprit: Culprit, message: str, symptom: str, explains: Iterable[Event], fix: Fix | None = None
) -> Fault:
    why, usual_fix = explain_culprit(culprit)
    return Fault(
        culprit.path,
        f"{culprit.path} {message}",
        fix or usual_fix,
        detail=why,
        symptom=symptom,
        source=culprit.place.source or culprit.error.source,
        also_at=culprit.also_at,
        count=culprit.count,
        explains=tuple(explains),
    )


def batch_fault(
    culprit: Culprit, message: str, symptom: str, failure: Event, fix: Fix | None = None
) -> Fault:
    """Batches hold the same culprit at different positions."""
    fault = culprit_fault(culprit, message, symptom, [failure], fix)
    return replace(fault, key=re.sub(r"\[\d+\]", "[]", culprit.path))
