"""Shared by the rules about a process that died or hung. It runs in the supervisor."""

from loaderdoctor.model import stages
from loaderdoctor.model.evidence import Stopped
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.model.runs import Run
from loaderdoctor.rules.base import Case, Fault, Fix, sample_path

_PATH_AND_ACTIVITY_BY_STAGE = {
    stages.COLLATE: ("collate_fn", "collate_fn"),
    stages.INIT: ("worker_init_fn", "worker_init_fn"),
    stages.SAMPLER: ("sampler", "the sampler"),
    stages.LOAD: (None, "loading the dataset in a worker"),
    stages.START: (None, "starting the workers"),
}


def stop_fault(stop: Stopped, run: Run, case: Case, outcome: str, symptom: str, fix: Fix) -> Fault:
    """The fault for a process that died or hung.

    Its message is what the process was doing, and then `outcome`.
    """
    path, activity = _PATH_AND_ACTIVITY_BY_STAGE.get(
        stop.stage, (None, "passing a batch to the main process")
    )
    if stop.stage == stages.SAMPLE:
        path = sample_path(stop.index)
        activity = f"reading {path}"
    everywhere = case.also_without_workers(run, stop)
    source = stop.source
    return Fault(
        path,
        f"{activity} {outcome}",
        fix,
        without_workers=everywhere,
        symptom=symptom,
        source=source,
        stack=stop.stack,
        key=(stop.stage, source.function if source else None, everywhere),
        explains=(stop,),
        everywhere=everywhere and run.method != NO_WORKERS,
    )
