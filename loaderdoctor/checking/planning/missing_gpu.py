"""Skips the runs that failed only because this machine has no GPU. It runs in the supervisor."""

from dataclasses import replace

from loaderdoctor.model.evidence import NotChecked
from loaderdoctor.model.runs import Run
from loaderdoctor.rules.base import raised_with
from loaderdoctor.rules.cuda_before_fork import PHRASES

_NO_GPU = (
    "Found no NVIDIA driver",
    "No CUDA GPUs are available",
    "No HIP GPUs are available",
    "Torch not compiled with CUDA enabled",
)


def without_gpu_failures(runs: list[Run]) -> list[Run]:
    """The runs, with those that found no GPU marked as not checked.

    This is done only for a loader whose use of the GPU is reported under fork, so that it never
    passes.
    """
    reported = {run.loader.number for run in runs if raised_with(run, *PHRASES)}
    skipped = NotChecked("the loader uses CUDA, and this machine has no GPU", whole_run=True)
    return [
        replace(run, events=(skipped,))
        if run.loader.number in reported and raised_with(run, *_NO_GPU)
        else run
        for run in runs
    ]
