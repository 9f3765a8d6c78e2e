"""Whether workers receive on a socket or pipe that the main process opened."""

import io
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from loaderdoctor.model.evidence import HandleShared
from loaderdoctor.objects.places import held_step, place_of
from loaderdoctor.objects.trail import Step
from loaderdoctor.objects.walk import is_a
from loaderdoctor.probe.check.tracing import Trace
from loaderdoctor.probe.runtime import descriptors

_RECEIVING = ("recv", "read", "peek")

Identity = tuple[int, int]


def _identity(descriptor: int) -> Identity:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def open_connections() -> frozenset[Identity]:
    return frozenset(
        (status.st_dev, status.st_ino)
        for _, status in descriptors.open_descriptors()
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)
    )


class ConnectionWatch:
    """In a worker: reports a read from one of the main process's sockets or pipes."""

    def __init__(
        self, inherited: frozenset[Identity], roots: list[Step], report: Callable[[Any], None]
    ) -> None:
        self._report = report
        self._unreported = {}
        for descriptor, step in descriptors.owners(roots).items() if inherited else ():
            with suppress(OSError):
                if _identity(descriptor) in inherited:
                    self._unreported[descriptor] = _identity(descriptor), step
        self.trace = Trace(self._on_native_call) if self._unreported else None

    def _on_native_call(self, function: Any) -> None:
        if not function.__name__.startswith(_RECEIVING):
            return
        descriptor = descriptors.descriptor_of(getattr(function, "__self__", None))
        if descriptor in self._unreported and self.trace:
            identity, step = self._unreported.pop(descriptor)
            if _identity(descriptor) == identity:
                place = place_of(held_step(step))
                locked = self.trace.took_process_lock
                self._report(HandleShared(place, "connection", True, locked))


def idle_connections(roots: list[Step], used: set[str]) -> Iterator[HandleShared]:
    """Connections inside C libraries, such as database drivers, whose use cannot be seen."""
    for descriptor, step in descriptors.owners(roots).items():
        with suppress(OSError):
            native = not is_a(step.obj, (io.IOBase, socket.socket))
            if native and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                place = place_of(held_step(step))
                if place.attribute in used:
                    yield HandleShared(place, "connection", False, False)
