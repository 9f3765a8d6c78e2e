"""Calls a session's copy of an object in the caller's manager, in place of the original.

A manager's dict may say which rows of a cache are filled. The cache is private to the session, and
so that must be too. The session's workers share the copies, as they would the originals.

It runs in a session and in its workers. copy_keeper.py holds the copies.
"""

import io
import os
import pickle
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import current_process
from multiprocessing.connection import Client, Connection
from typing import Any, NamedTuple

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.copy_keeper import ADDRESS_FILE, Unread

DESCRIBING = ("#GETVALUE", "__repr__", "__str__")
"""What a manager answers for an object of any kind."""
_READING = (
    *("__getitem__", "__contains__", "__len__", "__getattribute__", "get", "keys", "values"),
    *("items", "copy", "count", "index", *DESCRIBING),
)
_TAKING_A_KEY = ("__getitem__", "__contains__", "get", "pop", "setdefault")
_FREE_PLACES = re.compile(r"value=(\d+)")
_TELLING_THE_STATE = {
    "dict": "keys",
    "list": "__len__",
    "Array": "#GETVALUE",
    "set": "#GETVALUE",
    "Event": "is_set",
}
_COMPARING_MEMBERS = ("__contains__", "count", "index", "remove", "sort")
_LEVELS_IN_A_RESULT = 2
"""The result of a dict's `items` is a list of pairs."""


class CannotCopy(Exception):
    """The session has no keeper, or the object's state cannot be told."""


class Managed(NamedTuple):
    """An object in the caller's manager."""

    key: str
    kind: str
    call: Callable[..., Any]
    """Takes the name of a method of the real object, and a tuple of arguments."""


def _state_of(original: Managed) -> Any:
    if original.kind.endswith("Semaphore"):
        if found := _FREE_PLACES.search(original.call("__repr__")):  # From Python 3.11.
            return int(found[1])
        raise CannotCopy
    method = _TELLING_THE_STATE.get(original.kind)
    return original.call(method) if method else None


def _is_tensor(obj: object) -> bool:
    return hasattr(type(obj), "untyped_storage")


class _TensorFinder(pickle.Pickler):
    """Goes through a value as a pickle would, and copies no array to do so."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
        self.tensors: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if not _is_tensor(obj):
            return None
        self.tensors.append(obj)
        return id(obj)


def _tensors_in(value: object) -> list[Any]:
    finder = _TensorFinder()
    with suppress(pickle.PicklingError, TypeError):  # A manager can also send a connection.
        finder.dump(value)
    return finder.tensors


class _CloningPickler(pickle.Pickler):
    """Pickles a view of a tensor without the rest of its storage."""

    def reducer_override(self, obj: Any) -> Any:
        if not _is_tensor(obj):
            return NotImplemented
        return pickle.loads, (pickle.dumps(obj.detach().clone()),)


class Copies:
    """This process's way to the copies."""

    def __init__(self, areas: Areas) -> None:
        self._address_file = os.path.join(areas.store, ADDRESS_FILE)
        self._connections: dict[tuple[int, int], Connection] = {}
        self._made: set[str] = set()
        self._filled: set[str] = set()

    def _ask(self, *request: Any) -> Any:
        asker = os.getpid(), threading.get_ident()
        if asker not in self._connections:
            if not system.exists(self._address_file):
                raise CannotCopy
            address = os.fsdecode(system.read_bytes(self._address_file))
            self._connections[asker] = Client(address, authkey=current_process().authkey)
        self._connections[asker].send(request)
        result, error = self._connections[asker].recv()
        if error:
            raise error
        return result

    def _read(self, original: Managed, member: Unread) -> Any:
        """A manager hands out a tensor's very memory, so one is copied while there is room."""
        value = original.call(member.method, member.arguments)
        if not (tensors := _tensors_in(value)):
            return value
        key = original.key, member
        if not self._ask("has", key):
            sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
            if not self._ask("reserve_for_tensors", sizes):
                return value
            _CloningPickler(pickled := io.BytesIO()).dump(value)
            self._ask("keep_pickled", key, pickled.getvalue())
        return self._ask("call", key, "#GETVALUE", (), {})

    def _with_members_read(self, original: Managed, result: Any, levels: int) -> Any:
        if isinstance(result, Unread):
            return self._read(original, result)
        if levels and type(result) in (list, tuple):
            return type(result)(
                self._with_members_read(original, one, levels - 1) for one in result
            )
        if levels and type(result) is dict:
            return {key: self._with_members_read(original, one, 0) for key, one in result.items()}
        return result

    def _has_copy(self, original: Managed) -> bool:
        if original.key not in self._made and self._ask("has", original.key):
            self._made.add(original.key)
        return original.key in self._made

    def _prepare(self, original: Managed, method: str, arguments: Any) -> None:
        """Make the copy if there is none, and give it what the method will need of the original."""
        key = original.key
        if not self._has_copy(original):
            self._ask("make", key, original.kind, _state_of(original))
        if original.kind == "list" and method in _COMPARING_MEMBERS and key not in self._filled:
            self._ask("fill_list", key, original.call("#GETVALUE"))
            self._filled.add(key)
        if original.kind == "dict" and method in _TAKING_A_KEY:
            is_unread = self._ask("is_unread", key, arguments[0])
            if is_unread and not original.call("__contains__", arguments[:1]):  # It was evicted.
                self._ask("call", key, "pop", (arguments[0], None), {})

    def call(self, original: Managed, method: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Until the session changes an object, or takes a tensor from it, the original is read."""
        if method in DESCRIBING and original.kind not in ("dict", "list"):
            return original.call(method)
        if method in _READING and not self._has_copy(original):
            result = original.call(method, arguments, keywords)
            if not _tensors_in(result):
                return result
        if method in ("__repr__", "__str__"):
            return repr(self.call(original, "#GETVALUE", (), {}))
        self._prepare(original, method, arguments)
        result = self._ask("call", original.key, method, arguments, keywords)
        result = self._with_members_read(original, result, _LEVELS_IN_A_RESULT)
        return iter(result) if method in ("__iter__", "__reversed__") else result
