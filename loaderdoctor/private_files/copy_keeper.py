"""The process that keeps a session's copies of the objects in the caller's managers.

`start` runs in a session that was forked from the caller. managed_copies.py is the other side.
"""

import os
import pickle
import threading
from collections.abc import Callable, Hashable, ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError, current_process
from multiprocessing.connection import Connection, Listener
from types import SimpleNamespace
from typing import Any, NoReturn

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.originals import LARGEST_COPY_BYTES

ADDRESS_FILE = "copy-keeper"
_MOST_WAITING = 128
_MOST_TENSORS = 30_000
"""Each takes a descriptor and a memory map, of which Linux allows 65,530."""
_listeners: list[Listener] = []
"""One that is freed removes its socket."""


@dataclass(frozen=True, slots=True)
class Unread:
    """Stands in a copy for a member of the original, and says which call would fetch it.

    A cache may hold gigabytes, of which a check reads a little.
    """

    method: str
    arguments: tuple[Any, ...] = ()


class _Value:
    def __init__(self) -> None:
        self._value: object = Unread("get")

    def get(self) -> object:
        return self._value

    def set(self, value: object) -> None:
        self._value = value


def _event(is_set: bool) -> threading.Event:
    event = threading.Event()
    if is_set:
        event.set()
    return event


_MAKERS: dict[str, Callable[[Any], object]] = {
    "dict": lambda keys: {key: Unread("__getitem__", (key,)) for key in keys},
    "list": lambda length: [Unread("__getitem__", (index,)) for index in range(length)],
    "Namespace": lambda _: SimpleNamespace(),
    "Value": lambda _: _Value(),
    "Array": lambda array: array,
    "set": set,
    "Event": _event,
    "Lock": lambda _: threading.Lock(),
    "RLock": lambda _: threading.RLock(),
    "Semaphore": threading.Semaphore,
    "BoundedSemaphore": threading.Semaphore,
}
"""For each kind of a manager's objects, how to make a copy from what is known of the original."""
COPIED_KINDS = tuple(_MAKERS)


class _Keeper:
    """The copies, each under a key that names its original. A client asks for a public method."""

    def __init__(self, most_tensors: int) -> None:
        self._copies: dict[Hashable, Any] = {}
        self._bytes_left = LARGEST_COPY_BYTES
        self._descriptors_left = most_tensors

    def has(self, key: Hashable) -> bool:
        return key in self._copies

    def make(self, key: Hashable, kind: str, state: Any) -> None:
        self._copies.setdefault(key, _MAKERS[kind](state))  # Another worker may have been first.

    def fill_list(self, key: Hashable, original: list[Any]) -> None:
        members = self._copies[key]
        for position, member in enumerate(members):
            if isinstance(member, Unread):
                members[position] = original[member.arguments[0]]

    def is_unread(self, key: Hashable, name: Hashable) -> bool:
        return isinstance(self._copies[key].get(name), Unread)

    def reserve_for_tensors(self, sizes: list[int]) -> bool:
        has_room = sum(sizes) <= self._bytes_left and len(sizes) <= self._descriptors_left
        if has_room:
            self._bytes_left -= sum(sizes)
            self._descriptors_left -= len(sizes)
        return has_room

    def keep_pickled(self, key: Hashable, pickled: bytes) -> None:
        self._copies.setdefault(key, pickle.loads(pickled))

    def call(self, key: Hashable, method: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        copy = self._copies[key]
        if method == "#GETVALUE":
            return copy
        if method == "__getattribute__":
            return vars(copy).get(arguments[0], Unread(method, tuple(arguments)))
        result = getattr(copy, method)(*arguments, **keywords)
        is_live = isinstance(result, (KeysView, ValuesView, ItemsView, Iterator))
        return list(result) if is_live else result


def _answer(connection: Connection, keeper: _Keeper) -> None:
    with connection, suppress(OSError):
        while True:
            try:
                request, *arguments = connection.recv()
                connection.send((getattr(keeper, request)(*arguments), None))
            except EOFError:
                return
            except Exception as error:
                connection.send((None, error))


def _serve(listener: Listener) -> NoReturn:
    try:
        import resource  # Windows has none, and imports this file too.

        _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
        keeper = _Keeper(min(most_descriptors // 2, _MOST_TENSORS))
        while True:
            # A worker may be killed as it connects.
            with suppress(EOFError, ConnectionError, AuthenticationError):
                threading.Thread(target=_answer, args=(listener.accept(), keeper)).start()
    finally:
        os._exit(1)


def start(areas: Areas, fork: Callable[[], int]) -> None:
    """Start the process, which is killed with the session."""
    listener = Listener(backlog=_MOST_WAITING, authkey=current_process().authkey)
    if fork() == 0:
        _serve(listener)
    system.append_bytes(os.path.join(areas.store, ADDRESS_FILE), os.fsencode(listener.address))
    _listeners.append(listener)
