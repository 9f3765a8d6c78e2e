"""Reports state of the main process that a spawned worker lacks, so that it fails or misreads.

It runs in the supervisor.
"""

from loaderdoctor.model import evidence
from loaderdoctor.model.code import PATHS_LISTED
from loaderdoctor.model.evidence import Event, StateGap
from loaderdoctor.model.harms import EpochCompared
from loaderdoctor.model.options import PICKLING_METHODS
from loaderdoctor.model.remedies import RebuildInWorker, SendClassAttribute
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, describe_failure

_NO_GROUP = "process group has not been initialized"
_DETAILS = {
    "global": "A spawned worker imports modules afresh, so it gets the value from import time.",
    "class": "Pickle sends an instance's attributes, not its class's, so a spawned worker gets "
    "the value from import time.",
    "instance": "It is left out of the pickle, or changed on the way, and is not restored.",
    "library": "It pickles without an error, but its library leaves part of it out.",
}


def _fix(gap: StateGap | None, run: Run) -> Fix:
    """How to get the state into a worker, by where it is kept. `gap` is None if none was found."""
    at_start = run.framework.as_a_worker_starts
    if gap is None:
        return Fix(f"Repeat the set-up that your script does at run time {at_start}.")
    name = gap.place.attribute
    owner = gap.place.owner
    if name is None:
        return Fix(f"Set it again {at_start}.")
    if gap.home == "library":
        return Fix(
            f"Keep what `{name}` was made from, and make it again in "
            f"{owner or 'its owner'}.__setstate__ or on first use in each process."
        )
    if gap.home == "instance":
        return Fix(
            f"Keep `{name}` in {owner or 'its owner'}.__getstate__, or rebuild it in __setstate__.",
            remedies=(RebuildInWorker(gap.place),) if gap.missing else (),
        )
    if gap.home == "class":
        return Fix(
            f"Keep `{name}` on each {owner} instance instead of on the class, and read it through "
            "`self`.",
            remedies=(SendClassAttribute(gap.place),),
        )
    return Fix(
        f"Pass the value of `{name}` to the dataset and keep it as an attribute, or set it again "
        f"{at_start}."
    )


def _is_harmed(run: Run, case: Case) -> bool:
    """Whether the run's workers failed, or read other data, where the main process did not."""
    return bool(case.only_with_workers(run) or run.differing_fields)


def _gaps_in(run: Run) -> list[StateGap]:
    return [gap for compared in run.all(evidence.StateCompared) for gap in compared.gaps]


def lost_on_the_way(run: Run, forked_runs: list[Run]) -> list[StateGap]:
    """The state that a spawned worker lacks, and that forked workers have.

    Whatever differs in a forked worker too was changed on purpose.
    """
    on_purpose = {gap.place.path for forked in forked_runs for gap in _gaps_in(forked)}
    return [gap for gap in _gaps_in(run) if gap.place.path not in on_purpose]


def _without_process_group(failures: list[evidence.Raised]) -> Fault:
    """The fault of code that asks torch.distributed for its rank in a spawned worker."""
    return Fault(
        None,
        "a spawned worker has no process group",
        Fix("Ask for the rank and the world size in __init__, and keep them as attributes."),
        detail="Only the process that called init_process_group is in it, and its forks.",
        symptom=f"{describe_failure(failures[0])} from a worker.",
        source=failures[0].error.source,
        explains=tuple(failures),
    )


def detect(run: Run, case: Case) -> Faults:
    """Yield one fault if spawned workers fail or read other data, and forked ones do not."""
    if run.method not in PICKLING_METHODS:
        return
    forked = case.ran("fork")
    state = run.first(evidence.StateCompared)
    gaps = lost_on_the_way(run, [forked] if forked else [])
    failures = [
        failure for failure in case.only_with_workers(run) if isinstance(failure, evidence.Raised)
    ]
    if forked and not forked.all(evidence.HandleShared):
        failures = [failure for failure in failures if not forked.all(type(failure))]
    compared = run.first(evidence.Compared)
    differing_fields = run.differing_fields - (forked.differing_fields if forked else set())
    if not forked and state and state.worker_aware:
        differing_fields = set()
    if not (failures or differing_fields):
        return
    if asking := [failure for failure in failures if _NO_GROUP in failure.error.message]:
        yield _without_process_group(asking)
        return
    peers = case.runs_that_read(PICKLING_METHODS)
    if not gaps and not (forked and all(_is_harmed(peer, case) for peer in peers)):
        return

    explains: list[Event] = [*failures, *run.all(evidence.Compared), *run.all(EpochCompared)]
    if failures:
        symptom = f"{describe_failure(failures[0])} from a worker."
    elif compared:
        symptom = (
            f"no error, but {compared.differing:,} of {compared.samples:,} samples differed "
            "from a read without workers."
        )
    gap = gaps[0] if gaps else None
    if gap:
        how = "is missing" if gap.missing else "has another value"
        message = f"{gap.place.path} {how} in a worker"
        detail = _DETAILS[gap.home]
    else:
        message = "a spawned worker lacks some state of the main process"
        detail = (
            "Forked workers read the same samples correctly. The state may be inside a library, "
            "or be the order of a set of strings, which differs in each new process."
        )
    yield Fault(
        gap.place.path if gap else None,
        message,
        _fix(gap, run),
        detail=detail,
        symptom=symptom,
        source=gap.place.source if gap else None,
        stack=failures[0].error.frames if failures and not gap else (),
        also_at=tuple(other.place.path for other in gaps[1 : 1 + PATHS_LISTED]),
        count=max(1, len(gaps)),
        explains=tuple(explains),
    )


RULE = Rule(
    "state-lost", "error", detect, errors=("NameError: name", "object has no attribute", _NO_GROUP)
)
