"""Running a check's sessions side by side, and keeping the runs that they conclude."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from loaderdoctor.machine import limits
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.options import NO_WORKERS, START_METHODS
from loaderdoctor.model.words import counted, duration, method_name
from loaderdoctor.probe.check.task import CheckTask, worker_count
from loaderdoctor.probe.runtime.journal import RunKey
from loaderdoctor.probe.runtime.session import Plan
from loaderdoctor.probe.supervisor.building import build_problem
from loaderdoctor.probe.supervisor.lab import Lab
from loaderdoctor.probe.supervisor.watch import Session
from loaderdoctor.targets.target import Target

LARGE_BUILD_BYTES = 500_000_000
"""A target that takes this much is built in one probe at a time, unless --jobs says otherwise."""

LoaderKey = tuple[int | None, int]
"""A rank and a loader's number."""


@dataclass
class Errand:
    task: CheckTask
    alone: bool = False
    default_method: str | None = None
    had_company: bool = False


def _reads_cut_short(session: Session, key: RunKey, events: list[Event]) -> list[Event]:
    reported = {event.worker for event in events if isinstance(event, evidence.Read)}
    return [
        evidence.Read(pulse.worker, pulse.samples, complete=False)
        for pulse in session.pulses.values()
        if pulse.key == key and pulse.worker not in reported
        if pulse.worker is not None or key.method == NO_WORKERS
    ]


def _status(errand: Errand, session: Session) -> str:
    pulses = list(session.pulses.values())
    latest = max(pulses, key=lambda pulse: pulse.at, default=None)
    method = latest.key.method if latest else ""
    samples = sum(pulse.samples for pulse in pulses if latest and pulse.key == latest.key)
    if not method and len(errand.task.methods) > 1:
        return "running your program"
    name = method_name(method or errand.task.methods[0])
    return (
        f"{name}: {counted(samples, 'sample') if samples else 'starting' if method else 'building'}"
    )


class Errands:
    def __init__(
        self, lab: Lab, target: Target, jobs: int | None, progress: Callable[[str], None]
    ) -> None:
        self._lab = lab
        self._target = target
        self._progress = progress
        self._jobs_given = jobs is not None
        self._jobs = 1 if target.is_launched else jobs or len(START_METHODS)
        self.loaders: dict[LoaderKey, evidence.LoaderFound] = {}
        self.events: dict[RunKey, list[Event]] = {}
        self.in_company: set[RunKey] = set()
        self.unbuilt: dict[str, str] = {}
        """By start method, why the target could not be built."""
        self.sampler_epochs: dict[LoaderKey, Event] = {}
        self.gaps: list[str] = []

    def was_stopped(self, key: RunKey) -> bool:
        return any(isinstance(event, evidence.Stopped) for event in self.events[key])

    def _note_build(self, session: Session, workers: int | None) -> None:
        for key, event in session.events:
            if isinstance(event, evidence.LoaderFound):
                known = self.loaders.get((key.rank, event.number), event)
                pinned = known.pinned_method or event.pinned_method
                self.loaders[key.rank, event.number] = replace(known, pinned_method=pinned)
        if not self._jobs_given:
            built = session.own(evidence.Built)[0]
            most = max(worker_count(workers, one.workers) for one in self.loaders.values())
            fit = limits.available_memory() // (built.resident_bytes * (most + 2))
            self._jobs = (
                1 if built.grown_bytes > LARGE_BUILD_BYTES else max(1, min(self._jobs, fit))
            )

    def _note_script(self, session: Session) -> None:
        """What a launched program did outside our runs."""
        for key, event in session.events:
            if isinstance(event, evidence.SamplerEpochs):
                self.sampler_epochs[key.rank, key.loader] = event
        self.gaps += [gap.reason for gap in session.own(evidence.NotChecked)]
        if len(session.own(evidence.Finished)) < session.ranks:
            for stall in session.own(evidence.Stalled):
                late = stall.stage == stages.LATE_RANKS
                who = "some ranks, as they" if late else "later loaders, as the command"
                self.gaps.append(f"{who} made no progress in {duration(stall.seconds)}.")
            if session.exit_code and not any(map(self.was_stopped, self.events)):
                words = self._lab.last_words()
                self.gaps.append(f"later loaders or ranks, as the command failed.{words}")

    def _keep_runs(self, errand: Errand, session: Session) -> set[RunKey]:
        by_run = defaultdict(list)
        for key, event in session.events:
            if key.method:
                by_run[key].append(event)
        concluded = set()
        for key, events in by_run.items():
            if any(isinstance(event, (evidence.Finished, evidence.Stopped)) for event in events):
                self.events[key] = events + _reads_cut_short(session, key, events)
                concluded.add(key)
        self.in_company = (
            self.in_company | concluded if errand.had_company else self.in_company - concluded
        )
        return concluded

    def _absorb(self, errand: Errand, session: Session) -> list[Errand]:
        """Returns what must still be done."""
        if problem := build_problem(session, self._lab, self._target):
            if errand.had_company:
                return [Errand(errand.task, alone=True)]
            if not self.events:
                raise UsageError(problem)
            self.unbuilt |= dict.fromkeys(errand.task.methods, problem)
            return []
        concluded = self._keep_runs(errand, session)
        self._note_script(session)
        # Starting again for each rank that would stop at the same place is not worth the time.
        stopped = [key for key in concluded if self.was_stopped(key)]
        alike = {key._replace(rank=rank) for key in stopped for rank, _ in self.loaders}
        done = errand.task.done | concluded | alike
        wanted = (RunKey(*key, method) for key in self.loaders for method in errand.task.methods)
        if concluded and not done.issuperset(wanted):
            return [Errand(replace(errand.task, done=done), errand.alone, errand.default_method)]
        return []

    def _may_start(self, errand: Errand, running: list[Errand]) -> bool:
        """The first build finishes alone, since it may fill a cache that the others will use."""
        alone = errand.alone or any(other.alone for other in running)
        return not running or (bool(self.loaders) and not alone and len(running) < self._jobs)

    def _start(self, errand: Errand) -> Session:
        default, method = errand.default_method, errand.task.methods[0]
        if not self._target.is_launched and method != NO_WORKERS:
            default = method
        return self._lab.start(Plan(self._target, errand.task, default))

    def run(self, pending: list[Errand]) -> None:
        running: dict[Session, Errand] = {}
        try:
            while pending or running:
                while pending and self._may_start(pending[0], list(running.values())):
                    running[self._start(pending[0])] = pending[0]
                    del pending[0]
                    for errand in running.values() if len(running) > 1 else ():
                        errand.had_company = True
                self._lab.poll()
                self._progress(", ".join(_status(one, session) for session, one in running.items()))
                for session, errand in list(running.items()):
                    if session.own(evidence.Built) and (session.over or not self.loaders):
                        self._note_build(session, errand.task.workers)
                    if session.over:
                        del running[session]
                        pending += self._absorb(errand, session)
        except KeyboardInterrupt:
            for session, errand in running.items():
                if session.own(evidence.Built):
                    self._note_build(session, errand.task.workers)
                    self._keep_runs(errand, session)
            raise
