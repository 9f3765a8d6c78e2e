"""Looks for what a spawned worker would get otherwise than a forked one, if it could start.

That decides whether a repair is safe. It runs in the session.
"""

import gc
import math
import os
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loaderdoctor.frameworks.pytorch import tensors
from loaderdoctor.model.code import Culprit, Place
from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.words import is_within
from loaderdoctor.objects.arrays import (
    is_numpy,
    is_readable,
    is_shared,
    owner_of_memory,
    plain_numpy,
)
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.ownership import (
    file_of_module,
    is_user_class,
    is_user_file,
    library_of,
    user_modules,
)
from loaderdoctor.objects.places import place_of
from loaderdoctor.objects.walk import attributes, container_type, is_a, walk, walk_program
from loaderdoctor.private_files import writing_lines
from loaderdoctor.probe import session

_SETS = (set, frozenset)
_ROWS_SEARCHED = 1000
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_PICKLING_METHODS = {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}


def _dicts_behind_views(roots: list[Link]) -> list[Link]:
    """A repair sends the whole dict for a view of it, and a walk does not enter views."""
    views = (link for link in walk(roots) if type(link.obj) in _DICT_VIEWS)
    return [Link(gc.get_referents(view.obj)[0], ".mapping", view) for view in views]


def _first_place(roots: list[Link], is_wanted: Callable[[object], bool]) -> Place | None:
    return next((place_of(link) for link in walk_program(roots) if is_wanted(link.obj)), None)


def _is_shared_array(obj: object) -> bool:
    return is_numpy(obj) and is_shared(obj)


def _array_view(roots: list[Link]) -> Place | None:
    """An array that a pickle makes contiguous or byte-swaps, or that shares another's memory."""
    arrays_by_owner: dict[int, int] = {}
    for link in (link for link in walk(roots) if is_numpy(link.obj)):
        array = plain_numpy(link.obj)
        first = arrays_by_owner.setdefault(id(owner_of_memory(link.obj)), id(link.obj))
        if first != id(link.obj) or not (array.flags.forc and array.dtype.isnative):
            return place_of(link)
    return None


def _is_tensor_on_cpu(obj: object) -> bool:
    """It may be in shared memory only because a start has been tried, so that is not asked."""
    return tensors.is_tensor(obj) and is_readable(obj)


def _drops_an_attribute(obj: Any) -> bool:
    """Whether a library's state may lack a public attribute, as one that is set on a DataFrame.

    A state that is no dict cannot be shown to have them all. Pillow's lacks a palette's alpha.
    """
    public = [name for name in attributes(obj) if not name.startswith("_")]
    if not public or not any("__getstate__" in vars(cls) for cls in type(obj).__mro__[:-1]):
        return False
    try:
        state = obj.__getstate__()
    except Exception:  # Such an object is a culprit, and is judged as one.
        return False
    if isinstance(state, dict):
        return not state.keys() >= set(public)
    return not is_a(obj, random.Random)


def _chooses_its_state(obj: object) -> bool:
    """Whether its pickle may leave some attributes out, or give it other values.

    A base class such as NumPy's array knows nothing of the attributes that a subclass adds.
    """
    classes = type(obj).__mro__[:-1]
    own_classes = list(filter(is_user_class, classes))
    if any(vars(cls).keys() & _PICKLING_METHODS for cls in own_classes):
        return True
    constructor = getattr(type(obj).__new__, "__code__", None)
    if own_classes and constructor and is_user_file(constructor.co_filename):
        return True  # Unpickling calls __new__ again, on what it has made.
    if not own_classes and _drops_an_attribute(obj):
        return True
    has_reducing_base = any("__reduce__" in vars(cls) for cls in classes)
    return bool(own_classes) and has_reducing_base and bool(attributes(obj))


def _is_of_a_culprit(link: Link, culprits: tuple[Culprit, ...]) -> bool:
    paths = (path for culprit in culprits for path in (culprit.path, *culprit.also_at))
    return any(is_within(link.safe_path, path) for path in paths)


