"""Runs a check's sessions side by side, and keeps the runs that they conclude.

It runs in the supervisor.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from loaderdoctor.checking.planning.early_findings import EarlyFindings
from loaderdoctor.checking.planning.status import status_of
from loaderdoctor.checking.session.task import CheckTask, worker_count
from loaderdoctor.machine import limits
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.errors import NotCopied, UsageError
from loaderdoctor.model.evidence import Event, NotChecked
from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.model.log import log
from loaderdoctor.model.options import NO_WORKERS, START_METHODS, CheckOptions
from loaderdoctor.model.words import duration
from loaderdoctor.probe.build_problems import build_problem
from loaderdoctor.probe.handle import SessionHandle
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor
from loaderdoctor.process.journal import RunKey
from loaderdoctor.targets.target import Target

LARGE_BUILD_BYTES = 500_000_000
"""A target that takes this much is built in one probe at a time, unless --jobs says otherwise."""

LoaderKey = tuple[int | None, int]
"""A rank and a loader's number."""


@dataclass
class SessionRequest:
    """A session that is yet to be started, or is running."""

    task: CheckTask
    alone: bool = False
    default_method: str | None = None
    ran_with_others: bool = False
    with_early_forkserver: bool = False


def _reads_cut_short(session: SessionHandle, key: RunKey, events: list[Event]) -> list[Event]:
    """A Read event for each of the run's reading processes that ended before it recorded one."""
    reported = {event.worker for event in events if isinstance(event, evidence.Read)}
    reads: list[Event] = []
    for status in session.statuses.values():
        is_reader = status.worker is not None or key.method == NO_WORKERS
        if status.key == key and is_reader and status.worker not in reported:
            reads.append(evidence.Read(status.worker, status.samples, complete=False))
    return reads


def _is_conclusive(event: Event) -> bool:
    """Whether the event settles its run. One with culprits had no workers to be compared."""
    has_culprits = isinstance(event, evidence.RoundTrip) and bool(event.culprits)
    return has_culprits or isinstance(event, (evidence.Finished, evidence.Stopped))


