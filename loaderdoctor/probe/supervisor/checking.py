"""Gathering the evidence for a check: which sessions to start, when, and which to repeat."""

import ast
import multiprocessing
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from loaderdoctor.machine import limits
from loaderdoctor.model import evidence
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import Event, Run
from loaderdoctor.model.harms import RepeatedOrder, SharedRandomness
from loaderdoctor.model.options import NO_WORKERS, PICKLING_METHODS, START_METHODS, CheckOptions
from loaderdoctor.model.words import counted, duration
from loaderdoctor.pickling.tracer import FORK_ONLY_LOCK
from loaderdoctor.probe.check.task import CheckTask, worker_count
from loaderdoctor.probe.runtime import stages
from loaderdoctor.probe.runtime.journal import RunKey
from loaderdoctor.probe.runtime.session import Plan
from loaderdoctor.probe.supervisor.building import build_problem
from loaderdoctor.probe.supervisor.lab import Lab
from loaderdoctor.probe.supervisor.watch import Session
from loaderdoctor.targets.target import Target

MOST_RESTARTS = 20
"""With --full, how often a run starts again to get past a sample that crashes or hangs."""
_ENDLESS_PATIENCE_FACTOR = 10

Progress = Callable[[str], None]


@dataclass
class _Errand:
    task: CheckTask
    alone: bool = False
    default_method: str | None = None
    session: Session | None = None
    had_company: bool = False


def _failure_marks(events: list[Event]) -> frozenset[object]:
    """Failures that another probe could have caused, by rewriting files or taking memory."""
    if any(isinstance(event, (evidence.HandleShared, evidence.RoundTrip)) for event in events):
        explained = (evidence.HandleShared, evidence.WorkerFailed, evidence.StartFailed)
        if any(isinstance(event, explained) for event in events):
            return frozenset()
    marks: set[object] = set()
    for event in events:
        if isinstance(event, (evidence.SampleFailed, evidence.CollateFailed, evidence.Died)):
            marks.add((type(event), event.index))
        elif isinstance(event, evidence.Compared) and event.differing:
            marks.add(object())
    return frozenset(marks)


def methods_to_run(options: CheckOptions) -> list[str]:
    """The run without workers is always made: it tells workers' faults from others."""
    available = set(multiprocessing.get_all_start_methods()) & set(options.start_methods)
    return [method for method in START_METHODS if method in (NO_WORKERS, *available)]


