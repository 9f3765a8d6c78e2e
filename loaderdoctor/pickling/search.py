"""Finds every object that stops a pickle's round trip, and names it as the user holds it.

It runs in a session for what is sent to workers, and in a worker for a batch. It runs in the
supervisor for `find_unpicklable`, and for a live object that cannot be copied.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import NamedTuple

from loaderdoctor.frameworks.pytorch import tensors
from loaderdoctor.internals import processes
from loaderdoctor.model.code import PATHS_LISTED, Culprit, Error, Frame, Place
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.words import path_shape
from loaderdoctor.objects import source
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.links import UNNAMEABLE, Link, attribute_edge
from loaderdoctor.objects.ownership import library_of
from loaderdoctor.objects.places import held_link, place_of
from loaderdoctor.objects.walk import attributes, is_a
from loaderdoctor.pickling import causes, guards, twins
from loaderdoctor.pickling.locate import OWN_CLASS, locate, locate_unready_key
from loaderdoctor.pickling.tracer import Tracer

_NESTING_LEVELS = 4

Loading = Callable[[tuple[object, ...]], tuple[Tracer, dict[int, Error]]]
"""Traces the roots and loads the stream somewhere. Returns the load failures by token."""


@dataclass(frozen=True)
class _Fault:
    """An object that failed to dump or load, before it is named for the user."""

    leaf: Link
    side: str
    """Whether it failed to "dump" or to "load"."""
    error: Error
    key_class: type | None = None
    """The key's class, if the leaf is a container that cannot hash one of its keys."""
    is_temporary_tensor: bool = False
    """Whether the leaf was made only for the pickle, and is freed before a worker loads it."""


class _Failure(NamedTuple):
    """An error in dumping or loading an object whose path has yet to be found."""

    side: str
    error: Error

    def placed_on(self, leaf: Link) -> _Fault:
        return _Fault(leaf, self.side, self.error)


def _spawning(to_worker: bool) -> AbstractContextManager[None]:
    """A context in which objects pickle as for a spawned worker, if they are bound for one."""
    return processes.pretending_to_spawn() if to_worker else nullcontext()


def dry_run(obj: object, *, to_worker: bool = True, keep: bool = False) -> Tracer:
    """Pickle the object without sending it, and return the Tracer that knows what failed.

    With `keep`, the tracer keeps the stream, so that it can be loaded.
    """
    tracer = Tracer(keep=keep)
    with _spawning(to_worker):
        tracer.trace(obj)
    return tracer


def _start_of_nesting(roots: list[Link]) -> Link:
    """The innermost attribute that is too deep by itself, before a type comes round again."""
    found = roots[0]
    candidates = roots
    for _ in range(_NESTING_LEVELS):
        types_above = [] if candidates is roots else [type(link.obj) for link in found.upwards()]
        fresh = (link for link in candidates if type(link.obj) not in types_above)
        too_deep = next((link for link in fresh if dry_run(link.obj).ran_out_of_stack), None)
        if too_deep is None:
            break
        found = too_deep
        members = attributes(found.obj).items()
        candidates = [Link(value, attribute_edge(name), found) for name, value in members]
    return found


def _faults(roots: list[Link], tracer: Tracer, load_errors: Mapping[int, Error]) -> list[_Fault]:
    """A fault, with its path from the roots, for each object that failed to dump or load.

    `load_errors` is by token. A failure that cannot be placed is put on the first root.
    """
    failures = {obj_id: _Failure("dump", error) for obj_id, (_, error) in tracer.failed.items()}
    for token, error in load_errors.items():
        key = token if token == guards.WHOLE_PICKLE else id(tracer.tokens[token])
        failures[key] = _Failure("load", error)

    hashing = [error for error in load_errors.values() if causes.is_from_hashing(error)]
    if hashing and (found := locate_unready_key(roots, tracer)):
        container, unready_key = found
        others = {
            token: error
            for token, error in load_errors.items()
            if not causes.is_from_hashing(error)
        }
        unready = _Fault(container, "load", hashing[0], key_class=type(unready_key))
        return [unready, *_faults(roots, tracer, others)]

    of_whole_pickle = failures.pop(guards.WHOLE_PICKLE, None)
    if tracer.cut_short_by:
        # The objects at which the stack ran out are innocent, and may be a long walk away.
        failures = {
            obj_id: failure
            for obj_id, failure in failures.items()
            if failure.error.type != "RecursionError"
        }
    links = locate(roots, tracer, failures)
    faults = [failures[obj_id].placed_on(link) for obj_id, link in links.items()]
    if tracer.cut_short_by:
        return [*faults, _Fault(_start_of_nesting(roots), "dump", tracer.cut_short_by)]
    if not faults:
        unplaced = next(iter(failures.values()), of_whole_pickle)
        return [unplaced.placed_on(roots[0])] if unplaced else []
    return _without_consequences(faults) if load_errors else faults


