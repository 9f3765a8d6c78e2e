"""Has a benchmark session measure windows, and starts another session when one is lost.

It runs in the supervisor. The session's side is `timing/task.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic

from loaderdoctor.benchmarking.timing import messages
from loaderdoctor.machine import limits
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.model.secrets import redact
from loaderdoctor.model.words import counted, duration, shortened
from loaderdoctor.probe.build_problems import build_problem
from loaderdoctor.probe.handle import SessionHandle
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor
from loaderdoctor.process.journal import put
from loaderdoctor.process.reaping import is_running

_MEMORY_RESERVE = 0.02
"""A session is ended when less than this share of the machine's memory is left."""
_QUIET_POLL_SECONDS = 0.05
_LONGEST_PROBLEM = 200
_OVERRUN_SECONDS = 5.0
"""A window that is under way when the budget ends gets this long, once its workers are up."""


class Cause(Enum):
    """The kind of reason for which a window was not timed."""

    LOADER_FAILED = auto()
    CANNOT_PIN = auto()
    FATAL = auto()
    """The step or the session failed, and would with any other settings too."""
    TOO_SLOW = auto()
    NOT_RUN = auto()


@dataclass(frozen=True)
class WindowFailure:
    """Why a window could not be timed."""

    problem: str
    cause: Cause = Cause.LOADER_FAILED


def _describe(failure: evidence.Failure, in_fork_of_caller: bool) -> WindowFailure:
    """Put a session's exception, crash or hang into words for its row of the table."""
    if isinstance(failure, evidence.Raised):
        # torch wraps a worker's error in its traceback; the last line is the error itself.
        text = str(failure.error)
        last_line = text.splitlines()[-1] if "Original Traceback" in text else text
        cause = Cause.CANNOT_PIN if "cannot pin" in failure.error.message else Cause.LOADER_FAILED
        return WindowFailure(shortened(last_line, _LONGEST_PROBLEM), cause)
    assert isinstance(failure, evidence.Stopped)
    frame = failure.source
    where = f" at {frame.location}" if frame else ""
    if failure.index:
        sample = redact(f" in dataset[{failure.index}]")
        where = f"{where},{sample}" if where else sample
    what = f"hung{where}"
    cause = Cause.LOADER_FAILED
    if isinstance(failure, evidence.Died):
        what = f"crashed with {failure.ending}{where}"
    elif (
        in_fork_of_caller and failure.worker is None and getattr(failure, "waits_for_thread", False)
    ):
        what = "not run: a copy of this process lacks its threads. Pass a function that builds it"
        cause = Cause.NOT_RUN
    if failure.stage == stages.STEP:
        return WindowFailure(f"The step {what}", Cause.FATAL)
    return WindowFailure(what, cause)


def _is_starting_or_stopping(session: SessionHandle) -> bool:
    """Whether any live process of the session is starting workers, loading, or stopping."""
    starting = (stages.START, stages.LOAD)
    return any(
        (status.stage in starting or status.stopping) and is_running(pid)
        for pid, status in session.statuses.items()
    )


def _samples_read(session: SessionHandle) -> int:
    return sum(status.samples for status in session.statuses.values())


