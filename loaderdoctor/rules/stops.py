"""Shared by the rules about a process that died or hung."""

from loaderdoctor.model import evidence
from loaderdoctor.model.code import innermost_of_yours
from loaderdoctor.model.evidence import Run
from loaderdoctor.rules.base import NOT_A_WORKER_PROBLEM, Case, Fault, Fix, sample_path

_STAGES = {
    "collate": ("collate_fn", "collate_fn"),
    "init": ("worker_init_fn", "worker_init_fn"),
    "sampler": ("sampler", "the sampler"),
    "load": (None, "loading the dataset in a worker"),
    "start": (None, "starting the workers"),
}


def stop_fault(
    stop: evidence.Stopped, run: Run, case: Case, outcome: str, symptom: str, fix: Fix
) -> Fault:
    path, activity = _STAGES.get(stop.stage, (None, "passing a batch to the main process"))
    if stop.stage == "sample":
        path = sample_path(stop.index)
        activity = f"reading {path}"
    everywhere = case.also_without_workers(run, stop)
    source = innermost_of_yours(stop.stack)
    return Fault(
        path,
        f"{activity} {outcome}",
        fix,
        detail=NOT_A_WORKER_PROBLEM if everywhere else "It does not happen with num_workers=0.",
        symptom=symptom,
        source=source,
        stack=stop.stack,
        key=(stop.stage, source and source.function),
        explains=(stop,),
        everywhere=everywhere and run.method != "none",
    )
