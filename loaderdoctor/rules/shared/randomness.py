"""Shared by the rules about repeated random numbers. It runs in the supervisor."""

from loaderdoctor.model.code import Place
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.frameworks import MINDSPORE
from loaderdoctor.model.harms import SharedRandomness
from loaderdoctor.model.remedies import SeedInWorkers, VaryWorkerSeeds
from loaderdoctor.model.runs import Run
from loaderdoctor.model.words import path_shape
from loaderdoctor.rules.base import Fault, Fix

_WITHOUT_INIT_FN = (
    "Call mindspore.dataset.config.set_seed(...) before you iterate. MindSpore seeds random and "
    "numpy.random in each worker only once a seed is set."
)


def _fix(shared: SharedRandomness, run: Run) -> Fix:
    """How to give each worker and epoch its own random numbers, for this kind of generator."""
    if run.loader.framework == MINDSPORE:
        if shared.is_global:
            return Fix(_WITHOUT_INIT_FN)
        return Fix(f"Draw from numpy.random instead. {_WITHOUT_INIT_FN}")
    title = run.framework.title
    own_seed = run.framework.worker_seed("get_worker_info()")
    in_init = f"in a worker_init_fn, from the seed that {title} gives each worker in each epoch"
    init_fn = shared.seeded_at
    seedings = (shared.seeding,) if shared.seeding else ()
    remedy = SeedInWorkers(seedings, init_fn, run.loader.reads_at)
    if shared.place is None:
        text = f"Seed the native library that your samples use {in_init}."
        if not shared.uses_opencv:
            return Fix(text)
        return Fix(f"{text} If it is OpenCV, this does so.", remedies=(remedy,))
    if shared.is_global:
        return Fix(
            f"Remove this seeding: {title} already seeds random, NumPy and itself "
            f"differently in each worker and epoch. If you must seed, start from {own_seed}.",
            remedies=(VaryWorkerSeeds(init_fn),) if init_fn and init_fn.yours else (),
        )
    if shared.seeding:
        return Fix(f"Seed {shared.seeding.place.path} {in_init}.", remedies=(remedy,))
    return Fix(
        f"In a worker, seed it with {own_seed}, which differs in each worker and epoch. Or "
        f"draw from the global generators, which {title} seeds."
    )


def _place_to_name(shared: SharedRandomness) -> Place | None:
    """The object that a finding names for the generator.

    A library's pipeline stands for all the generators inside it.
    """
    return shared.seeding.place if shared.seeding else shared.place


def culprit_path(shared: SharedRandomness) -> str | None:
    """The path to blame for repeated random numbers, or None for a hidden generator."""
    if shared.seeded_at and shared.is_global:
        return "worker_init_fn"
    if shared.place and "<locals>" in shared.place.path:
        return "dataset"
    place = _place_to_name(shared)
    return place.path if place else None


def randomness_fault(
    shared: SharedRandomness, run: Run, harm: str, detail: str, explains: list[Event]
) -> Fault:
    """The fault for repeated random numbers. Its message is `harm`, and then their origin."""
    path = culprit_path(shared)
    place = _place_to_name(shared)
    by_init = path == "worker_init_fn"
    source = None
    if by_init:
        origin = "after worker_init_fn has seeded them"
    elif place:
        origin = f"from {place.path}"
        source = place.source
    else:
        origin = "from a generator inside a native library"
    return Fault(
        path,
        f"{harm} {origin}",
        _fix(shared, run),
        detail=detail,
        symptom="no error, but less varied augmentation than you think.",
        source=source or shared.seeded_at or run.loader.reads_at,
        also_at=("worker_init_fn",) if shared.seeded_at and not by_init else (),
        key=path_shape(path or ""),
        explains=tuple(explains),
    )