def _without_consequences(faults: list[_Fault]) -> list[_Fault]:
    """The faults, without those that a fault inside the same object may have caused.

    An object that got a stand-in for one of its parts may fail for that reason alone.
    """
    incomplete = {id(link) for fault in faults for link in list(fault.leaf.upwards())[1:]}
    return [
        fault
        for fault in faults
        if id(fault.leaf) not in incomplete
        or causes.NOT_A_DICTIONARY in fault.error.message
        or fault.error.type == "RecursionError"
    ]


def _cloudpickle_carries(obj: object) -> bool:
    """Whether cloudpickle can dump the object."""
    import cloudpickle

    class WithoutTensors(cloudpickle.Pickler):
        """Skips tensors: a function may refer to a model, whose weights must stay on the GPU."""

        def persistent_id(self, part: object) -> str | None:
            return "tensor" if tensors.is_tensor(part) else None

    try:
        with open(os.devnull, "wb") as nowhere:
            WithoutTensors(nowhere).dump(obj)
    except Exception:
        return False
    return True


def _getattr_parameter(cls: type) -> str | None:
    """What the class's __getattr__ calls the attribute's name, if that method is the user's."""
    hook = vars(cls).get("__getattr__")
    if type(hook) is not FunctionType or hook.__name__ != "__getattr__":
        return None
    names = hook.__code__.co_varnames[: hook.__code__.co_argcount]
    if len(names) > 1 and names[0] == "self" and source.definition(hook):
        return names[1]
    return None


def _line_that_sets(held: Link, place: Place) -> Frame | None:
    """The user's line that puts the object into a holder that an attribute of theirs has."""
    holder = held.parent.edge.removeprefix(".") if held.parent else ""
    if place.directly_held or not holder.isidentifier() or held.edge in (OWN_CLASS, UNNAMEABLE):
        return None
    line = source.only_assignment_to(holder, held.edge)
    shown = place.source
    return None if line and shown and line.location == shown.location else line


def _culprit(fault: _Fault, held: Link, tracer: Tracer) -> Culprit:
    """Describe a fault for the report, at the place of `held`, the object that the user holds."""
    leaf = fault.leaf.obj
    if fault.key_class:
        cause, subject = "unready-key", type_name(fault.key_class)
    elif fault.is_temporary_tensor:
        cause, subject = causes.cause_of_temporary_tensor(held.obj)
    else:
        reduced = tracer.reduced.get(id(leaf))
        cause, subject = causes.cause_of(leaf, held.obj, fault.side, fault.error, reduced)
    place = place_of(held)
    if fault.leaf.edge == OWN_CLASS:
        place = replace(place, source=source.definition(leaf) or place.source)
    carried = cause in causes.CARRIED_BY_VALUE and _cloudpickle_carries(leaf)
    return Culprit(
        place,
        fault.side,
        fault.error,
        cause,
        subject,
        cloudpickle_carries=carried,
        getattr_parameter=_getattr_parameter(type(leaf)),
        library=library_of(type(held.obj)),
        set_at=_line_that_sets(held, place),
    )


def _is_tensor_wrapping(obj: object) -> bool:
    """Whether it is a tensor, a storage, or a plain container that may be around one."""
    is_storage = type(obj).__name__.endswith("Storage")
    return is_storage or tensors.is_tensor(obj) or type(obj) in (dict, list, tuple)


def _held(fault: _Fault) -> Link:
    """The link to the object that the user would know a fault by, at or above its leaf."""
    link = fault.leaf
    if fault.is_temporary_tensor:
        makers = (above for above in link.upwards() if not _is_tensor_wrapping(above.obj))
        link = next(makers, link)
    link = held_link(link)
    return link.parent if link.edge == OWN_CLASS and link.parent else link


def _definition_of(obj: object) -> object:
    """What alike objects must share to be one culprit: a function's code, or a class itself."""
    if type(obj) is FunctionType:
        return obj.__code__
    return obj if is_a(obj, type) else None