class Scheduler:
    """Starts the sessions that it is asked for, and another for what one leaves undone."""

    def __init__(
        self,
        supervisor: Supervisor,
        target: Target,
        options: CheckOptions,
        progress: Callable[[str], None],
    ) -> None:
        self._supervisor = supervisor
        self._target = target
        self._progress = progress
        self._jobs_given = options.jobs is not None
        self._jobs = 1 if target.is_launched else options.jobs or len(START_METHODS)
        self._early_findings = EarlyFindings(options, progress)
        self.loaders: dict[LoaderKey, evidence.LoaderFound] = {}
        self.events: dict[RunKey, list[Event]] = {}
        self.ran_with_others: set[RunKey] = set()
        """The runs that were made while another session was running."""
        self.unbuilt: dict[str, str] = {}
        """By start method, why the target could not be built."""
        self.sampler_epochs: dict[LoaderKey, Event] = {}
        self.gaps: list[Event] = []

    def was_stopped(self, key: RunKey) -> bool:
        """Whether the run ended in a crash or a hang."""
        return any(isinstance(event, evidence.Stopped) for event in self.events[key])

    def _note_build(self, session: SessionHandle, workers: int | None) -> None:
        """Keep the loaders that a session found, and run no more sessions at once than fit."""
        for key, event in session.events:
            if isinstance(event, evidence.LoaderFound):
                known = self.loaders.get((key.rank, event.number), event)
                pinned = known.pinned_method or event.pinned_method
                self.loaders[key.rank, event.number] = replace(known, pinned_method=pinned)
        if not (self._jobs_given or self._target.is_launched):
            built = session.own(evidence.Built)[0]
            most_workers = max(
                worker_count(workers, loader.workers) for loader in self.loaders.values()
            )
            sessions_that_fit = limits.available_memory() // (
                built.resident_bytes * (most_workers + 2)
            )
            is_large = built.grown_bytes > LARGE_BUILD_BYTES
            self._jobs = 1 if is_large else max(1, min(self._jobs, sessions_that_fit))

    def _note_script(self, session: SessionHandle) -> None:
        """Keep what a launched program did outside our runs, and what it never got to."""
        for key, event in session.events:
            if isinstance(event, evidence.SamplerEpochs):
                self.sampler_epochs[key.rank, key.loader] = event
        self.gaps += [*session.own(NotChecked), *session.own(evidence.RanIn)[:1]]
        if len(session.own(evidence.Finished)) >= session.ranks:
            return
        gap_class = NotChecked
        what = "later loaders or ranks"
        if session.own(evidence.LoaderPassed) and not any(
            loader.for_training for loader in self.loaders.values()
        ):
            gap_class = evidence.TrainingNotReached
            what = "the training loader"
        for stall in session.own(evidence.Stalled):
            waited = f"made no progress in {duration(stall.seconds)}."
            if stall.stage == stages.LATE_RANKS:
                self.gaps.append(NotChecked(f"some ranks, as they {waited}"))
            else:
                self.gaps.append(gap_class(f"{what}, as the command {waited}"))
        if session.exit_code and not any(map(self.was_stopped, self.events)):
            if gap_class is NotChecked:
                gap_class = evidence.CommandFailed
            self.gaps.append(
                gap_class(f"{what}, as the command failed.{self._supervisor.last_output()}")
            )

    def _keep_runs(self, request: SessionRequest, session: SessionHandle) -> set[RunKey]:
        """Keep the events of each run that the session concluded, and return those runs' keys."""
        by_run = defaultdict(list)
        for key, event in session.events:
            if key.method:
                by_run[key].append(event)
        concluded = set()
        for key, events in by_run.items():
            if any(map(_is_conclusive, events)):
                self.events[key] = events + _reads_cut_short(session, key, events)
                concluded.add(key)
        self.ran_with_others -= concluded
        if request.ran_with_others:
            self.ran_with_others |= concluded
        return concluded

    def _absorb(self, request: SessionRequest, session: SessionHandle) -> list[SessionRequest]:
        """Take in the results of a session that is over, and return what must still be done."""
        if problem := build_problem(session, self._supervisor, self._target):
            if request.ran_with_others:
                return [SessionRequest(request.task, alone=True)]
            if not self.events:
                not_copied = any(event.not_copied for event in session.own(evidence.Unusable))
                raise (NotCopied if not_copied else UsageError)(problem)
            self.unbuilt |= dict.fromkeys(request.task.methods, problem)
            return []
        concluded = self._keep_runs(request, session)
        self._note_script(session)
        # Starting again for each rank that would stop at the same place is not worth the time.
        stopped = [key for key in concluded if self.was_stopped(key)]
        alike = {key._replace(rank=rank) for key in stopped for rank, _ in self.loaders}
        done = request.task.done | concluded | alike
        wanted = (RunKey(*key, method) for key in self.loaders for method in request.task.methods)
        if concluded and (session.own(evidence.StoppedOnTheWay) or not done.issuperset(wanted)):
            rest = replace(request.task, done=done)
            return [replace(request, task=rest, ran_with_others=False)]
        return []

    def _may_start(self, request: SessionRequest, running: list[SessionRequest]) -> bool:
        """Whether the request may start beside those that are running.

        The first build finishes alone, since it may fill a cache that the others will use.
        """
        alone = request.alone or any(other.alone for other in running)
        return not running or (bool(self.loaders) and not alone and len(running) < self._jobs)

    def _is_offered(self, request: SessionRequest) -> bool:
        """Whether some loader has one of the request's start methods, or none is known yet."""
        if not self.loaders:
            return True
        offered: set[str | None] = {NO_WORKERS}
        for loader in self.loaders.values():
            offered.add(loader.pinned_method)
            offered.update(FRAMEWORKS[loader.framework].start_methods)
        return not offered.isdisjoint(request.task.methods)

    def _finished_loaders(self, task: CheckTask) -> frozenset[int]:
        """The numbers of the loaders for which the task has no run left to make."""
        unfinished = {
            number
            for rank, number in self.loaders
            if any(RunKey(rank, number, method) not in task.done for method in task.methods)
        }
        return frozenset(number for _, number in self.loaders) - unfinished

    def _start(self, request: SessionRequest) -> SessionHandle:
        default = request.default_method
        method = request.task.methods[0]
        if not self._target.is_launched and method != NO_WORKERS:
            default = method
        finished = self._finished_loaders(request.task)
        plan = Plan(
            self._target,
            request.task,
            default,
            notes_seeds=True,
            with_early_forkserver=request.with_early_forkserver,
            finished_loaders=finished,
        )
        session = self._supervisor.start(plan)
        log.info("Session %s checks %s.", session.folder.name, request.task.methods)
        return session

    def run(self, pending: list[SessionRequest]) -> None:
        """Run these sessions, and any that they call for, until all are over."""
        running: dict[SessionHandle, SessionRequest] = {}
        try:
            while pending or running:
                while pending and self._may_start(pending[0], list(running.values())):
                    request = pending.pop(0)
                    if self._is_offered(request):
                        running[self._start(request)] = request
                    if len(running) > 1:
                        for request in running.values():
                            request.ran_with_others = True
                self._supervisor.poll()
                statuses = (
                    status_of(request.task, session) for session, request in running.items()
                )
                self._progress("; ".join(statuses))
                for session, request in list(running.items()):
                    # A copy of a live object may fail where the object would not.
                    if not self._target.caller:
                        self._early_findings.look_at(session)
                    if session.own(evidence.Built) and (session.over or not self.loaders):
                        self._note_build(session, request.task.workers)
                    if session.over:
                        del running[session]
                        pending += self._absorb(request, session)
        except KeyboardInterrupt:
            for session, request in running.items():
                if session.own(evidence.Built):
                    self._note_build(session, request.task.workers)
                    self._keep_runs(request, session)
            raise
