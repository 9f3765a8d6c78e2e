"""Keeps a live object's probes from changing a manager of the caller's, or having it run code.

A queue over pipes is cut when the caller is forked. A manager is reached by its address.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from loaderdoctor.private_files import managed_copies, system
from loaderdoctor.private_files.changes import LEFT_ALONE_FILE, Changes
from loaderdoctor.private_files.copy_keeper import COPIED_KINDS
from loaderdoctor.private_files.replacing import Original

PACKAGES = ("multiprocessing", "multiprocess")
"""The second is a fork of the first, which Hugging Face's datasets installs."""
_PUTTING = ("put", "put_nowait")
_ASKING_A_QUEUE = ("qsize", "empty", "full")
_QUEUES = ("Queue", "JoinableQueue")
_MADE_WITHOUT_USERS_CODE = (*COPIED_KINDS, *_QUEUES, "Condition", "Barrier")


def caller_has_proxies() -> bool:
    """Whether the caller uses a manager. It runs in a session that was forked from that."""
    for package in PACKAGES:
        if managers := sys.modules.get(f"{package}.managers"):
            inherited = list(managers.util._afterfork_registry.values())
            if any(isinstance(obj, managers.BaseProxy) for obj in inherited):
                return True
    return False


def _key_of(token: Any) -> str:
    return f"{token.address!r} {token.id}"


class CallersManagers:
    """Replacements for the methods by which a probe would reach a manager of the caller's."""

    def __init__(self, changes: Changes) -> None:
        self._copies = managed_copies.Copies(changes.areas)
        self._left_alone_file = os.path.join(changes.areas.store, LEFT_ALONE_FILE)
        self._own_file = os.path.join(changes.areas.store, "managers")
        """A line for each manager that the session has started, and each object it has made."""

    def drop_record(self, original: Original, handler: Any, record: Any) -> None:
        """Replaces QueueHandler.enqueue, as a listener in the caller would write the record."""

    def dispatch(
        self,
        original: Original,
        connection: Any,
        key: Any,
        request: str,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        """Replaces `dispatch`. A SharedMemoryManager would fail to free a private block."""
        if request == "track_segment":
            return None
        return original(connection, key, request, *more, **keywords)

    def _refuse(self, kind: str) -> NoReturn:
        if not system.exists(self._left_alone_file):
            reason = f"the {kind} in a manager of yours cannot be copied, so it was left alone"
            system.append_bytes(self._left_alone_file, reason.encode())
        raise RuntimeError("loaderdoctor has refused a call to your manager.")

    def _note_as_own(self, line: str) -> None:
        system.append_bytes(self._own_file, f"{line}\n".encode())

    def _is_own(self, *lines: str) -> bool:
        if not system.exists(self._own_file):
            return False
        return not set(lines).isdisjoint(system.read_bytes(self._own_file).decode().splitlines())

    def start_manager(self, original: Original, manager: Any, *more: Any, **keywords: Any) -> None:
        """Replaces BaseManager.start."""
        original(manager, *more, **keywords)
        self._note_as_own(repr(manager.address))

    def create(
        self, original: Original, manager: Any, kind: str, /, *more: Any, **keywords: Any
    ) -> Any:
        """Replaces BaseManager._create, which calls a constructor in the manager's process."""
        if self._is_own(repr(manager.address)):
            return original(manager, kind, *more, **keywords)
        if kind not in _MADE_WITHOUT_USERS_CODE:
            self._refuse(kind)
        token, methods = original(manager, kind, *more, **keywords)
        self._note_as_own(_key_of(token))
        return token, methods

    def call(
        self, original: Original, proxy: Any, method: str, args: Any = (), kwds: Any = None
    ) -> Any:
        """Replaces BaseProxy._callmethod. It copies data, drops a put, and refuses the rest."""
        token, keywords = proxy._token, kwds or {}
        kind, key = token.typeid, _key_of(token)
        # An iterator can only have come from an object of the session's own.
        if kind == "Iterator" or self._is_own(repr(token.address), key):
            return original(proxy, method, args, keywords)
        if kind in COPIED_KINDS:
            managed = managed_copies.Managed(key, kind, partial(original, proxy))
            with suppress(managed_copies.CannotCopy):
                return self._copies.call(managed, method, args, keywords)
        is_queue = kind in _QUEUES
        if method in managed_copies.DESCRIBING or (is_queue and method in _ASKING_A_QUEUE):
            return original(proxy, method, args, keywords)
        if not (method in _PUTTING and kind.lower().endswith("queue")):
            self._refuse(kind)
        return None
