"""Shared by the rules about repeated random numbers."""

from loaderdoctor.model.evidence import Event, Run
from loaderdoctor.model.harms import SharedRandomness
from loaderdoctor.model.words import path_shape
from loaderdoctor.rules.base import Fault, Fix

_SEEDING = {"Random": "random.Random({})", "RandomState": "np.random.RandomState({} % 2**32)"}
_SEED = "get_worker_info().seed"


def _fix(shared: SharedRandomness) -> Fix:
    place = shared.place
    if place is None:
        return Fix(
            "Seed that library in a worker_init_fn, from the seed that torch gives each worker "
            "in each epoch. For OpenCV:",
            f"def seed_worker(worker_id):\n    cv2.setRNGSeed({_SEED} % 2**31)",
        )
    if "<locals>" in place.path:
        return Fix(f"In a worker, seed it with {_SEED}, which differs in each worker and epoch.")
    if shared.is_global:
        return Fix(
            "Remove this seeding: torch already seeds random, NumPy and itself differently in "
            f"each worker and epoch. If you must seed, start from {_SEED}."
        )
    new = _SEEDING.get(place.type_name, "np.random.default_rng({})").format("info.seed")
    target = f"info.{place.path}" if place.path.startswith("dataset") else place.path
    line = f"{target} = {new}"
    if place.kind == "torch-generator":
        line = f"{target}.manual_seed(info.seed)"
    if place.path.startswith("collate_fn"):
        return Fix(
            f"Have it draw from the global generators, or make it from {_SEED} on first use."
        )
    return Fix(
        f"Seed `{place.attribute or place.path}` in a worker_init_fn, from the seed that torch "
        "gives each worker in each epoch.",
        f"def seed_worker(worker_id):\n    info = get_worker_info()\n    {line}",
    )


def culprit_path(shared: SharedRandomness) -> str | None:
    if shared.seeded_at and shared.is_global:
        return "worker_init_fn"
    if shared.place and "<locals>" in shared.place.path:
        return "dataset"
    return shared.place.path if shared.place else None


def randomness_fault(
    shared: SharedRandomness, run: Run, harm: str, detail: str, explains: list[Event]
) -> Fault:
    path = culprit_path(shared)
    origin = (
        f"from {shared.place.path}" if shared.place else "from a generator inside a native library"
    )
    by_init = path == "worker_init_fn"
    return Fault(
        path,
        f"{harm} {'after worker_init_fn has seeded them' if by_init else origin}",
        _fix(shared),
        detail=detail,
        symptom="no error, but less varied augmentation than you think.",
        source=(None if by_init or not shared.place else shared.place.source)
        or shared.seeded_at
        or run.loader.reads_at,
        also_at=("worker_init_fn",) if shared.seeded_at and not by_init else (),
        key=path_shape(path or ""),
        explains=tuple(explains),
    )
