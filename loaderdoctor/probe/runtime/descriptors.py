"""This process's open descriptors, and the objects that hold them."""

import io
import os
import socket
from collections.abc import Iterator
from typing import Any

from loaderdoctor.objects.ownership import is_user_class
from loaderdoctor.objects.trail import Step
from loaderdoctor.objects.walk import defines, is_a, walk_program

_HIGHEST_DESCRIPTOR = 4096


def open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in range(3, _HIGHEST_DESCRIPTOR if os.name == "posix" else 0):
        try:
            yield descriptor, os.fstat(descriptor)
        except OSError:
            continue


def descriptor_of(obj: Any) -> int | None:
    """multiprocessing's own connections are made to be shared, and do not count."""
    is_native = is_a(obj, (io.IOBase, socket.socket)) or (
        defines(obj, "fileno") and not is_user_class(type(obj))
    )
    try:
        is_queue = type(obj).__module__.startswith("multiprocessing")
        return int(obj.fileno()) if is_native and not is_queue else None
    except Exception:
        return None


def owners(roots: list[Step]) -> dict[int, Step]:
    found: dict[int, Step] = {}
    for step in walk_program(roots):
        if (descriptor := descriptor_of(step.obj)) is not None:
            found.setdefault(descriptor, step)
    return found
