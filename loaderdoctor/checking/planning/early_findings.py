"""Tells the user of an object that keeps workers from starting, while the check goes on.

It runs in the supervisor. Other faults need later runs to confirm them, and wait for the report.
"""

from collections.abc import Iterator
from time import monotonic

from loaderdoctor.checking.planning.fresh_starts import unconfirmed_runs
from loaderdoctor.model.evidence import LoaderFound, NotChecked, RoundTrip
from loaderdoctor.model.options import START_METHODS, CheckOptions
from loaderdoctor.model.report import Finding
from loaderdoctor.model.runs import Run
from loaderdoctor.pickling.tracer import FORK_ONLY_LOCK
from loaderdoctor.probe.handle import SessionHandle
from loaderdoctor.process.journal import RunKey
from loaderdoctor.render.progress import Notice, Progress
from loaderdoctor.rules.engine import judge
from loaderdoctor.rules.selection import wanted_part

_QUIET_SECONDS = 5.0
"""A check that is over by then needs only its report."""
_RULES = ("unpicklable", "unloadable")
_MAY_BE_OUR_DOING = ("OSError", "PermissionError", "MemoryError")


def _is_certain(trip: RoundTrip) -> bool:
    """Whether it has culprits, and none that a later run or our own limits may explain."""
    return bool(trip.culprits) and not any(
        culprit.error.message == FORK_ONLY_LOCK or culprit.error.type in _MAY_BE_OUR_DOING
        for culprit in trip.culprits
    )


def _findings_of(session: SessionHandle, key: RunKey) -> Iterator[Finding]:
    """The errors that one run of a session has shown so far, if fresh workers met them."""
    loader = next(
        event
        for its_key, event in session.events
        if isinstance(event, LoaderFound) and (its_key.rank, event.number) == (key.rank, key.loader)
    )
    events = tuple(event for its_key, event in session.events if its_key == key)
    not_yet = NotChecked("it has not run yet", whole_run=True)
    runs = [
        Run(method, loader, events if method == key.method else (not_yet,), key.rank)
        for method in START_METHODS
    ]
    if not unconfirmed_runs(runs):
        for fault in judge(runs)[0]:
            if fault.finding.rule in _RULES and fault.finding.severity == "error":
                yield fault.finding


def _notice(finding: Finding) -> Notice:
    where = f" ({finding.source.location})" if finding.source else ""
    return Notice(
        f"Found under {finding.start_methods[0]}: {finding.message}{where}. "
        "The check goes on. Ctrl-C ends it with a report."
    )


class EarlyFindings:
    """Follows a check's sessions, and shows each certain culprit once."""

    def __init__(self, options: CheckOptions, progress: Progress) -> None:
        self._options = options
        self._progress = progress
        self._began = monotonic()
        self._events_seen: dict[SessionHandle, int] = {}
        self._paths: set[str | None] = set()
        self._waiting: list[Finding] = []

    def look_at(self, session: SessionHandle) -> None:
        """Take in the session's new events, and show what is due."""
        for key, event in session.events[self._events_seen.get(session, 0) :]:
            if isinstance(event, RoundTrip) and _is_certain(event):
                for finding in _findings_of(session, key):
                    wanted = wanted_part(finding, self._options)
                    if wanted and wanted.path not in self._paths:
                        self._paths.add(wanted.path)
                        self._waiting.append(wanted)
        self._events_seen[session] = len(session.events)
        while self._waiting and monotonic() - self._began > _QUIET_SECONDS:
            self._progress(_notice(self._waiting.pop(0)))
