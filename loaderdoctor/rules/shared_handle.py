from loaderdoctor.model.code import PATHS_LISTED
from loaderdoctor.model.evidence import Compared, Event, HandleShared
from loaderdoctor.model.harms import EpochCompared, Mutated
from loaderdoctor.model.words import path_shape
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, describe_failure
from loaderdoctor.rules.shared.fixes import open_in_each_process

_DETAILS = {
    "file": "The main process opened it, and forked workers share its position, so one worker's "
    "seek moves another's read.",
    "connection": "The main process opened it, so one worker can receive the reply to another's "
    "request.",
}


def _harm(run: Run, case: Case) -> tuple[str, list[Event]]:
    compared = [one for one in run.all(Compared) if one.differing or not one.same_count]
    failures = case.only_with_workers(run)
    consequences: list[Event] = [*failures, *compared, *run.all(EpochCompared), *run.all(Mutated)]
    if failures:
        return f"{describe_failure(failures[0])}, or wrong data with no error.", consequences
    for one in compared:
        wrong = f"{one.differing:,} of {one.samples:,} samples differed from a read without workers"
        return f"no error, but {wrong if one.differing else 'samples are lost'}.", consequences
    return "", consequences


def _is_risky(handle: HandleShared, run: Run, handles: list[HandleShared]) -> bool:
    """A race can come out right, so wrong data is not required, unless something prevents it."""
    workers = run.launched.workers
    if not handle.use_seen or handle.locked or handle.place is None or workers < 2:
        return False
    if handle.medium == "connection":
        return handles.count(handle) > 1  # Each worker that reads from it reports it.
    one_file_each = run.loader.shape == "stream" and len(handles) >= workers
    return not one_file_each


def _descriptor_numbers(case: Case) -> list[HandleShared]:
    """A bare descriptor pickles as a number, which means nothing to a spawned worker."""
    handles = case.runs["fork"].all(HandleShared)
    return [one for one in handles if one.place and one.place.type_name == "int"]


def detect(run: Run, case: Case) -> Faults:
    symptom, consequences = _harm(run, case)
    handles = run.all(HandleShared) or (_descriptor_numbers(case) if symptom else [])
    blamed = [one for one in handles if _is_risky(one, run, handles)]
    if symptom and not blamed:
        blamed = [one for one in handles if one.use_seen] or handles
    groups: dict[str, list[HandleShared]] = {}
    for handle in dict.fromkeys(blamed):
        shape = path_shape(handle.place.path) if handle.place else ""
        groups.setdefault(shape, []).append(handle)
    for shape, (first, *others) in groups.items():
        place = first.place
        what = "file position" if first.medium == "file" else "connection"
        yield Fault(
            place.path if place else None,
            f"workers read through one {what}{f', {place.path}' if place else ''}",
            open_in_each_process(place)
            if place
            else Fix("Open the file on first use in each process, not before workers start."),
            detail=_DETAILS[first.medium],
            symptom=symptom or "no error. Samples are wrong whenever two workers read at once.",
            source=place.source if place else None,
            also_at=tuple(one.place.path for one in others[:PATHS_LISTED] if one.place),
            count=1 + len(others),
            key=shape,
            explains=(*consequences, *handles),
        )


RULE = Rule(
    "shared-handle",
    "error",
    detect,
    errors=(
        "Bad magic number for file header",
        "Bad CRC-32",
        "while decompressing data",
        "decryption failed or bad record mac",
        "Commands out of sync",
    ),
)
