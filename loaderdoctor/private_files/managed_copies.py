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


class _TensorMeter(pickle.Pickler):
    """Adds up the sizes of the tensors in a value, and copies no array to do so."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
        self.size = 0

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if not (kind.__module__.startswith("torch") and hasattr(kind, "untyped_storage")):
            return None
        self.size += obj.untyped_storage().nbytes()
        return id(obj)


class Copies:
    """Each copy is made when its original is first used."""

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
        meter = _TensorMeter()
        with suppress(pickle.PicklingError, TypeError):  # A manager can also send a connection.
            meter.dump(value)
        if not meter.size:
            return value
        key = original.key, member
        if not self._ask("has", key):
            if not self._ask("reserve_for_tensors", meter.size):
                return value
            self._ask("keep_pickled", key, pickle.dumps(value))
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

    def call(self, original: Managed, method: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        key = original.key
        if key not in self._made and not self._ask("has", key):
            self._ask("make", key, original.kind, _state_of(original))
        self._made.add(key)
        if original.kind == "list" and method in _COMPARING_MEMBERS and key not in self._filled:
            self._ask("fill_list", key, original.call("#GETVALUE"))
            self._filled.add(key)
        if original.kind not in ("dict", "list") and method in ("#GETVALUE", "__repr__", "__str__"):
            return original.call(method)
        if method in ("__repr__", "__str__"):
            return repr(self.call(original, "#GETVALUE", (), {}))
        result = self._ask("call", key, method, arguments, keywords)
        result = self._with_members_read(original, result, _LEVELS_IN_A_RESULT)
        return iter(result) if method in ("__iter__", "__reversed__") else result
