"""Having a benchmark session measure windows, and starting another when one is lost."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from loaderdoctor.machine import limits
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.code import innermost_of_yours
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.secrets import redact
from loaderdoctor.model.words import counted, duration, shortened
from loaderdoctor.probe.bench import orders
from loaderdoctor.probe.runtime.journal import put
from loaderdoctor.probe.runtime.reaping import is_running
from loaderdoctor.probe.runtime.session import Plan
from loaderdoctor.probe.supervisor.building import build_problem
from loaderdoctor.probe.supervisor.lab import Lab
from loaderdoctor.probe.supervisor.watch import Session

_MEMORY_RESERVE = 0.02
_QUIET_POLL_SECONDS = 0.05
_LONGEST_PROBLEM = 200
_OVERRUN_SECONDS = 5.0
"""A window that is under way when the budget ends gets this long, once its workers are up."""


@dataclass(frozen=True)
class Trouble:
    problem: str
    fatal: bool = False
    """Whether every other worker count would meet it too."""
    too_slow: bool = False


def _describe(failure: evidence.Failure, in_fork: bool) -> Trouble:
    if isinstance(failure, evidence.Raised):
        # torch wraps a worker's error in its traceback; the last line is the error itself.
        text = str(failure.error)
        last = text.splitlines()[-1] if "Original Traceback" in text else text
        return Trouble(shortened(last, _LONGEST_PROBLEM))
    assert isinstance(failure, evidence.Stopped)
    frame = innermost_of_yours(failure.stack)
    where = f" at {frame.location}" if frame else ""
    if failure.index:
        where += redact(f"{',' * bool(where)} in dataset[{failure.index}]")
    in_step = failure.stage == stages.STEP
    if isinstance(failure, evidence.Died):
        what = f"crashed with {failure.ending}{where}"
    elif in_fork and failure.worker is None and getattr(failure, "waits_for_thread", False):
        what = "not run: a copy of this process lacks its threads. Pass a function that builds it"
    else:
        what = f"hung{where}"
    return Trouble(f"The step {what}" if in_step else what, fatal=in_step)


def _is_starting_or_stopping(session: Session) -> bool:
    starting = (stages.START, stages.LOAD)
    pulses = session.pulses.items()
    return any((one.stage in starting or one.stopping) and is_running(pid) for pid, one in pulses)


class Rig:
    def __init__(self, lab: Lab, plan: Plan, progress: Callable[[str], None]) -> None:
        self.lab = lab
        self.plan = plan
        self.progress = progress
        self._session = self._open()
        self._orders = 0
        self.loader = self._session.own(evidence.LoaderFound)[0]
        self.ready = self._session.own(orders.Ready)[0]
        self.ranks = len(self._session.own(orders.Ready))
        self.idle_seconds = 0.0
        """Time lost to hangs and restarts, which is not charged to the budget."""

    def _open(self) -> Session:
        self.progress("building the target")
        session = self.lab.start(self.plan)
        while len(session.own(orders.Ready)) < session.ranks and not session.over:
            self.lab.poll()
        if session.over:
            problem = build_problem(session, self.lab, self.plan.target)
            raise UsageError(
                problem or f"The probe ended before it could time anything.{self.lab.last_words()}"
            )
        return session

    def _too_slow(self, session: Session, seconds: float, before: int) -> Trouble:
        read = sum(pulse.samples for pulse in session.pulses.values()) - before
        pace = f"; {counted(read, 'sample')} were read, {read / seconds:.2g} a second" * (read > 1)
        return Trouble(f"too slow to time in {duration(seconds)}{pace}", too_slow=True)

    def measure(self, order: orders.Order, seconds_left: float) -> list[orders.Measured] | Trouble:
        """One window on every rank at once."""
        if self._session.over:
            restarted = monotonic()
            self._session, self._orders = self._open(), 0
            self.idle_seconds += monotonic() - restarted
        session, serial, started = self._session, self._orders, monotonic()
        deadline, seen = started + seconds_left, len(session.events)
        samples_before = sum(pulse.samples for pulse in session.pulses.values())
        put(orders.order_file(session.folder, serial), order)
        self._orders += 1
        reserve = limits.total_memory() * _MEMORY_RESERVE
        while True:
            self.lab.poll(_QUIET_POLL_SECONDS)
            events = [event for _, event in session.events[seen:]]
            outcomes = [event for event in events if isinstance(event, orders.Outcome)]
            if len(outcomes) == self.ranks or session.over:
                break
            if limits.available_memory() < reserve:
                session.end(hurried=True)
                return Trouble("stopped, as it was using up the memory")
            if _is_starting_or_stopping(session):
                started = monotonic()
            if monotonic() > max(deadline, started + order.seconds) + _OVERRUN_SECONDS:
                slow = self._too_slow(session, monotonic() - started, samples_before)
                if not (hung := session.finish_samples()):
                    session.kill()
                    return slow
                session.record_stall(hung[0])

        for event in events:
            if isinstance(event, (orders.StepBroke, evidence.Unusable)):
                text = event.problem if isinstance(event, orders.StepBroke) else event.message
                return Trouble(text, fatal=True)
            if isinstance(event, evidence.Stalled):
                self.idle_seconds += event.seconds
        measured = [outcome for outcome in outcomes if isinstance(outcome, orders.Measured)]
        if len(measured) == self.ranks:
            return sorted(measured, key=lambda one: one.window.rank or 0)
        target = self.plan.target
        failures = [event for event in events if isinstance(event, evidence.Failure)]
        # A worker's own account comes before the main process's view of it.
        for failure in sorted(failures, key=lambda one: not isinstance(one, evidence.WorkerFailed)):
            return _describe(failure, target.forks_caller and target.is_built_already)
        stated = (one.problem for one in outcomes if isinstance(one, orders.LoaderBroke))
        return Trouble(next(filter(None, stated), "the probe ended"))
