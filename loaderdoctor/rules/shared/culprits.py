"""Shared by the rules that report what a pickling search found. It runs in the supervisor."""

import re
from collections.abc import Iterable
from dataclasses import replace

from loaderdoctor.model import stages
from loaderdoctor.model.code import Culprit
from loaderdoctor.model.evidence import Event, Failure, RoundTrip, Stalled, StartFailed
from loaderdoctor.model.runs import Run
from loaderdoctor.rules.base import Fault, Fix
from loaderdoctor.rules.shared.fixes import explain_culprit


def start_failures(run: Run) -> list[Failure]:
    """Whatever kept workers from getting their copy of the dataset."""
    failures = []
    for failure in run.all(Failure):
        while_loading = getattr(failure, "stage", None) in (stages.LOAD, stages.MAIN)
        if (isinstance(failure, StartFailed) or while_loading) and not isinstance(failure, Stalled):
            failures.append(failure)
    return failures


def culprits_of(run: Run, side: str) -> list[Culprit]:
    """The objects that the run's round trips could not pickle ("dump") or unpickle ("load")."""
    found = (culprit for trip in run.all(RoundTrip) for culprit in trip.culprits)
    return [culprit for culprit in found if culprit.side == side]


def _origin(culprit: Culprit, why: str) -> str:
    """Sentences on the library that the object is from and the line that set it, where known."""
    sentences = []
    if culprit.library and culprit.library not in why:
        sentences.append(f"The object comes from {culprit.library}.")
    if line := culprit.set_at:
        sentences.append(f"{line.location} puts it there: `{line.code}`")
    return " ".join(sentences)


def culprit_fault(
    culprit: Culprit, message: str, symptom: str, explains: Iterable[Event], fix: Fix | None = None
) -> Fault:
    """The fault for an object that will not pickle or unpickle.

    `message` follows its path, and `fix` replaces the usual repair for its cause.
    """
    why, usual_fix = explain_culprit(culprit)
    return Fault(
        culprit.path,
        f"{culprit.path} {message}",
        fix or usual_fix,
        detail=f"{why} {_origin(culprit, why)}".strip(),
        symptom=symptom,
        source=culprit.place.source or culprit.error.source,
        also_at=culprit.also_at,
        count=culprit.count,
        explains=tuple(explains),
    )


def batch_fault(
    culprit: Culprit, message: str, symptom: str, failure: Event, fix: Fix | None = None
) -> Fault:
    """The fault for an object in a batch that will not pickle or unpickle.

    Its key leaves out list positions, since batches hold the same culprit at different ones.
    """
    fault = culprit_fault(culprit, message, symptom, [failure], fix)
    return replace(fault, key=re.sub(r"\[\d+\]", "[]", culprit.path))