class WindowRunner:
    """The supervisor's side of a benchmark session: it sends requests, and awaits answers."""

    def __init__(self, supervisor: Supervisor, plan: Plan, progress: Callable[[str], None]) -> None:
        self.supervisor = supervisor
        self.plan = plan
        self.progress = progress
        self._session = self._start_session()
        self._requests = 0
        self._has_read_without_workers = False
        self._own_errors: list[str] = []
        self.loader = self._session.own(evidence.LoaderFound)[0]
        self.ready = self._session.own(messages.Ready)[0]
        self.ran_in = next(iter(self._session.own(evidence.RanIn)), None)
        self.ranks = len(self._session.own(messages.Ready))
        self.idle_seconds = 0.0
        """Time lost to hangs and restarts, which is not charged to the budget."""
        self.batches_drawn = 0
        """How far into the sampler's batches any of its sessions has read."""

    def _start_session(self) -> SessionHandle:
        """Start a session, and wait until each of its ranks has built the target."""
        self.progress("building the target")
        session = self.supervisor.start(self.plan)
        while len(session.own(messages.Ready)) < session.ranks and not session.over:
            self.supervisor.poll()
        if session.over:
            problem = build_problem(session, self.supervisor, self.plan.target)
            raise UsageError(
                problem
                or f"The probe ended before it could time anything.{self.supervisor.last_output()}"
            )
        return session

    def release(self) -> None:
        """Free the session's memory and its GPU. The next request starts another."""
        self._session.end()

    def _too_slow(
        self, session: SessionHandle, seconds: float, samples_before: int
    ) -> WindowFailure:
        """The failure of a window that ran out of time, with how much it did read."""
        read = _samples_read(session) - samples_before
        problem = f"too slow to time in {duration(seconds)}"
        if read > 1:
            problem += f"; {counted(read, 'sample')} were read, {read / seconds:.2g} a second"
        return WindowFailure(problem, Cause.TOO_SLOW)

    def measure(
        self, request: messages.WindowRequest, seconds_left: float
    ) -> list[messages.Measured] | WindowFailure:
        """Time one window on every rank at once, and return the answers in order of rank."""
        answers = self.ask(request, messages.Measured, seconds_left)
        if isinstance(answers, WindowFailure):
            return answers
        return sorted(answers, key=lambda answer: answer.window.rank or 0)

    def rate(self, request: messages.WindowRequest, seconds_left: float) -> float | None:
        """Time a window or whole epochs, and return the samples a second over all ranks.

        It is None if that failed.
        """
        seconds_left = max(seconds_left, 4 * request.limit)
        if request.whole_epochs:
            epochs = self.ask(request, messages.EpochsTimed, seconds_left)
            if isinstance(epochs, WindowFailure):
                return None
            return sum(answer.samples_per_second for answer in epochs)
        windows = self.measure(request, seconds_left)
        if isinstance(windows, WindowFailure):
            return None
        return sum(answer.window.samples_per_second for answer in windows)

    @property
    def own_errors(self) -> list[str]:
        """The errors in loaderdoctor's own code that any of its sessions has recorded."""
        return self._own_errors + [
            event.reason
            for _, event in self._session.events
            if isinstance(event, evidence.InternalError)
        ]

    def _prepare_session(self, workers: int) -> None:
        """Replace the session if it has ended, or is no longer fit to start workers."""
        has_workers = workers > FRAMEWORKS[self.loader.framework].without_workers
        if has_workers and self._has_read_without_workers:
            self._session.end()  # Workers would inherit the handles that it opened.
        self._has_read_without_workers = not has_workers
        if self._session.over:
            self._own_errors = self.own_errors
            restarted = monotonic()
            self._session = self._start_session()
            self._requests = 0
            self.idle_seconds += monotonic() - restarted

    def _send_and_wait(
        self, request: messages.WindowRequest | messages.AnalysisRequest, seconds_left: float
    ) -> list[evidence.Event] | WindowFailure:
        """Send a request, and return the events up to every rank's answer or the session's end.

        A session that uses up the memory or the time is ended, and that is the failure returned.
        """
        session = self._session
        started = monotonic()
        deadline = started + seconds_left
        events_before = len(session.events)
        samples_before = _samples_read(session)
        put(messages.request_file(session.folder, self._requests), request)
        self._requests += 1
        reserve = limits.total_memory() * _MEMORY_RESERVE
        while True:
            self.supervisor.poll(_QUIET_POLL_SECONDS)
            events = [event for _, event in session.events[events_before:]]
            drawn = (event.batches for event in events if isinstance(event, messages.IndicesDrawn))
            self.batches_drawn = max([self.batches_drawn, *drawn])
            answers = [event for event in events if isinstance(event, messages.Answer)]
            if len(answers) == self.ranks or session.over:
                return events
            if limits.available_memory() < reserve:
                session.end(hurried=True)
                return WindowFailure("stopped, as it was using up the memory")
            if _is_starting_or_stopping(session):
                started = monotonic()
            if monotonic() > max(deadline, started + request.seconds) + _OVERRUN_SECONDS:
                too_slow = self._too_slow(session, monotonic() - started, samples_before)
                hung = session.finish_samples()
                if not hung:
                    session.kill()
                    return too_slow
                session.record_stall(hung[0])

    def _failure_in(self, events: list[evidence.Event]) -> WindowFailure:
        """Why a request got no answer of the kind wanted, going by the events that followed it."""
        failures = [event for event in events if isinstance(event, evidence.Failure)]
        errors = (str(event.error) for event in failures if isinstance(event, evidence.Raised))
        if reason := next(filter(None, map(self._session.explain_refusal, errors)), None):
            return WindowFailure(f"not run: {reason}", Cause.NOT_RUN)
        if failures:
            # A worker's own account comes before the main process's view of it.
            from_workers = (event for event in failures if isinstance(event, evidence.WorkerFailed))
            target = self.plan.target
            in_fork_of_caller = target.forks_caller and target.is_built_already
            return _describe(next(from_workers, failures[0]), in_fork_of_caller)
        for event in events:
            if isinstance(event, messages.LoaderBroke) and event.problem:
                return WindowFailure(event.problem)
        return WindowFailure("the probe ended")

    def ask(
        self,
        request: messages.WindowRequest | messages.AnalysisRequest,
        kind: type[evidence.E],
        seconds_left: float,
    ) -> list[evidence.E] | WindowFailure:
        """Send a request to the session, and return each rank's answer of this kind, or why not."""
        self._prepare_session(request.settings.workers)
        events = self._send_and_wait(request, seconds_left)
        if isinstance(events, WindowFailure):
            return events
        for event in events:
            if isinstance(event, messages.StepBroke):
                return WindowFailure(event.problem, Cause.FATAL)
            if isinstance(event, evidence.Unusable):
                return WindowFailure(event.message, Cause.FATAL)
        # Workers that hang do so side by side, and each has an event.
        stalls = (event.seconds for event in events if isinstance(event, evidence.Stalled))
        self.idle_seconds += max(stalls, default=0.0)
        answers = [event for event in events if isinstance(event, kind)]
        if len(answers) == self.ranks:
            return answers
        return self._failure_in(events)
