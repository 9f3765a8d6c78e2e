"""The round trip of each part: its size, and the culprits inside it."""

import multiprocessing
import os
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from loaderdoctor.internals import pipes, tensors
from loaderdoctor.machine import limits
from loaderdoctor.model import stages
from loaderdoctor.model.code import Culprit, Error, Place
from loaderdoctor.model.evidence import LARGE_PICKLE_BYTES, RoundTrip
from loaderdoctor.model.report import Part
from loaderdoctor.model.words import is_within, size
from loaderdoctor.objects.arrays import byte_count, is_array, is_numpy
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.places import held_step, place_of
from loaderdoctor.objects.trail import Step, attribute_edge
from loaderdoctor.objects.walk import ITEMS_VISITED, attributes, items, length, walk
from loaderdoctor.pickling.guards import load_failures
from loaderdoctor.pickling.search import Loading, dry_run, search
from loaderdoctor.pickling.tracer import Tracer
from loaderdoctor.probe.runtime import session, workers
from loaderdoctor.probe.runtime.journal import Journal, get, put
from loaderdoctor.targets.parts import parts_of
from loaderdoctor.targets.recipe import Recipe, root_steps

_MANY_TENSORS = 50


class _Parcel:
    """Traces its contents while a real process is being started, so that descriptors pass too."""

    def __init__(self, objects: tuple[object, ...]) -> None:
        self.objects = objects
        self.tracer = Tracer(keep=True, for_child=True)

    def __reduce__(self) -> tuple[Any, ...]:
        self.tracer.trace(self.objects)
        return bytes, (self.tracer.take_stream(),)


def _load_in_child(stream: bytes, result: Path) -> None:
    put(result, load_failures(stream))
    os._exit(0)


def _loading_in(method: str, folder: Path) -> Loading:
    def load(objects: tuple[object, ...]) -> tuple[Tracer, dict[int, Error]]:
        parcel, result = _Parcel(objects), folder / f"{os.getpid()}.loaded"
        result.unlink(missing_ok=True)
        context: Any = multiprocessing.get_context(method)
        child = context.Process(target=_load_in_child, args=(parcel, result))
        try:
            with pipes.broken_pipe_if_child_dies(), workers.starting_helper(folder):
                child.start()
            child.join()
        except (OSError, ValueError, EOFError):
            pass  # The real start failed in the same way, and that is what gets reported.
        return parcel.tracer, get(result) or {}

    return load


def _sizes(tracer: Tracer) -> tuple[int, int]:
    return tracer.size, sum(obj.nbytes() for obj in tracer.lent if tensors.is_storage(obj))


def _part(step: Step, depth: int, culprits: list[Culprit], owners: list[Step], ok: bool) -> Part:
    tracer = dry_run(step.obj)
    # A bound method carries its object, whose culprits are reported under that object's path.
    paths = [step.safe_path] + [one.safe_path for one in owners if one.obj is _self_of(step.obj)]
    sides = {
        culprit.side
        for culprit in culprits
        for found_at in (culprit.path, *culprit.also_at)
        if any(is_within(found_at, path) for path in paths)
    }
    result = "ok" if ok else "not loaded"
    if tracer.failed or tracer.cut_short_by or "dump" in sides:
        result = "unpicklable"
    elif sides:
        result = "unloadable"
    return Part(step.safe_path, type_name(step.obj), depth, result, *_sizes(tracer))


def _self_of(obj: object) -> object:
    return obj.__self__ if type(obj).__name__ == "method" else None  # type: ignore[attr-defined]


def _heaviest(roots: list[Step], weigh: Callable[[Tracer], int]) -> Place:
    """Descend for as long as one member has most of the weight."""
    weight, step = max(((weigh(dry_run(root.obj)), root) for root in roots), key=itemgetter(0))
    seen = {id(step.obj)}
    while (length(step.obj) or 0) <= ITEMS_VISITED and not is_array(step.obj):
        named = ((attribute_edge(name), value) for name, value in attributes(step.obj).items())
        members = [
            Step(value, edge, step)
            for edge, value in (*named, *items(step.obj))
            if id(value) not in seen
        ]
        heavy = [(w, one) for one in members if (w := weigh(dry_run(one.obj))) > weight / 2]
        if not heavy:
            break
        # A member that refers back to its holder weighs as much as the whole, so take the lightest.
        weight, step = min(heavy, key=itemgetter(0))
        seen.add(id(step.obj))
    return place_of(held_step(step))


def _storages(tracer: Tracer) -> int:
    return sum(map(tensors.is_storage, tracer.lent))


def too_large_to_send(recipe: Recipe, workers: int, journal: Journal) -> str | None:
    """Sending a pickle takes a copy for each worker, and two more on the way."""
    room = limits.available_memory() // (workers + 2)
    arrays = (step.obj for step in walk(root_steps(recipe.parts)) if is_numpy(step.obj))
    if session.situation.grown_bytes + sum(map(byte_count, arrays)) < room:
        return None
    journal.beat(stages.ROUND_TRIP)
    if (pickled := dry_run(recipe.parts).size) < room:
        return None
    free = size(limits.available_memory())
    return (
        f"{workers + 2} copies of a {size(pickled)} pickle would not fit in the {free} that is free"
    )


def round_trip(
    recipe: Recipe, method: str, workers_started: bool | None, journal: Journal
) -> RoundTrip:
    """Real workers have given the verdict, unless `workers_started` is None.

    A search is needed only to explain a failure.
    """
    journal.beat(stages.ROUND_TRIP)
    culprits = []
    if workers_started is False:
        culprits = search(recipe.parts, load=_loading_in(method, journal.folder))
    steps = parts_of(root_steps(recipe.parts))
    owners = [step for step, _ in steps]
    parts = []
    for step, depth in steps:
        journal.beat(stages.ROUND_TRIP)
        parts.append(_part(step, depth, culprits, owners, workers_started or bool(culprits)))
    if workers_started:  # Then a part that will not pickle is one that __getstate__ leaves out.
        parts = [part for part in parts if part.result == "ok" or not part.depth]
    total = max(part.pickled_bytes for part in parts)
    roots = root_steps(recipe.parts)
    trip = RoundTrip(tuple(parts), tuple(culprits), total)
    if total >= LARGE_PICKLE_BYTES:
        trip = replace(trip, heaviest=_heaviest(roots, lambda tracer: tracer.size))
    if workers_started is False and (storages := _storages(dry_run(recipe.parts))) > _MANY_TENSORS:
        trip = replace(trip, storages=storages, most_tensors=_heaviest(roots, _storages))
    return trip
