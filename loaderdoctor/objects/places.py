"""From a trail to the object that the user would recognise, and their line that holds it."""

import functools
from argparse import Namespace
from types import FunctionType, ModuleType, SimpleNamespace

from loaderdoctor.model.code import Place
from loaderdoctor.objects import source
from loaderdoctor.objects.kinds import is_torch_dataset, kind_of, type_name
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
    for step in steps:
        if kind_of(step.obj) not in ("object", "module", "function", "class", "lambda"):
            return step
    last_of_users = max((at for at, step in enumerate(steps) if _is_users(step.obj)), default=0)
    inside = (step for step in steps[last_of_users + 1 :] if not _is_holder(step.obj))
    return next(inside, leaf)


def place_of(step: Step) -> Place:
    owner = attribute = assignment = None
    link = step
    for link in step.upwards():
        holder = link.parent.obj if link.parent else None
        name = link.edge[1:]
        if not (link.edge.startswith(".") and name.isidentifier()):
            continue
        if is_a(holder, ModuleType):
            attribute, assignment = name, source.global_assignment(holder, name)
            break
        cls = holder if isinstance(holder, type) else type(holder)
        if is_user_class(cls) and not name.startswith("__"):
            owner, attribute = cls.__name__, name
            assignment = source.attribute_assignment(cls, name)
            break
    line, opener, needs = assignment or (None, None, ())
    if is_a(step.obj, (type, FunctionType)):
        line = source.definition(step.obj) or line
    direct = attribute is not None and link is step and step.edge != UNNAMEABLE
    return Place(
        path=step.safe_path,
        type_name=type_name(step.obj),
        kind=kind_of(step.obj),
        owner=owner,
        attribute=attribute,
        directly_held=direct,
        source=line or source.definition(type(step.obj)),
        opener=opener if direct else None,
        opener_needs=needs,
    )
