"""Keeps a live object's probes off the queues that its caller serves, whose reader may write files.

A queue over pipes is cut when the caller is forked. One in a manager is reached by its address.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import os
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.replacing import Original

_PUTTING = ("put", "put_nowait")
_TAKING = ("get", "get_nowait", "task_done", "join")
_REFUSED = "a queue in a manager of yours cannot be copied, so nothing was taken from it"


class CallersQueues:
    """Replacements for the methods by which a probe would reach a queue of the caller's."""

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

    def _is_callers_queue(self, proxy: Any) -> bool:
        if not proxy._token.typeid.lower().endswith("queue"):
            return False
        if not system.exists(self._own_managers):
            return True
        own_addresses = system.read_bytes(self._own_managers).decode().splitlines()
        return repr(proxy._token.address) not in own_addresses

    def call_manager(
        self, original: Original, proxy: Any, method: str, *more: Any, **keywords: Any
    ) -> Any:
        """Replaces BaseProxy._callmethod. A put is dropped, and a get is refused."""
        if method not in (*_PUTTING, *_TAKING) or not self._is_callers_queue(proxy):
            return original(proxy, method, *more, **keywords)
        if method in _TAKING:
            self._changes.note_refusal(_REFUSED)
            raise PermissionError("Permission denied by loaderdoctor")
        return None
