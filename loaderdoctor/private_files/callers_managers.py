"""Keeps a live object's probes from having a manager of the caller's act, and so write files.

A queue over pipes is cut when the caller is forked. A manager is reached by its address.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import os
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.replacing import Original

_PUTTING = ("put", "put_nowait")
_ONLY_ASKING = (
    *("qsize", "empty", "full", "is_set", "wait"),
    *("#GETVALUE", "__repr__", "__str__"),
)
_HOLDING_DATA = ("dict", "list", "set", "Value", "Array", "Namespace", "Iterator", "Lock", "RLock")
"""A dataset's cache is often one of these. Using one runs no code, and wakes no other process."""


class CallersManagers:
    """Replacements for the methods by which a probe would reach a manager of the caller's."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._own_managers = os.path.join(changes.areas.store, "managers")
        """A file with the address of each manager that the session has started, one on a line."""

    def drop_record(self, original: Original, handler: Any, record: Any) -> None:
        """Replaces QueueHandler.enqueue, as a listener in the caller would write the record."""

    def start_manager(self, original: Original, manager: Any, *more: Any, **keywords: Any) -> None:
        """Replaces BaseManager.start, and notes the manager as the session's own."""
        original(manager, *more, **keywords)
        system.append_bytes(self._own_managers, f"{manager.address!r}\n".encode())

    def _is_own(self, address: object) -> bool:
        if not system.exists(self._own_managers):
            return False
        return repr(address) in system.read_bytes(self._own_managers).decode().splitlines()

    def call(self, original: Original, proxy: Any, method: str, *more: Any, **keywords: Any) -> Any:
        """Replaces BaseProxy._callmethod. A put is dropped, and what may act is refused."""
        kind = proxy._token.typeid
        if kind in _HOLDING_DATA or method in _ONLY_ASKING or self._is_own(proxy._token.address):
            return original(proxy, method, *more, **keywords)
        if method in _PUTTING and kind.lower().endswith("queue"):
            return None
        self._changes.note_refusal(
            f"the {kind} in a manager of yours cannot be copied, so it was left alone"
        )
        raise PermissionError("Permission denied by loaderdoctor")
