"""Tells the trouble in a run that the check itself may have caused from that of the loader.

It runs in the supervisor.
"""

from collections.abc import Iterable, Iterator

from loaderdoctor.model import evidence, stages
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.lifetime import ErrorsCaught
from loaderdoctor.private_files.areas import WAY_OUT
from loaderdoctor.rules.shm_too_small import is_out_of_commit


def failure_marks(events: list[Event]) -> set[object]:
    """A mark for each of a run's failures that another probe could have caused.

    It could have done so by rewriting files or taking memory. Two runs get equal marks for the same
    failure, and a bare object() is a mark that no other run can confirm.
    """
    own_cause = (evidence.HandleShared, evidence.WorkerFailed, evidence.StartFailed)
    marks: set[object] = set()
    for event in events:
        if isinstance(event, evidence.WorkerFailed) and event.error.type == "FileNotFoundError":
            return {object()}  # Another probe may have removed it as it ended.
        if isinstance(event, evidence.Raised) and is_out_of_commit(event.error):
            return {object()}
        if isinstance(event, own_cause) or (
            isinstance(event, evidence.StateCompared) and event.gaps
        ):
            return set()
        if isinstance(event, (evidence.SampleFailed, evidence.CollateFailed, evidence.Died)):
            marks.add((type(event), event.index))
        elif isinstance(event, evidence.SlowBatch) or (
            isinstance(event, evidence.Compared) and event.differing
        ):
            marks.add(object())
        elif isinstance(event, evidence.SendFailed) and event.error.type == "RuntimeError":
            marks.add(event.error.message)  # Shared memory may have run out.
    return marks


def _not_checked_for_own_stop(
    stop: evidence.Stopped, finished_readers: set[int | None]
) -> evidence.NotChecked:
    """What is left unchecked by a crash or a hang in work of our own."""
    how = "crashed" if isinstance(stop, evidence.Died) else "hung"
    if stop.stage == stages.ROUND_TRIP:
        what = "the search"
    elif stop.worker in finished_readers or (finished_readers and stop.worker is None):
        what = "reading samples a second time"
    else:
        return evidence.NotChecked(f"our own look at a sample {how} in mid-epoch", whole_run=True)
    return evidence.NotChecked(f"the checks that rely on {what}, as that {how}")


def _read_wrongly(event: Event) -> bool:
    if isinstance(event, evidence.Compared):
        return bool(event.differing)
    return isinstance(event, (evidence.SampleFailed, evidence.CollateFailed, ErrorsCaught))


def gaps_from_unseen_writes(events: list[Event], of_all_runs: Iterable[Event]) -> list[Event]:
    """NotChecked, if the run may have read a cache without what another process wrote into it."""
    if not any(map(_read_wrongly, events)):
        return []
    writes = (event for event in of_all_runs if isinstance(event, evidence.WriteUnseen))
    return [evidence.NotChecked(f"{write.reason}. {WAY_OUT}", whole_run=True) for write in writes]


def gaps_from_reading_nothing(events: list[Event], of_all_runs: Iterable[Event]) -> list[Event]:
    """NotChecked, if the run ended without trouble only because no run found a sample."""
    has_trouble = any(isinstance(event, (evidence.Failure, ErrorsCaught)) for event in events)
    has_ended = any(isinstance(event, evidence.Read) and event.complete for event in events)
    found_any = any(isinstance(event, evidence.Read) and event.samples for event in of_all_runs)
    if has_trouble or found_any or not has_ended:
        return []
    reason = "the loader gave no samples. Check the path or filter that it was given"
    return [evidence.NotChecked(reason, whole_run=True)]


def excused(events: list[Event]) -> Iterator[Event]:
    """A run's events, with NotChecked in place of trouble that is not the loader's fault.

    That is trouble in reads of our own, or from a lack of memory.
    """
    start_failures = (evidence.StartFailed, evidence.WorkerFailed)
    if any(
        isinstance(event, start_failures) and event.error.type == "MemoryError" for event in events
    ):
        reason = "memory ran out while workers were starting"
        events = [*events, evidence.NotChecked(reason, whole_run=True)]
    gaps = [event for event in events if isinstance(event, evidence.NotChecked) and event.whole_run]
    if gaps:
        # What follows a failure of ours proves nothing. The size of the pickle still holds.
        yield gaps[0]
        for event in events:
            if isinstance(event, evidence.RoundTrip) and not event.culprits:
                yield event
        return
    finished_readers = {event.worker for event in events if isinstance(event, evidence.Read)}
    for event in events:
        if isinstance(event, evidence.Stopped) and (
            event.stage in stages.OUR_OWN
            or (event.stage == stages.IDLE and event.worker in finished_readers)
        ):
            yield _not_checked_for_own_stop(event, finished_readers)
        else:
            yield event
