"""Changes the parts of one kind throughout a record. Any process may use it."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

T = TypeVar("T")
Part = TypeVar("Part")


def with_each_changed(value: T, kind: type[Part], change: Callable[[Part], Part]) -> T:
    """The value, with `change` applied to each `kind` in it, through dataclasses and tuples."""
    if isinstance(value, kind):
        return cast(T, change(value))
    if isinstance(value, tuple) and type(value) is tuple:
        return cast(T, tuple(with_each_changed(item, kind, change) for item in value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = {
            field.name: with_each_changed(getattr(value, field.name), kind, change)
            for field in dataclasses.fields(value)
        }
        return dataclasses.replace(value, **changed)
    return value
