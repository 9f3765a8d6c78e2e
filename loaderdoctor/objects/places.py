"""From a trail to the object that the user would recognise, and their line that holds it."""

import functools
from argparse import Namespace
from dataclasses import replace
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from loaderdoctor.model.code import Place
from loaderdoctor.objects import source
from loaderdoctor.objects.kinds import is_torch_dataset, kind_of, type_name
from loaderdoctor.objects.openers import opener_of
from loaderdoctor.objects.ownership import is_user_class, is_user_module
from loaderdoctor.objects.trail import UNNAMEABLE, Step
from loaderdoctor.objects.walk import CONTAINERS, defines, is_a

_HOLDERS = (*CONTAINERS, Namespace, SimpleNamespace, ModuleType, functools.partial)


def _is_users(obj: object) -> bool:
    if is_a(obj, (type, FunctionType)):
        return is_user_module(getattr(obj, "__module__", None))
    return is_user_class(type(obj))


def _is_holder(obj: object) -> bool:
    """Whether users put things into this library object themselves, and know its inside."""
    is_record = defines(obj, "__dataclass_fields__")
    return is_a(obj, _HOLDERS) or is_torch_dataset(obj) or is_record or callable(obj)


def held_step(leaf: Step) -> Step:
    """The outermost library object around `leaf`: `client.loop`, not the loop's selector."""
    steps = leaf.from_root()
    not_handles = ("object", "module", "function", "class", "lambda")
    handle = next(
        (at for at, step in enumerate(steps) if kind_of(step.obj) not in not_handles), None
    )
    steps = steps if handle is None else steps[: handle + 1]
    last_of_users = max((at for at, step in enumerate(steps) if _is_users(step.obj)), default=0)
    inside = [step for step in steps[last_of_users + 1 :] if not _is_holder(step.obj)]
    # A handle is worth naming, unless a library keeps it where users do not look.
    below = steps[inside[0].depth + 1 :] if inside else []
    is_hidden = any(step.edge.startswith("._") for step in below)
    return inside[0] if inside and (handle is None or is_hidden) else steps[-1]


def place_of(step: Step) -> Place:
    owner = attribute = opener = None
    found: list[source.Assignment] = []
    link = step
    for link in step.upwards():
        holder = link.parent.obj if link.parent else None
        name = link.edge[1:]
        if not (link.edge.startswith(".") and name.isidentifier()):
            continue
        if is_a(holder, ModuleType):
            attribute, found = name, source.global_assignments(holder, name)
            break
        cls: Any = holder if is_a(holder, type) else type(holder)
        if is_user_class(cls) and not name.startswith("__"):
            owner, attribute = cls.__name__, name
            found = source.attribute_assignments(cls, name)
            opener = opener_of(cls, name, found) if link is step else None
            break
    line = source.first_real(found)
    if is_a(step.obj, (type, FunctionType)):
        line = source.definition(step.obj) or line
    place = Place(
        path=step.safe_path,
        type_name=type_name(step.obj),
        kind=kind_of(step.obj),
        owner=owner,
        attribute=attribute,
        directly_held=attribute is not None and link is step and step.edge != UNNAMEABLE,
        source=line or source.definition(type(step.obj)),
    )
    if not opener:
        return place
    return replace(
        place, opener=opener.expression, opener_needs=opener.local_names, has_os=opener.has_os
    )
