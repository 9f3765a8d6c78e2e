"""What a traced pickle calls as it loads. A failure is noted under a token, and loading goes on."""

import gc
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from loaderdoctor.frameworks.pytorch.tensors import is_storage
from loaderdoctor.model.code import Error
from loaderdoctor.objects.arrays import is_numpy
from loaderdoctor.objects.frames import describe_error

WHOLE_PICKLE = -1
"""The token of a failure that no guard caught."""

_failures: ContextVar[dict[int, Error]] = ContextVar("failures")
_lent: ContextVar[Sequence[object]] = ContextVar("lent")


class Missing:
    """Stands in for a culprit, and puts up with whatever its holder does to it."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object, **keywords: object) -> "Missing":
        return self

    def __getattr__(self, name: str) -> "Missing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    __setstate__ = __setitem__ = __call__


def missing(is_class: bool) -> object:
    return Missing if is_class else Missing()


def borrow(number: int) -> object:
    """An object that was lent by reference, because pickling it would have changed it."""
    obj: Any = _lent.get()[number]
    if is_numpy(obj):
        obj = obj.view()
        obj.flags.writeable = False
    return obj.clone() if is_storage(obj) else obj


def _attempt(token: int, action: Callable[[], object], fallback: object) -> object:
    try:
        return action()
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        _failures.get().setdefault(token, describe_error(error))
        return fallback


def load_global(token: int, reference: bytes) -> object:
    return _attempt(token, lambda: pickle.loads(reference), Missing)


def construct(token: int, function: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    return _attempt(token, lambda: function(*arguments), Missing())


def _set_state(obj: object, state: object) -> None:
    """Run pickle's own BUILD instruction: the C version's rules differ from the documented ones."""

    class Builder(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return (obj, state)[number]

    Builder(io.BytesIO(b"\x80\x02K\x00QK\x01Qb.")).load()


def restore(obj: Any, contents: tuple[Any, ...]) -> None:
    token, state, members, pairs, set_state = contents

    def fill() -> None:
        if members and hasattr(obj, "extend"):
            obj.extend(members)
        else:
            for member in members:
                obj.append(member)
        for key, value in pairs:
            obj[key] = value
        if state is not None:
            (set_state or _set_state)(obj, state)

    _attempt(token, fill, None)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of new objects would set off full collections that find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_failures(stream: bytes, lent: Sequence[object] = ()) -> dict[int, Error]:
    failures: dict[int, Error] = {}
    marks = _failures.set(failures), _lent.set(lent)
    try:
        with collector_paused():
            _attempt(WHOLE_PICKLE, lambda: pickle.loads(stream), None)
    finally:
        _failures.reset(marks[0])
        _lent.reset(marks[1])
    return failures
