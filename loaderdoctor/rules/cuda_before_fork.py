from collections.abc import Iterator

from loaderdoctor.model import evidence
from loaderdoctor.model.code import innermost_of_yours
from loaderdoctor.model.evidence import Run
from loaderdoctor.rules.base import Case, Fault, Fix, Rule, raised_with

_PHRASES = ("Cannot re-initialize CUDA in forked subprocess", "CUDA error: initialization error")


def detect(run: Run, case: Case) -> Iterator[Fault]:
    failures = raised_with(run, *_PHRASES)
    if run.method != "fork" or not failures:
        return
    error = failures[0].error
    launched = run.first(evidence.Launched)
    touch = launched.cuda_touched_at if launched else None
    detail = "The main process had already touched CUDA; pin_memory=True is enough for that."
    if touch:
        detail = f"The main process had touched CUDA at {touch.location}: {touch.code}"
    yield Fault(
        None,
        "a forked worker uses CUDA after the main process did",
        Fix(
            "Return CPU tensors, and move each batch to the GPU in the training loop. If workers "
            'must use the GPU, pass multiprocessing_context="spawn" to the DataLoader.'
        ),
        detail=detail,
        symptom=f'"{error.type}: {error.message.partition(". ")[0]}".',
        source=innermost_of_yours(error.frames),
        explains=tuple(failures),
    )


RULE = Rule("cuda-before-fork", "error", detect, errors=_PHRASES)