class Gathering:
    def __init__(self, lab: Lab, target: Target, options: CheckOptions, progress: Progress) -> None:
        self.lab = lab
        self.target = target
        self.options = options
        self.progress = progress
        self.methods = methods_to_run(options)
        self._jobs = 1 if target.is_launched else options.jobs or len(self.methods)
        self._loaders: dict[tuple[int | None, int], evidence.LoaderFound] = {}
        self._events: dict[RunKey, list[Event]] = {}
        self._in_company: set[RunKey] = set()
        self._unbuilt: dict[str, str] = {}
        self._sampler_epochs: dict[tuple[int | None, int], Event] = {}
        self.gaps: list[str] = []

    def _task(self, *methods: str) -> CheckTask:
        options = self.options
        endless = options.patience * _ENDLESS_PATIENCE_FACTOR
        return CheckTask(
            methods, options.workers, options.full, endless, "fork" not in self.methods
        )

    def _rerun(self, key: RunKey) -> CheckTask:
        others = frozenset(other for other in self._events if other != key)
        return replace(self._task(key.method), done=others)

    def _note_build(self, session: Session) -> None:
        for key, event in session.events:
            if isinstance(event, evidence.LoaderFound):
                known = self._loaders.get((key.rank, event.number), event)
                pinned = known.pinned_method or event.pinned_method
                self._loaders[key.rank, event.number] = replace(known, pinned_method=pinned)
        for built in session.own(evidence.Built)[:1] if self.options.jobs is None else ():
            most = max(
                worker_count(self.options.workers, one.workers) for one in self._loaders.values()
            )
            fit = limits.available_memory() // (built.resident_bytes * (most + 2))
            self._jobs = max(1, min(self._jobs, fit))

    def _absorb(self, errand: _Errand, session: Session) -> list[_Errand]:
        """Keep the runs that a session concluded. Returns what must still be done."""
        if problem := build_problem(session, self.lab, self.target):
            if errand.had_company:
                return [_Errand(errand.task, alone=True)]
            if not self._events:
                raise UsageError(problem)
            self._unbuilt |= dict.fromkeys(errand.task.methods, problem)
            return []
        by_run = defaultdict(list)
        for key, event in session.events:
            if key.method:
                by_run[key].append(event)
        concluded = {
            key
            for key, events in by_run.items()
            if any(isinstance(event, (evidence.Finished, evidence.Stopped)) for event in events)
        }
        for key in concluded:
            self._events[key] = by_run[key] + self._reads_cut_short(session, key, by_run[key])
            if errand.had_company:
                self._in_company.add(key)
        self._note_script(session)
        # Starting again for each rank that would stop at the same place is not worth the time.
        concluded |= {
            RunKey(rank, *key[1:])
            for key in concluded
            for rank, _ in self._loaders
            if self._stops_probe(key)
        }
        done = errand.task.done | concluded
        keys = (
            RunKey(*loader, method) for loader in self._loaders for method in errand.task.methods
        )
        if concluded and not done.issuperset(keys):
            return [_Errand(replace(errand.task, done=done), errand.alone, errand.default_method)]
        return []

    def _stops_probe(self, key: RunKey) -> bool:
        return any(isinstance(event, evidence.Stopped) for event in self._events[key])

    def _note_script(self, session: Session) -> None:
        """What a command did outside our runs."""
        for key, event in session.events:
            if isinstance(event, evidence.SamplerEpochs):
                self._sampler_epochs[key[:2]] = event
        if len(session.own(evidence.Finished)) < session.ranks:
            for stall in session.own(evidence.Stalled):
                late = stall.stage == stages.LATE_RANKS
                why = "some ranks, as they" if late else "later loaders, as the command"
                self.gaps.append(f"{why} made no progress in {duration(stall.seconds)}.")
            if session.exit_code and not any(self._stops_probe(key) for key in self._events):
                self.gaps.append(
                    f"later loaders or ranks, as the command failed.{self.lab.last_words()}"
                )

    @staticmethod
    def _reads_cut_short(session: Session, key: RunKey, events: list[Event]) -> list[Event]:
        reported = {event.worker for event in events if isinstance(event, evidence.Read)}
        return [
            evidence.Read(pulse.worker, pulse.samples, complete=False)
            for pulse in session.pulses.values()
            if pulse.key == key and pulse.worker not in reported
            if pulse.worker is not None or key.method == NO_WORKERS
        ]

    def _may_start(self, errand: _Errand, running: list[_Errand]) -> bool:
        """The first build finishes alone, since it may fill a cache that the others will use."""
        if not running:
            return True
        alone = errand.alone or any(other.alone for other in running)
        return bool(self._loaders) and not alone and len(running) < self._jobs

    def _show(self, running: list[_Errand]) -> None:
        states = []
        for errand in running:
            pulses = list(errand.session.pulses.values()) if errand.session else []
            method = next((p.key.method for p in pulses[::-1] if p.key.method), "")
            samples = sum(pulse.samples for pulse in pulses if pulse.key.method == method)
            if self.target.is_launched and not method:
                states.append(f"running {self.target}")
                continue
            name = (method or errand.task.methods[0]).replace(NO_WORKERS, "no workers")
            stage = "starting" if method else "building"
            states.append(f"{name}: {counted(samples, 'sample') if samples else stage}")
        self.progress(", ".join(states))

    def _run(self, pending: list[_Errand]) -> None:
        running: list[_Errand] = []
        while pending or running:
            while pending and self._may_start(pending[0], running):
                errand = pending.pop(0)
                default, method = errand.default_method, errand.task.methods[0]
                if not self.target.is_launched and method != NO_WORKERS:
                    default = method
                errand.session = self.lab.start(Plan(self.target, errand.task, default))
                running.append(errand)
                for member in running if len(running) > 1 else ():
                    member.had_company = True
            self.lab.poll()
            self._show(running)
            for errand in list(running):
                assert errand.session
                if errand.session.own(evidence.Built) and (
                    errand.session.over or not self._loaders
                ):
                    self._note_build(errand.session)
                if errand.session.over:
                    running.remove(errand)
                    pending += self._absorb(errand, errand.session)

    def _confirm_alone(self) -> None:
        """Repeat failures that no second probe saw, in case our own concurrency caused them."""
        marks = {key: _failure_marks(events) for key, events in self._events.items()}
        for key in sorted(self._in_company, key=str):
            peers = (marks[other] for other in marks if other != key and other[:2] == key[:2])
            if marks[key] and not any(marks[key] & peer for peer in peers):
                self._run([_Errand(self._rerun(key), alone=True)])

    def _stops(self, key: RunKey) -> list[evidence.Stopped]:
        stops = (event for event in self._events[key] if isinstance(event, evidence.Stopped))
        return [stop for stop in stops if stop.index and stop.stage == stages.SAMPLE]

    def _try_stops_without_workers(self) -> None:
        """A sample that stopped a worker may be one that the run without workers did not reach."""
        for run in self.runs():
            key = RunKey(run.rank, run.loader.number, run.method)
            if run.method != NO_WORKERS or run.complete or run.skipped or self._stops(key):
                continue
            indices = []
            for other in (other for other in self._events if other[:2] == key[:2]):
                for stop in self._stops(other):
                    with suppress(ValueError, SyntaxError):
                        index = ast.literal_eval(stop.index or "")
                        indices += index if type(index) is list else [index]
            if indices:
                before = self._events[key]
                task = replace(self._rerun(key), only={key.loader: tuple(dict.fromkeys(indices))})
                self._run([_Errand(task)])
                self._events[key] = before + list(self._stops(key))

    def _read_past_stops(self) -> None:
        earlier: dict[RunKey, list[evidence.Stopped]] = defaultdict(list)
        for _ in range(MOST_RESTARTS):
            stopped = {key: stops for key in self._events if (stops := self._stops(key))}
            # When the method itself is at fault, every sample would stop it.
            stopped = {k: v for k, v in stopped.items() if k._replace(method=NO_WORKERS) in stopped}
            if not stopped:
                break
            errands = []
            for key, stops in stopped.items():
                earlier[key] += stops
                skipped = frozenset(stop.index or "" for stop in earlier[key])
                errands.append(_Errand(replace(self._rerun(key), skipped=skipped)))
            self._run(errands)
        for key, stops in earlier.items():
            self._events[key] = [*stops, *self._events[key]]

    def _confirm_repeats(self) -> None:
        """Passes with fresh workers are cheap only under fork. The others make them if need be."""
        errands = []
        for key, events in self._events.items():
            forked = self._events.get(key._replace(method="fork"), [])
            if key.method in PICKLING_METHODS and not any(
                isinstance(e, evidence.Failure) for e in events
            ):
                known = {one.place for one in events if isinstance(one, SharedRandomness)}
                repeats = [
                    one
                    for one in forked
                    if isinstance(one, RepeatedOrder)
                    or (isinstance(one, SharedRandomness) and one.place not in known)
                ]
                if repeats:
                    errands.append(_Errand(replace(self._rerun(key), thorough=True)))
        self._run(errands)

    def _relaunch_for_fork_only_locks(self) -> None:
        """Where spawn is the default, the same program makes locks that can be sent."""
        keys = {
            key
            for key, events in self._events.items()
            for trip in events
            if isinstance(trip, evidence.RoundTrip) and not self._loaders[key[:2]].pinned_method
            if any(culprit.error.message == FORK_ONLY_LOCK for culprit in trip.culprits)
        }
        if keys:
            task = replace(self._task(*self.methods), done=frozenset(self._events.keys() - keys))
            self._run([_Errand(task, default_method="spawn")])

    def gather(self) -> None:
        # The slowest start first, after the build without workers has shown the target usable.
        order = sorted(self.methods, key=lambda method: (method != NO_WORKERS, method == "fork"))
        if self.target.is_launched:
            self._run([_Errand(self._task(*self.methods))])
            self._relaunch_for_fork_only_locks()
        else:
            self._run([_Errand(self._task(method)) for method in order])
        self._confirm_alone()
        if not self.target.is_launched:
            self._confirm_repeats()
        self._try_stops_without_workers()
        if self.options.full:
            self._read_past_stops()

    def _why_not_run(self, method: str) -> str:
        if method in self._unbuilt:
            return f"the target could not be built again. {self._unbuilt[method]}"
        if method in self.methods:
            return "the check was cut short"
        if method in self.options.start_methods:
            return "this platform does not have it"
        return "you chose other start methods"

    def runs(self) -> list[Run]:
        """One for each loader and start method, with whatever has been gathered so far."""
        runs = []
        for rank, number in sorted(self._loaders, key=lambda pair: (pair[1], pair[0] or 0)):
            loader = self._loaders[rank, number]
            for method in START_METHODS:
                missing: list[Event] = [evidence.NotChecked(self._why_not_run(method), True)]
                events = self._events.get(RunKey(rank, number, method), missing)
                if (rank, number) in self._sampler_epochs and events is not missing:
                    events = [*events, self._sampler_epochs[rank, number]]
                runs.append(Run(method, loader, tuple(map(_excuse_our_own, events)), rank))
        return runs


def _excuse_our_own(event: Event) -> Event:
    if isinstance(event, evidence.Stopped) and event.stage in stages.OUR_OWN:
        what = "reading samples a second time" if event.stage == stages.EXAMINE else "the search"
        how = "crashed" if isinstance(event, evidence.Died) else "hung"
        return evidence.NotChecked(f"the checks that rely on {what}, as that {how}")
    return event
