"""A process that keeps a session's copies of the objects in the caller's managers.

A manager's dict may say which rows of a cache are filled. The cache is private to the session, and
so that must be too. The session's workers share the copies, as they would the originals.

`start` runs in a session that was forked from the caller, and `Copies` in all of its processes.
"""

import os
import re
import threading
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from multiprocessing import AuthenticationError, current_process
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NoReturn

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Areas

_ADDRESS_FILE = "managed-copies"
_FREE_PLACES = re.compile(r"value=(\d+)")
_MOST_WAITING = 128
_listeners: list[Listener] = []
"""One that is freed removes its socket."""

Call = Callable[..., Any]
"""Calls a method of the real object, by its name."""


class CannotCopy(Exception):
    """The session has no such process, or the object's state cannot be told."""


def _state_of(kind: str, call_original: Call) -> Any:
    if kind == "Event":
        return call_original("is_set")
    if kind.endswith("Semaphore"):
        if found := _FREE_PLACES.search(call_original("__repr__")):  # From Python 3.11.
            return int(found[1])
        raise CannotCopy
    return call_original("#GETVALUE")


def _copy_from(kind: str, state: Any) -> Any:
    if kind == "Event":
        event = threading.Event()
        if state:
            event.set()
        return event
    return threading.Semaphore(state) if kind.endswith("Semaphore") else state


class _Keeper:
    """The copies themselves, each under a key that names its original."""

    def __init__(self) -> None:
        self._copies: dict[str, Any] = {}

    def has(self, key: str) -> bool:
        return key in self._copies

    def keep(self, key: str, kind: str, state: Any) -> None:
        self._copies.setdefault(key, _copy_from(kind, state))  # Another worker may have been first.

    def call(self, key: str, method: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        if method == "#GETVALUE":
            return self._copies[key]
        result = getattr(self._copies[key], method)(*arguments, **keywords)
        if isinstance(result, (KeysView, ValuesView, ItemsView)):
            return list(result)
        return iter(list(result)) if isinstance(result, Iterator) else result

    def answer(self, connection: Connection) -> None:
        with connection, suppress(OSError):
            while True:
                try:
                    request, *arguments = connection.recv()
                    connection.send((getattr(self, request)(*arguments), None))
                except EOFError:
                    return
                except Exception as error:
                    connection.send((None, error))


def _serve(listener: Listener) -> NoReturn:
    keeper = _Keeper()
    try:
        while True:
            with suppress(
                EOFError, ConnectionError, AuthenticationError
            ):  # A worker may be killed.
                threading.Thread(target=keeper.answer, args=(listener.accept(),)).start()
    finally:
        os._exit(1)


def start(areas: Areas, fork: Callable[[], int]) -> None:
    """Start the process, which is killed with the session."""
    listener = Listener(backlog=_MOST_WAITING, authkey=current_process().authkey)
    if fork() == 0:
        _serve(listener)
    system.append_bytes(os.path.join(areas.store, _ADDRESS_FILE), os.fsencode(listener.address))
    _listeners.append(listener)


class Copies:
    """Calls methods of the copies. Each is made when its original is first used."""

    def __init__(self, areas: Areas) -> None:
        self._address_file = os.path.join(areas.store, _ADDRESS_FILE)
        self._connections: dict[tuple[int, int], Connection] = {}
        self._known: set[str] = set()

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

    def call(self, key: str, kind: str, call_original: Call, *method_and_arguments: Any) -> Any:
        if key not in self._known and not self._ask("has", key):
            self._ask("keep", key, kind, _state_of(kind, call_original))
        self._known.add(key)
        return self._ask("call", key, *method_and_arguments)