def _pickles_itself(link: Link, culprits: tuple[Culprit, ...]) -> bool:
    """Whether the object chooses its state, and is no culprit."""
    if not _chooses_its_state(link.obj):
        return False
    if any(type(above.obj) in _DICT_VIEWS for above in link.upwards()):  # The view is the culprit.
        return True
    return not _is_of_a_culprit(link, culprits)


def _library_with_code(cls: type) -> str:
    """The class's library, or "" if that adds nothing to a class of Python's, such as str."""
    for base in filter(library_of, cls.__mro__):
        if any(callable(one) or not name.startswith("__") for name, one in vars(base).items()):
            return library_of(cls)
    return ""


def _libraries_held(roots: list[Link], culprits: tuple[Culprit, ...]) -> dict[str, str]:
    """A path for each library whose objects are sent, apart from the insides of another's.

    PyTorch's and torchvision's objects, such as a Compose, hold what the user gave them.
    """
    paths: dict[str, str] = {}
    for link in walk(roots):
        own, *above = (_library_with_code(type(one.obj)) for one in link.upwards())
        is_inside = any(library and not library.startswith("torch") for library in above)
        if own and own not in paths and not is_inside and not _is_of_a_culprit(link, culprits):
            paths[own] = link.safe_path
    return paths


def _global_generator(roots: list[Link]) -> Place | None:
    """Where the loader holds one, as it does through a method such as `np.random.normal`."""
    functions = [random.random, getattr(sys.modules.get("numpy.random"), "normal", None)]
    generators = {id(getattr(function, "__self__", random)) for function in functions if function}
    return next((place_of(link) for link in walk(roots) if id(link.obj) in generators), None)


def _has_nan_key(obj: object) -> bool:
    kind = container_type(obj)
    keys = list(kind.__iter__(obj)) if kind in (dict, *_SETS) else []
    return any(type(key) is float and math.isnan(key) for key in keys)


def _is_or_has_sets(obj: Any) -> bool:
    """Whether it is a set, or a table or an array with one in its first rows."""
    pandas = sys.modules.get("pandas")
    if pandas and is_a(obj, (pandas.DataFrame, pandas.Series)):
        obj = obj.head(_ROWS_SEARCHED).to_numpy()
    if is_numpy(obj) and obj.dtype.kind == "O" and obj.ndim:
        return any(is_a(member, _SETS) for member in plain_numpy(obj)[:_ROWS_SEARCHED].flat)
    return is_a(obj, _SETS)


def _attributes_with_sets(roots: list[Link]) -> tuple[str, ...]:
    """The names of the attributes that hold a set, or a container of sets."""
    names = set()
    for link in walk(roots):
        if _is_or_has_sets(link.obj):
            edges = (above.edge for above in link.upwards() if above.edge.startswith("."))
            names.add(next(edges, "").removeprefix("."))
    return tuple(sorted(names - {""}))


def with_what_spawn_would_change(trip: RoundTrip, roots: list[Link]) -> RoundTrip:
    """The trip, with what decides whether a repair that lets workers start is safe."""
    roots = [*roots, *_dicts_behind_views(roots)]
    own = (link for link in walk(roots) if _pickles_itself(link, trip.culprits))
    held_tensors = (link for link in walk(roots) if _is_tensor_on_cpu(link.obj))
    # A live object's process has whatever its notebook or its other tests have imported.
    modules = [] if session.facts.in_fork else user_modules()
    lines = [] if session.facts.in_fork else sorted(writing_lines.lines)
    return replace(
        trip,
        shared_array=_first_place(roots, _is_shared_array),
        array_view=_array_view(roots),
        tensor=next(map(place_of, held_tensors), None),
        libraries_held=tuple(_libraries_held(roots, trip.culprits).items()),
        pickles_itself=next(map(place_of, own), None),
        user_files=tuple(os.path.abspath(file) for file in map(file_of_module, modules) if file),
        writing_lines=tuple(
            (os.path.abspath(file), line) for file, line in lines if is_user_file(file)
        ),
        global_generator=_global_generator(roots),
        with_nan_key=next((place_of(link) for link in walk(roots) if _has_nan_key(link.obj)), None),
        attributes_with_sets=_attributes_with_sets(roots),
    )