def _fold(faults: list[_Fault], tracer: Tracer) -> list[Culprit]:
    """One culprit for each group of alike faults, such as the same field of every record."""
    groups: dict[object, dict[int, Link]] = {}
    first_faults: dict[object, _Fault] = {}
    held_depths: dict[object, int] = {}
    for fault in faults:
        links = fault.leaf.from_root()
        shape = tuple(
            (type(link.obj), "[]" if link.edge[:1] == "[" else link.edge) for link in links
        )
        if shape not in held_depths:
            held_depths[shape] = links.index(_held(fault))
        held = links[held_depths[shape]]
        group = path_shape(held.path), type(held.obj), id(_definition_of(held.obj))
        first_faults.setdefault(group, fault)
        groups.setdefault(group, {})[id(held.obj)] = held
    culprits = []
    for key, members in groups.items():
        held, *others = members.values()
        also_at = tuple(link.safe_path for link in others[:PATHS_LISTED])
        culprit = _culprit(first_faults[key], held, tracer)
        culprits.append(replace(culprit, also_at=also_at, count=len(members)))
    return culprits


def _storage_checks(tracer: Tracer) -> dict[int, Callable[[], bool]]:
    """For each storage's token, a function that tells whether the storage still exists.

    Only descriptors can be closed early, so there are none if torch shares tensors in another way.
    """
    if not tensors.are_shared_by_descriptor():
        return {}
    return {
        token: tensors.liveness_of(obj)
        for token, obj in enumerate(tracer.tokens)
        if tensors.is_storage(obj) and obj.nbytes()  # type: ignore[attr-defined]
    }


def _temporary_tensors(roots: list[Link], tokens: list[int], keep: bool) -> list[Culprit]:
    """Trace again, to find what made the tensors that did not outlive the first trace."""
    tracer = dry_run(tuple(root.obj for root in roots), keep=keep)
    tracer.failed.clear()
    error = Error("RuntimeError", causes.TEMPORARY_TENSOR)
    errors = {token: error for token in tokens if token < len(tracer.tokens)}
    faults = [
        replace(fault, is_temporary_tensor=fault.error is error)
        for fault in _faults(roots, tracer, errors)
    ]
    return _fold(faults, tracer)


def _without_guards_if_too_deep(guarded: Tracer, objects: object, to_worker: bool) -> Tracer | None:
    """A new trace without guards, to use in place of one that ran out of stack, or else None.

    Guards nest a pickle a third deeper than it is, which must not be held against it.
    """
    if not guarded.ran_out_of_stack:
        return None
    plain = dry_run(objects, to_worker=to_worker)
    return plain if guarded.cut_short_by or not plain.ran_out_of_stack else None


def search(
    named_roots: Mapping[str, object], *, load: bool | Loading, to_worker: bool = True
) -> list[Culprit]:
    """Find the culprits that keep these objects, by their names, from being dumped or loaded.

    `load` is whether to load the pickle in this process, or a function that does so elsewhere.

    `to_worker` is False for a batch, which travels through a queue and may hold no lock.
    """
    roots = [Link(obj, name) for name, obj in named_roots.items()]
    objects = tuple(named_roots.values())
    with guards.collector_paused():
        tracer = dry_run(objects, to_worker=to_worker, keep=load is True)
        checks = _storage_checks(tracer) if to_worker else {}
        errors: dict[int, Error] = {}
        if callable(load) and not tracer.cut_short_by:
            tracer, errors = load(objects)
        elif load is True and not tracer.cut_short_by:
            with twins.finalizers_skipped(tracer):
                errors = guards.load_failures(tracer.take_stream(), tracer.lent)
        if load and (plain := _without_guards_if_too_deep(tracer, objects, to_worker)):
            tracer = plain
            errors = {}
            checks = {}
        culprits = _fold(_faults(roots, tracer, errors), tracer)
        del tracer  # This frees any tensors that were made only for the pickle.
        if load:
            freed = [token for token, exists in checks.items() if not exists()]
            if freed:
                culprits += _temporary_tensors(roots, freed, keep=load is True)
    return culprits


def find_unpicklable(obj: object, load: bool = True, *, name: str = "obj") -> list[Culprit]:
    """Everything in `obj` that could not be sent to a spawned worker. Paths start with `name`.

    With `load`, a copy is also unpickled in this process, to find what dumps but does not load.
    `obj` is left unchanged. Raises UsageError if memory runs out.
    """
    with suppress(MemoryError):
        return search({name: obj}, load=bool(load))
    advice = "Pass load=False, which makes no copy" if load else "Search a part of it"
    raise UsageError(f"There is not enough memory to search {name}. {advice}.")
