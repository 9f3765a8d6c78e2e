"""Skips the runs that a probe of a live object cannot judge, and gives the reason.

It runs in the supervisor.
"""

from collections.abc import Iterator
from dataclasses import replace

from loaderdoctor.checking.planning.platforms import why_left_out
from loaderdoctor.frameworks.containers import makes_its_loaders
from loaderdoctor.model import evidence
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import Event, NotChecked
from loaderdoctor.model.options import NO_WORKERS, PICKLING_METHODS, START_METHODS, CheckOptions
from loaderdoctor.model.runs import Run
from loaderdoctor.pickling import twins
from loaderdoctor.pickling.search import dry_run, search
from loaderdoctor.pickling.tracer import FORK_ONLY_LOCK
from loaderdoctor.targets.live import Live
from loaderdoctor.targets.target import Target

_FACTORY = "Pass a function that builds the target"
_SPEC = "Name the target as 'module:function'"


def _skipped(run: Run, reason: str) -> Run:
    return replace(run, events=(NotChecked(reason, whole_run=True),))


def _without_fork_only_locks(run: Run) -> Run:
    """Drop the culprits that are locks made for fork, and skip the run if it has no others.

    Under another default start method, the same code would have made a lock that travels.
    """
    trip = run.first(evidence.RoundTrip)
    if not trip:
        return run
    others = tuple(culprit for culprit in trip.culprits if culprit.error.message != FORK_ONLY_LOCK)
    if len(others) == len(trip.culprits):
        return run
    if not others:
        return _skipped(
            run, f"{trip.culprits[0].path} was made for fork in this process. {_FACTORY}"
        )
    events = (replace(trip, culprits=others) if event is trip else event for event in run.events)
    return replace(run, events=tuple(events))


def _session_lacked_cuda(run: Run) -> bool:
    """Whether the session itself, and not a worker, failed to initialise CUDA."""
    in_session: list[evidence.Raised] = [*run.all(evidence.StartFailed)]
    if run.method == NO_WORKERS:
        in_session = run.all(evidence.Raised)
    elif run.method in PICKLING_METHODS:  # Taking a CUDA batch from a worker needs CUDA too.
        in_session += run.all(evidence.ReceiveFailed)
    messages = (failure.error.message for failure in in_session)
    return any("CUDA" in message and "initiali" in message for message in messages)


def _has_callers_connection(peers: list[Run], target: Target) -> bool:
    """Whether some run shows that the target holds a connection that the caller opened."""
    events = [event for peer in peers for event in peer.events]
    if any(isinstance(event, evidence.ConnectionCut) for event in events):
        return True
    return target.is_built_already and any(
        isinstance(event, evidence.HandleShared) and event.medium == "connection"
        for event in events
    )


def _hung_for_lack_of_threads(run: Run, peers: list[Run]) -> bool:
    """Whether the run without workers hung only because a fork has none of the caller's threads."""
    stalls = run.all(evidence.Stalled)
    if run.method != NO_WORKERS or not stalls:
        return False
    spawned = [peer for peer in peers if peer.method in PICKLING_METHODS]
    on_thread = any(stall.waits_for_thread for stall in stalls)
    hangs_anyway = any(peer.all(evidence.Stalled) for peer in spawned)
    if (run.waits_on or on_thread) and not hangs_anyway:
        return True
    return any(peer.complete for peer in spawned)


def _missed_another_process(run: Run, peers: list[Run], target: Target) -> bool:
    """Whether the run may have failed as its shared memory is a copy, or its queues are cut."""
    alone = [peer for peer in peers if peer.all(evidence.HoldsSharedMemory)]
    if not (alone and target.forks_caller):
        return False
    hangs_anyway = bool(run.all(evidence.Stalled) and alone[0].all(evidence.Stalled))
    found_no_more = any(failure.error.type == "EOFError" for failure in run.all(evidence.Raised))
    has_other_cause = run.waits_on is not None and run.waits_on.kind != "process-lock"
    return found_no_more or (hangs_anyway and target.is_built_already and not has_other_cause)


def _in_forked_caller(run: Run, peers: list[Run], target: Target) -> Run:
    """The run, less what came of its session being a fork of the user's process."""
    if _session_lacked_cuda(run):
        return _skipped(run, f"a copy of this process cannot use CUDA. {_SPEC}")
    if _has_callers_connection(peers, target):
        reason = f"the target's open connection was left untouched. {_FACTORY}"
        if run.method == NO_WORKERS and run.all(evidence.Failure):
            return _skipped(run, reason)
        if not run.skipped and run.method != NO_WORKERS:
            stale = (evidence.Retried, evidence.Compared)
            kept = (event for event in run.events if not isinstance(event, stale))
            run = replace(run, events=(*kept, NotChecked(f"some comparisons, as {reason}")))
    advice = _FACTORY if target.is_built_already else _SPEC
    if _missed_another_process(run, peers, target):
        reason = (
            "it may need another process, and a probe leaves your queues and shared memory alone"
        )
        return _skipped(run, f"{reason}. {advice}")
    if _hung_for_lack_of_threads(run, peers):
        return _skipped(run, f"a copy of this process lacks its threads. {advice}")
    if target.is_built_already and target.caller and target.caller.start_method == "fork":
        return _without_fork_only_locks(run)
    return run


def _on_a_copy(run: Run, peers: list[Run]) -> Run:
    """The run, less what came of its session having only a pickled copy of the target."""
    alone = next(peer for peer in peers if peer.method == NO_WORKERS)
    for failure in alone.all(evidence.SampleFailed):
        if failure.position == 0 and not run.skipped:
            reason = (
                f"a copy of the target raises {failure.error}, perhaps for being a copy. {_SPEC}"
            )
            return _skipped(run, reason)
    if run.method == NO_WORKERS or run.skipped:
        return run
    gap = NotChecked(f"lost state and shared handles, as only a copy could be probed. {_SPEC}")
    return replace(run, events=(*run.events, gap))


def within_live_limits(runs: list[Run], target: Target) -> list[Run]:
    """The runs, with NotChecked in place of what a probe of a live object cannot judge."""

    def limited(run: Run) -> Run:
        peers = [peer for peer in runs if peer.loader.number == run.loader.number]
        if any(peer.launched.in_fork for peer in peers):
            return _in_forked_caller(run, peers, target)
        is_copy = target.is_built_already and not target.forks_caller
        return _on_a_copy(run, peers) if is_copy else run

    return [limited(run) for run in runs]


def searched_in_place(target: Target, options: CheckOptions, problem: UsageError) -> Iterator[Run]:
    """Runs for a target that cannot even be copied, made by searching it in this process.

    What stops cloudpickle stops a worker too. `problem` is raised if the search finds no culprit.

    This process has no private view of the files, so code that may write is not run here.
    """
    assert isinstance(target.source, Live)
    if makes_its_loaders(target.source.get()):
        raise problem
    for number, parts in enumerate(target.build()):
        may_write = twins.loading_may_write(dry_run(tuple(parts.sent.values())))
        culprits = search(parts.sent, load=not may_write)
        if not culprits:
            raise problem
        reason = f"no probe could get a copy of the target; it was only searched. {_FACTORY}"
        failed = (
            evidence.StartFailed(culprits[0].error),
            evidence.RoundTrip(parts=(), culprits=tuple(culprits), pickled_bytes=0),
        )
        for method in START_METHODS:
            events: tuple[Event, ...] = (NotChecked(reason, whole_run=True),)
            if left_out := why_left_out(method, options):
                events = (left_out,)
            elif method in PICKLING_METHODS:
                events = failed
            yield Run(method, parts.describe(number), events)
