from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, raised_with

PHRASES = (
    "Cannot re-initialize CUDA in forked subprocess",
    "Cannot re-initialize XPU in forked subprocess",
    "CUDA error: initialization error",
    "cudaErrorInitializationError",  # CuPy.
    "CUDA failure 3: initialization error",  # onnxruntime.
    "CUDA initialized before forking",  # Numba.
)


def detect(run: Run, case: Case) -> Faults:
    failures = raised_with(run, *PHRASES)
    if run.method != "fork" or not failures:
        return
    error = failures[0].error
    touch = run.launched.cuda_touched_at
    detail = (
        "In training the main process has touched CUDA by then: torch.cuda.is_available() or "
        "pin_memory=True is enough for that."
    )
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
        source=error.source,
        explains=tuple(failures),
    )


RULE = Rule("cuda-before-fork", "error", detect, errors=PHRASES)
