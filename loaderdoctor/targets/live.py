"""Objects that exist in the caller's process, the supervisor, and how they reach a session.

On Linux the session is forked from the caller, so it has the very objects and globals. Elsewhere,
and for a benchmark on a GPU, cloudpickle carries a copy to a fresh process.

`Live.get` runs in the session, and the rest in the supervisor.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

from loaderdoctor.frameworks.adapters import dataset_of, framework_of, is_loader, loader_hooks
from loaderdoctor.frameworks.pytorch import tensors
from loaderdoctor.model.errors import NotCopied
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.walk import is_a
from loaderdoctor.private_files.read_only import writes_refused
from loaderdoctor.targets.importing import is_factory

_held: dict[int, object] = {}
_tokens = count()


def _is_defined_in_main(obj: Any) -> bool:
    """Whether it is a class or function that __main__ defines, and holds under its own name."""
    if not (is_a(obj, (type, FunctionType)) and obj.__module__ == "__main__"):
        return False
    return vars(sys.modules["__main__"]).get(obj.__qualname__) is obj


@contextmanager
def _without_iterator(obj: Any) -> Iterator[None]:
    """If it is a loader, take its iterator away for the block, as that cannot be pickled.

    A shallow copy would not do: its __del__ would run here, and may remove the loader's files.
    """
    if not (framework := framework_of(obj)):
        yield
        return
    before = dict(vars(obj))
    try:
        loader_hooks(framework).forget_iterator(obj)
        yield
    finally:
        vars(obj).update(before)


@dataclass(frozen=True)
class Live:
    """A reference to an object of the caller's, or a pickled copy of that object."""

    name: str
    is_factory: bool
    token: int
    """The object's key in `_held`."""
    payload: bytes | None = None

    def __str__(self) -> str:
        return self.name

    def _not_copied(self, error: Exception) -> NotCopied:
        """The error to raise when pickling or unpickling the object has failed."""
        return NotCopied(
            f"{self.name} cannot be copied to another process: {describe_error(error)}. "
            "Pass a function that builds it instead."
        )

    def copied(self) -> "Live":
        """This reference, with a pickle of the object and of the __main__ definitions it uses."""
        import cloudpickle

        definitions = {}
        reduce_storage = tensors.SharedStorages().reduce

        class Copier(cloudpickle.Pickler):
            def reducer_override(self, obj: Any) -> Any:
                if _is_defined_in_main(obj):
                    definitions[obj.__qualname__] = obj
                return reduce_storage(obj) or super().reducer_override(obj)

        stream = io.BytesIO()
        copier = Copier(stream)
        with writes_refused(self.name), _without_iterator(_held[self.token]):
            try:
                copier.dump(_held[self.token])
                copier.dump(dict(definitions))
            except Exception as error:
                raise self._not_copied(error) from None
        return replace(self, payload=stream.getvalue())

    def get(self) -> Any:
        """The object itself, or else its unpickled copy, whose definitions go into __main__."""
        if self.payload is None:
            return _held[self.token]
        unpickler = pickle.Unpickler(io.BytesIO(self.payload))
        try:
            obj = unpickler.load()
            definitions = unpickler.load()
        except Exception as error:
            raise self._not_copied(error) from None
        # As in the caller, these pickle by name. Whether a worker can load them is the question.
        vars(sys.modules["__main__"]).update(definitions)
        return obj


@contextmanager
def holding(obj: object) -> Iterator[Live]:
    """Keep the object while the block runs, and give a `Live` that refers to it."""
    token = next(_tokens)
    _held[token] = obj
    try:
        name = type_name(obj.func if type(obj) is partial else obj)
        if is_loader(obj) and (dataset := dataset_of(obj)) is not None:
            name += f"({type_name(dataset)})"
        yield Live(name, is_factory(obj), token)
    finally:
        del _held[token]
