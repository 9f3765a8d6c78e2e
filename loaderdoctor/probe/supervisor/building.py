"""Saying why a session never got as far as having a loader."""

from loaderdoctor.model import evidence
from loaderdoctor.model.words import duration
from loaderdoctor.probe.supervisor.lab import Lab
from loaderdoctor.probe.supervisor.watch import Session


def build_problem(session: Session, lab: Lab) -> str | None:
    """For a session that is over. None if it built the target."""
    for unusable in session.own(evidence.Unusable):
        return unusable.message
    if session.own(evidence.Built):
        return None
    for stop in session.own(evidence.Stopped):
        lines = "".join(
            f"\n  {frame.file}:{frame.line} in {frame.function}\n    {frame.code}"
            for frame in stop.stack
            if frame.yours
        )
        if isinstance(stop, evidence.Stalled):
            return (
                f"Building the target did not finish in {duration(stop.seconds)}. "
                f"If it is only slow, raise --patience.{lines}"
            )
        if isinstance(stop, evidence.Died):
            return f"Building the target ended the process with {stop.ending}.{lines}"
    return f"The probe ended before it had built the target.{lab.last_words()}"
