"""Reports a reading process that dies, and a loader that stops for no other rule's reason.

It runs in the supervisor. The watcher also uses `fix_for` and INIT_FIX.
"""

from loaderdoctor.model import evidence, stages
from loaderdoctor.model.lifetime import RanAsWritten, StoodIn
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run
from loaderdoctor.rules.shared.stops import stop_fault

_NATIVE_FAULT = (
    "Native code failed at this line. Check this sample's file, and copy arrays that come from "
    "a read-only or closed memory map before you change them: np.array(view)."
)
_FIXES = {
    "SIGKILL": "The system usually sends this when memory runs out. Use fewer workers, let them "
    "prefetch fewer batches, or load less for each sample.",
    "SIGBUS": "Shared memory is full, or a mapped file was cut short. In Docker, raise --shm-size.",
    "SIGSEGV": _NATIVE_FAULT,
    "SIGABRT": _NATIVE_FAULT,
    "SIGFPE": _NATIVE_FAULT,
    "an access violation": _NATIVE_FAULT,
    "a stack overflow": _NATIVE_FAULT,
}


INIT_FIX = Fix("Repair this line. It runs in each worker, and never with num_workers=0.")
EXIT_FIX = Fix(
    "The worker had read its last batch, so no sample is at fault. Look at what runs as it exits: "
    "a __del__, an atexit handler or a library's thread. With persistent_workers=True, workers do "
    "not exit between epochs."
)


def fix_for(ending: str) -> Fix:
    """The advice for a process that ended this way, such as "SIGKILL"."""
    return Fix(_FIXES.get(ending, "Raise an exception instead of ending the process."))


def _deaths_to_report(run: Run) -> list[evidence.Died]:
    """The run's deaths, without those that repeat another or follow from one."""
    deaths = run.all(evidence.Died)
    # A process that calls sys.exit says so itself, with its stack, and is then seen to end.
    with_stack = {death.worker for death in deaths if death.stack}
    deaths = [death for death in deaths if death.stack or death.worker not in with_stack]
    # A worker that is idle when it dies was ended because of another.
    return [death for death in deaths if death.stage != stages.IDLE] or deaths


def _errors_in_own_code(run: Run, case: Case) -> Faults:
    """Yield a fault if a subclass's or wrapper's own code raises, and only with workers."""
    # A loader that is built for no workers may refuse them, and a live one may fail as a copy.
    can_tell = run.loader.workers and case.runs[NO_WORKERS].all(RanAsWritten)
    if not can_tell or run.launched.in_fork:
        return
    for stood_in in run.all(StoodIn):
        if error := stood_in.error:
            yield Fault(
                "loader",
                f"{run.loader.own_class}'s own code stops with {error}",
                Fix("Look at what this code does to the loader or its batches in each epoch."),
                detail="A stock DataLoader with the same parts works.",
                without_workers=False,
                source=error.source,
                stack=error.frames,
            )


def detect(run: Run, case: Case) -> Faults:
    """Yield a fault for each death, a failed worker_init_fn, and what else stopped the loader."""
    deaths = _deaths_to_report(run)
    for death in deaths:
        fix = fix_for(death.ending)
        symptom = f"{run.framework.worker_exit_symptom}."
        yield stop_fault(death, run, case, f"ends the process with {death.ending}", symptom, fix)
    failed_init = run.first(evidence.WorkerFailed)
    if failed_init:
        yield Fault(
            "worker_init_fn",
            f"worker_init_fn raises {failed_init.error}",
            INIT_FIX,
            source=failed_init.error.source,
            stack=failed_init.error.frames,
        )
    if not (failed_init or deaths):
        for received in run.all(evidence.ReceiveFailed):
            yield Fault(
                None,
                f"the loader stops with {received.error}",
                Fix("Run the loader alone with these settings to see the whole traceback."),
                stack=received.error.frames,
            )
    yield from _errors_in_own_code(run, case)


RULE = Rule(
    "worker-crash",
    "error",
    detect,
    errors=("exited unexpectedly", "is killed by signal", "segmentation fault"),
)
