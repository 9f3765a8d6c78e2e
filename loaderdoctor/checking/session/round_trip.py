"""Pickles each part of a loader, to find its size and the culprits inside it.

It runs in the session, except for `_load_in_child`.
"""

import multiprocessing
import os
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from loaderdoctor.checking.session.under_spawn import with_what_spawn_would_change
from loaderdoctor.frameworks.parts import LoaderParts, root_links
from loaderdoctor.frameworks.pytorch import tensors
from loaderdoctor.internals import pipes
from loaderdoctor.machine import limits
from loaderdoctor.model import stages
from loaderdoctor.model.code import Culprit, Error, Place
from loaderdoctor.model.evidence import LARGE_PICKLE_BYTES, RoundTrip
from loaderdoctor.model.report import Part
from loaderdoctor.model.words import is_within, size
from loaderdoctor.objects.arrays import byte_count, is_array, is_numpy
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.links import Link, attribute_edge
from loaderdoctor.objects.places import held_link, place_of
from loaderdoctor.objects.transforms import transforms_in
from loaderdoctor.objects.walk import ITEMS_VISITED, attributes, items, length, walk
from loaderdoctor.pickling.guards import load_failures
from loaderdoctor.pickling.search import Loading, dry_run, search
from loaderdoctor.pickling.tracer import Tracer
from loaderdoctor.probe import session, workers
from loaderdoctor.probe.worker_templates import WorkerTemplates
from loaderdoctor.process.journal import Journal, get, put

_MANY_TENSORS = 50


class _TracedObjects:
    """Traces its contents while a real process is being started, so that descriptors pass too."""

    def __init__(self, objects: tuple[object, ...]) -> None:
        self.objects = objects
        self.tracer = Tracer(keep=True, for_child=True)

    def __reduce__(self) -> tuple[type[bytes], tuple[object]]:
        self.tracer.trace(self.objects)
        return bytes, (self.tracer.take_stream(),)


def _load_in_child(stream: bytes, result: Path) -> None:
    """Unpickle the stream, and write what failed to `result`.

    It runs in a helper process that the session starts as it would a worker.
    """
    put(result, load_failures(stream))
    os._exit(0)


def _loading_in(method: str, folder: Path, templates: WorkerTemplates) -> Loading:
    """A function that sends objects to a new process under `method`, to see which fail to load."""

    def load(objects: tuple[object, ...]) -> tuple[Tracer, dict[int, Error]]:
        traced = _TracedObjects(objects)
        result = folder / f"{os.getpid()}.loaded"
        result.unlink(missing_ok=True)
        context: Any = multiprocessing.get_context(method)
        child = context.Process(target=_load_in_child, args=(traced, result))
        try:
            with (
                pipes.broken_pipe_if_child_dies(),
                workers.starting_helper(folder),
                templates.starting_helper(),
            ):
                child.start()
            child.join()
        except (OSError, ValueError, EOFError):
            pass  # The real start failed in the same way, and that is what gets reported.
        return traced.tracer, get(result) or {}

    return load


def _part(
    link: Link, depth: int, culprits: list[Culprit], owners: list[Link], was_loaded: bool
) -> Part | None:
    """Describe one part of the loader: its size, and whether it pickles and loads.

    It is None if it will not pickle and is no culprit, so that __getstate__ must leave it out.
    """
    tracer = dry_run(link.obj)
    # A bound method carries its object, whose culprits are reported under that object's path.
    paths = [link.safe_path]
    paths += [owner.safe_path for owner in owners if owner.obj is _self_of(link.obj)]
    sides = set()
    for culprit in culprits:
        for found_at in (culprit.path, *culprit.also_at):
            if any(is_within(found_at, path) for path in paths):
                sides.add(culprit.side)
    in_culprit = any(is_within(link.safe_path, culprit.path) for culprit in culprits)
    will_not_pickle = tracer.failed or tracer.cut_short_by
    if was_loaded and depth and will_not_pickle and not (sides or in_culprit):
        return None
    if will_not_pickle or "dump" in sides:
        result = "unpicklable"
    elif sides:
        result = "unloadable"
    else:
        result = "ok" if was_loaded else "not loaded"
    return Part(
        path=link.safe_path,
        type_name=type_name(link.obj),
        depth=depth,
        result=result,
        pickled_bytes=tracer.size,
        shared_bytes=sum(obj.nbytes() for obj in tracer.lent if tensors.is_storage(obj)),
    )


