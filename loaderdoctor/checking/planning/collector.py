"""Gathers the evidence for a check: a first round of runs, and those that it calls for.

It runs in the supervisor.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from loaderdoctor.checking.planning.fresh_starts import unconfirmed_runs
from loaderdoctor.checking.planning.gathering import (
    chosen_labels,
    chosen_runs,
    labels_found,
    runs_to_report,
)
from loaderdoctor.checking.planning.our_own_doing import (
    failure_marks,
)
from loaderdoctor.checking.planning.platforms import why_left_out
from loaderdoctor.checking.planning.scheduler import Scheduler, SessionRequest
from loaderdoctor.checking.planning.second_start import compare_two_starts
from loaderdoctor.checking.session.as_written.restarts import (
    NeedsAnotherSession,
    events_of_own_code,
)
from loaderdoctor.checking.session.task import CheckTask
from loaderdoctor.machine import PLATFORM_START_METHOD
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.harms import RepeatedOrder, SharedRandomness
from loaderdoctor.model.lifetime import Resumed
from loaderdoctor.model.options import (
    NO_WORKERS,
    PICKLING_METHODS,
    START_METHODS,
    CheckOptions,
    parse_index,
)
from loaderdoctor.model.runs import Evidence
from loaderdoctor.model.seeds import MayEscapeSeeds
from loaderdoctor.pickling.tracer import FORK_ONLY_LOCK
from loaderdoctor.probe.supervisor import Supervisor
from loaderdoctor.process.journal import RunKey
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.roles import no_such_loader
from loaderdoctor.targets.target import Target

MOST_RESTARTS = 20
"""With --full, how often a run starts again to get past a sample that crashes or hangs."""
_ENDLESS_PATIENCE_FACTOR = 10
"""With --full, a loader with no known end is read for this many times the patience."""


class Collector:
    """Decides which runs a check makes, and turns their events into evidence."""

    def __init__(
        self,
        supervisor: Supervisor,
        target: Target,
        options: CheckOptions,
        progress: Callable[[str], None],
    ) -> None:
        self._supervisor = supervisor
        self.target = target
        self.options = options
        self._progress = progress
        self.methods = [method for method in START_METHODS if not why_left_out(method, options)]
        self.scheduler = Scheduler(supervisor, target, options, progress)
        self._events = self.scheduler.events

    def _task(self, *methods: str) -> CheckTask:
        """The task of making every run of these start methods."""
        options = self.options
        return CheckTask(
            methods=methods,
            workers=options.workers,
            full=options.full,
            endless_seconds=options.patience * _ENDLESS_PATIENCE_FACTOR,
            thorough="fork" not in self.methods,
            samples=tuple(index for text in options.samples for index in parse_index(text)),
            in_loader=options.in_loader,
            select=options.select,
        )

    def _first_request(self, method: str) -> SessionRequest:
        """The first session of a start method, for a target that is not launched."""
        # Spawn vouches for an early forkserver. A caller's script would have to run in it.
        may_start_early = "spawn" in self.methods and not self.target.caller
        is_early = method == "forkserver" and may_start_early
        return SessionRequest(self._task(method), with_early_forkserver=is_early)

    def _rerun(self, key: RunKey) -> CheckTask:
        """The task of making this one run again."""
        return replace(self._task(key.method), done=frozenset(self._events.keys() - {key}))

    def _peers(self, key: RunKey) -> list[RunKey]:
        """The other runs of the same loader in the same rank."""
        return [
            other
            for other in self._events
            if other != key and (other.rank, other.loader) == (key.rank, key.loader)
        ]

    def _confirm_alone(self) -> None:
        """Repeat failures that no second probe saw, in case our own concurrency caused them."""
        marks = {key: failure_marks(events) for key, events in self._events.items()}
        for key in sorted(self.scheduler.ran_with_others, key=str):
            if marks[key] and not any(marks[key] & marks[peer] for peer in self._peers(key)):
                self.scheduler.run([SessionRequest(self._rerun(key), alone=True)])

    def drop_unconfirmed_runs(self) -> set[RunKey]:
        """Forget the runs that a shortcut may have spoilt, and return their keys."""
        shortcuts = (
            evidence.WorkerFromTemplate,
            evidence.HelperFromTemplate,
            evidence.FromEarlyForkserver,
        )
        if not any(isinstance(event, shortcuts) for event in chain(*self._events.values())):
            return set()
        runs = unconfirmed_runs(self.gathered(self.target).runs)
        doubted = {(run.loader.label, run.method) for run in runs}
        # Ranks may wait for each other as they read, so all of them make the run again.
        keys = {
            key
            for key in self._events
            if (self.scheduler.loaders[key.rank, key.loader].label, key.method) in doubted
        }
        for key in keys:
            del self._events[key]
        self._supervisor.forget_abandoned_samples(keys)
        return keys

    def _confirm_with_fresh_starts(self) -> None:
        """Repeat the runs that a worker template may have spoilt, with fresh workers."""
        while self.drop_unconfirmed_runs():
            task = replace(self._task(*self.methods), done=frozenset(self._events), thorough=True)
            self.scheduler.run([SessionRequest(task)])

    def _samples_read(self, key: RunKey) -> int:
        reads = (event for event in self._events[key] if isinstance(event, evidence.Read))
        return sum(read.samples for read in reads)

    def _has(self, key: RunKey, *kinds: type[Event]) -> bool:
        return any(isinstance(event, kinds) for event in self._events[key])

    def _may_be_spoilt(self, key: RunKey) -> bool:
        """Whether the run may show only what an earlier one in its start has done to the files.

        That may have marked the data as done, or its workers may have broken a cache.
        """
        peers = self._peers(key)
        if key.method == NO_WORKERS and self._has(key, evidence.Raised):
            return any(self._has(peer, evidence.WorkerWroteFiles) for peer in peers)
        if self._has(key, evidence.Failure, evidence.NotChecked):
            return False
        return not self._samples_read(key) and any(map(self._samples_read, peers))

    def _repeat_spoilt_runs(self) -> None:
        """Repeat each of those runs in a start of its own."""
        spoilt = {(key.loader, key.method) for key in self._events if self._may_be_spoilt(key)}
        for loader, method in sorted(spoilt):
            done = (key for key in self._events if (key.loader, key.method) != (loader, method))
            self.scheduler.run([SessionRequest(replace(self._task(method), done=frozenset(done)))])

    def _confirm_repeats(self) -> None:
        """Make the other start methods look for repeated epochs or numbers that fork showed.

        Passes with fresh workers are cheap only under fork, so the others make them only if need
        be.
        """
        requests = []
        for key, events in self._events.items():
            failed = any(isinstance(event, evidence.Failure) for event in events)
            known = {event.place for event in events if isinstance(event, SharedRandomness)}
            unconfirmed = (
                isinstance(under_fork, RepeatedOrder)
                or (isinstance(under_fork, SharedRandomness) and under_fork.place not in known)
                for under_fork in self._events.get(key._replace(method="fork"), [])
            )
            if key.method in PICKLING_METHODS and not failed and any(unconfirmed):
                requests.append(SessionRequest(replace(self._rerun(key), thorough=True)))
        self.scheduler.run(requests)

    def _confirm_resumes(self) -> None:
        """Make the other start methods resume every way, if that showed a fault only under fork.

        A fault that also shows without workers needs no such run.
        """

        def differs(key: RunKey, method: str) -> bool:
            events = self._events.get(key._replace(method=method), [])
            return any(
                isinstance(event, Resumed) and event.way != "once" and event.differs
                for event in events
            )

        keys = {
            key
            for key in self._events
            if key.method in PICKLING_METHODS and not differs(key, key.method)
            if differs(key, "fork") and not differs(key, NO_WORKERS)
        }
        done = frozenset(self._events.keys() - keys)
        for method in {key.method for key in keys}:
            task = replace(self._task(method), done=done, thorough=True)
            self.scheduler.run([SessionRequest(task)])

    def _met_fork_only_lock(self, key: RunKey) -> bool:
        """Whether the run could not send a lock, which another default start method would mend."""
        for event in self._events[key]:
            if (
                isinstance(event, evidence.RoundTrip)
                and not self.scheduler.loaders[key.rank, key.loader].pinned_method
                and any(culprit.error.message == FORK_ONLY_LOCK for culprit in event.culprits)
            ):
                return True
        return False

    def _relaunch_for_fork_only_locks(self) -> None:
        """Repeat the runs that failed on a lock made for fork, with spawn as the default.

        There, the same program makes locks that can be sent.
        """
        keys = {key for key in self._events if self._met_fork_only_lock(key)}
        if keys:
            task = replace(self._task(*self.methods), done=frozenset(self._events.keys() - keys))
            self.scheduler.run([SessionRequest(task, default_method="spawn")])

    def _play_deferred_own_code(self) -> None:
        """Make the passes over the user's own loader that a session without fork left undone."""
        for key, events in self._events.items():
            if NeedsAnotherSession() in events:
                self._progress(f"{key.method}: running the loader's own code")
                events.remove(NeedsAnotherSession())
                events += events_of_own_code(self._supervisor, self.target, key)

    def _compare_two_starts(self) -> None:
        """Start the command twice more for a loader whose batches may escape its seeds."""
        for key, events in self._events.items():
            if not any(isinstance(event, MayEscapeSeeds) for event in events):
                continue
            loader = self.scheduler.loaders[key.rank, key.loader]
            in_use = key._replace(method=loader.pinned_method or PLATFORM_START_METHOD)
            own_key = in_use if loader.workers else key
            own_events = self._events.get(own_key, [])
            if own_events and not any(isinstance(event, evidence.Failure) for event in own_events):
                self._progress("starting your program twice more, to compare its batches")
                if differ := compare_two_starts(self._supervisor, self.target, own_key):
                    events.append(differ)

    def _stops(self, key: RunKey) -> list[evidence.Stopped]:
        """The run's crashes and hangs inside a known sample."""
        stops = (event for event in self._events[key] if isinstance(event, evidence.Stopped))
        return [stop for stop in stops if stop.index and stop.stage == stages.SAMPLE]

    def _failures_after_writes(self, key: RunKey) -> list[evidence.SampleFailed]:
        """One for each error of the run's samples, if its workers may have broken a file."""
        if not self._has(key, evidence.WorkerWroteFiles):
            return []
        failures = (one for one in self._events[key] if isinstance(one, evidence.SampleFailed))
        return list({(one.error.type, one.error.source): one for one in failures}.values())

    def _read_alone(self, key: RunKey, labels: set[str]) -> None:
        """Read these samples in a new start, and add the outcome to the run without workers."""
        indices = []
        for text in sorted(labels):
            with suppress(UsageError):
                indices += parse_index(text)
        if not indices:
            return
        before = self._events[key]
        task = replace(self._rerun(key), only={key.loader: tuple(indices)})
        self.scheduler.run([SessionRequest(task)])
        failures = [one for one in self._events[key] if isinstance(one, evidence.SampleFailed)]
        passed = labels.difference(failure.index for failure in failures)
        outcome: Sequence[Event] = self._stops(key) or [evidence.ReadAlone(tuple(passed))]
        self._events[key] = [*before, *failures, *outcome]

    def _try_samples_without_workers(self) -> None:
        """Read without workers each sample that crashed or hung a worker, or failed after writes.

        The run without workers may not have reached it.
        """
        for run in chosen_runs(self.scheduler, self.options):
            key = RunKey(run.rank, run.loader.number, run.method)
            if run.method != NO_WORKERS or run.complete or run.skipped:
                continue
            own = self._stops(key)
            stops = [stop for peer in self._peers(key) for stop in self._stops(peer)]
            # Once a hang is known, a second one is not worth the wait.
            if own:
                stops = [stop for stop in stops if isinstance(stop, evidence.Died)]
            labels = {stop.index for stop in stops} - {stop.index for stop in own}
            for peer in self._peers(key):
                labels.update(failure.index for failure in self._failures_after_writes(peer))
            self._read_alone(key, set(filter(None, labels)))

    def _read_past_stops(self) -> None:
        """Repeat each run that a sample crashed or hung, leaving out the samples known to do so."""
        earlier: dict[RunKey, list[evidence.Stopped]] = defaultdict(list)
        for _ in range(MOST_RESTARTS):
            stopped = {key: stops for key in self._events if (stops := self._stops(key))}
            requests = []
            for key, stops in stopped.items():
                # When the start method itself is at fault, every sample would stop it.
                if key._replace(method=NO_WORKERS) in stopped:
                    earlier[key] += stops
                    skipped = frozenset(stop.index or "" for stop in earlier[key])
                    requests.append(SessionRequest(replace(self._rerun(key), skipped=skipped)))
            self.scheduler.run(requests)
        for key, stops in earlier.items():
            self._events[key] = [*stops, *self._events[key]]

    def collect(self) -> None:
        """Make all the runs of the check. `gathered` then gives the evidence."""
        if self.target.is_launched:
            of_command = isinstance(self.target.source, Command)
            task = replace(self._task(*self.methods), shares_starts=of_command)
            self.scheduler.run([SessionRequest(task)])
            self._confirm_with_fresh_starts()
            self._relaunch_for_fork_only_locks()
            self._repeat_spoilt_runs()
        else:
            # The slowest to start go first, once the build without workers has succeeded.
            order = sorted(self.methods, key=lambda method: method == "fork")
            self.scheduler.run([self._first_request(method) for method in order])
            while self.drop_unconfirmed_runs():
                task = replace(self._task("forkserver"), done=frozenset(self._events))
                self.scheduler.run([SessionRequest(task)])
            self._confirm_alone()
            self._confirm_repeats()
        if self.options.in_loader is not None and not chosen_labels(self.scheduler, self.options):
            raise no_such_loader(self.options.in_loader, labels_found(self.scheduler))
        self._confirm_resumes()
        self._play_deferred_own_code()
        self._compare_two_starts()
        self._try_samples_without_workers()
        if self.options.full:
            self._read_past_stops()

    def gathered(self, original: Target) -> Evidence:
        """What has been gathered so far. `original` is the target before it was copied."""
        of_command = isinstance(self.target.source, Command)
        runs = runs_to_report(self.scheduler, self.options, of_command, original)
        gaps = (*self.scheduler.gaps, *map(evidence.NotChecked, self._supervisor.abandoned_samples))
        return Evidence(tuple(runs), self.options, gaps, of_command)