def _self_of(obj: object) -> object:
    """The object that a method is bound to, or None for anything else."""
    return obj.__self__ if type(obj).__name__ == "method" else None  # type: ignore[attr-defined]


def _heaviest(roots: list[Link], weigh: Callable[[Tracer], int]) -> Place:
    """The place of the innermost object that has most of the weight of its holder's pickle."""
    weight, link = max(((weigh(dry_run(root.obj)), root) for root in roots), key=itemgetter(0))
    visited = {id(link.obj)}
    while (length(link.obj) or 0) <= ITEMS_VISITED and not is_array(link.obj):
        named = ((attribute_edge(name), value) for name, value in attributes(link.obj).items())
        members = [
            Link(value, edge, link)
            for edge, value in (*named, *items(link.obj))
            if id(value) not in visited
        ]
        heavy = []
        for member in members:
            member_weight = weigh(dry_run(member.obj))
            if member_weight > weight / 2:
                heavy.append((member_weight, member))
        if not heavy:
            break
        # A member that refers back to its holder weighs as much as the whole, so take the lightest.
        weight, link = min(heavy, key=itemgetter(0))
        visited.add(id(link.obj))
    return place_of(held_link(link))


def _storages(tracer: Tracer) -> int:
    """How many tensor storages a pickle hands over."""
    return sum(1 for obj in tracer.lent if tensors.is_storage(obj))


def too_large_to_send(parts: LoaderParts, workers: int, journal: Journal) -> str | None:
    """Why the loader's pickle cannot be sent to workers for lack of memory, or None if it can.

    Sending takes a copy for each worker, and two more on the way.
    """
    room = limits.available_memory() // (workers + 2)
    arrays = (link.obj for link in walk(root_links(parts.sent)) if is_numpy(link.obj))
    if session.facts.grown_bytes + sum(map(byte_count, arrays)) < room:
        return None
    journal.set_stage(stages.ROUND_TRIP)
    if (pickled := dry_run(parts.sent).size) < room:
        return None
    free = size(limits.available_memory())
    return (
        f"{workers + 2} copies of a {size(pickled)} pickle would not fit in the {free} that is free"
    )


def round_trip(
    parts: LoaderParts,
    method: str,
    workers_started: bool | None,
    journal: Journal,
    templates: WorkerTemplates,
) -> RoundTrip:
    """Measure the pickle of each part of the loader, and find the culprits if workers failed.

    Real workers have given the verdict, unless `workers_started` is None. A search is needed only
    to explain a failure.
    """
    journal.set_stage(stages.ROUND_TRIP)
    culprits = []
    if workers_started is False:
        culprits = search(parts.sent, load=_loading_in(method, journal.folder, templates))
    links = transforms_in(root_links(parts.sent))
    owners = [link for link, _ in links]
    results = []
    for link, depth in links:
        journal.set_stage(stages.ROUND_TRIP)
        if part := _part(link, depth, culprits, owners, workers_started or bool(culprits)):
            results.append(part)
    total = max(part.pickled_bytes for part in results)
    roots = root_links(parts.sent)
    trip = RoundTrip(tuple(results), tuple(culprits), total)
    if culprits:
        trip = with_what_spawn_would_change(trip, roots)
    if total >= LARGE_PICKLE_BYTES:
        trip = replace(trip, heaviest=_heaviest(roots, lambda tracer: tracer.size))
    if workers_started is False:
        storages = _storages(dry_run(parts.sent))
        if storages > _MANY_TENSORS:
            trip = replace(trip, storages=storages, most_tensors=_heaviest(roots, _storages))
    return trip
