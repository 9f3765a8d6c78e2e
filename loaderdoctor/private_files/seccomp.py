"""Has Linux hold some system calls of a process and its children, until a listener answers them.

It needs no privilege. If the listener goes away, those calls fail, and so change nothing.

A session's first process installs the filter, and the gatekeeper listens.
"""

import ctypes
import os
import platform
import re
import select
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from loaderdoctor.private_files import filters

if sys.platform == "linux":
    from fcntl import ioctl

_OLDEST_KERNEL = (5, 5)
"""Before it, a listener could not let a call go on."""
_SECCOMP = 317
_SET_FILTER = 1
_KEEP_SPECULATION = 1 << 2
"""Before Linux 5.16, a filter would otherwise slow all of the process's code."""
_NEW_LISTENER = 1 << 3
_WAIT_THROUGH_SIGNALS = 1 << 5
"""From Linux 5.19, no signal but a fatal one ends a call that the listener has received."""

_X86_64 = 0xC000003E
_HOLD = 0x7FC00000

# A listener's requests.
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE = 1
_WAKE_ON_THE_SAME_CORE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


class FlagTest(NamedTuple):
    """Holds a call only if that argument has one of the bits `any_of`, and none of `none_of`."""

    argument: int
    any_of: int
    none_of: int


class HeldCall(NamedTuple):
    """A system call that waits for its answer."""

    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def may_be_available() -> bool:
    """Whether the kernel is new enough, and is of the architecture whose calls are known here."""
    is_known = sys.platform == "linux" and platform.machine() == "x86_64"
    return is_known and _kernel_version() >= _OLDEST_KERNEL


def _instructions_for(number: int, test: FlagTest | None) -> list[filters.Instruction]:
    body: list[filters.Instruction] = [(filters.RETURN, 0, 0, _HOLD)]
    if test:
        body = [
            filters.load_argument(test.argument),
            (filters.JUMP_IF_ANY_BIT, 2, 0, test.none_of),
            (filters.JUMP_IF_ANY_BIT, 0, 1, test.any_of),
            (filters.RETURN, 0, 0, _HOLD),
            (filters.RETURN, 0, 0, filters.ALLOW),
        ]
    return [(filters.JUMP_IF_EQUAL, 0, len(body), number), *body]


def hold(calls: Iterable[tuple[int, FlagTest | None]]) -> int | None:
    """Have the calls with these numbers held from now on, and return the listener's descriptor.

    It is None if the kernel refuses, as it does where a container has a listener already.
    """
    program = [
        (filters.LOAD, 0, 0, filters.ARCHITECTURE),
        (filters.JUMP_IF_EQUAL, 1, 0, _X86_64),
        (filters.RETURN, 0, 0, filters.ALLOW),
        (filters.LOAD, 0, 0, filters.NUMBER),
        *(one for number, test in calls for one in _instructions_for(number, test)),
        (filters.RETURN, 0, 0, filters.ALLOW),
    ]
    filters.give_up_new_privileges()
    flags = _NEW_LISTENER | _KEEP_SPECULATION
    if _kernel_version() >= (5, 19):
        flags |= _WAIT_THROUGH_SIGNALS
    words = map(ctypes.c_long, (_SECCOMP, _SET_FILTER, flags))
    descriptor = int(ctypes.CDLL(None).syscall(*words, filters.packed(program)))
    return descriptor if descriptor >= 0 else None


class Listener:
    """Receives held calls, and answers them. An answer to a call that has ended is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with suppress(OSError):  # It needs Linux 6.6.
            ioctl(descriptor, _SET_FLAGS, _WAKE_ON_THE_SAME_CORE)

    def calls(self) -> Iterator[HeldCall]:
        """Each call as it is held, until no process has the filter."""
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        while not waiting.poll()[0][1] & select.POLLHUP:
            notification = bytearray(_NOTIFICATION.size)
            try:
                ioctl(self._descriptor, _RECEIVE, notification)
            except OSError:  # A signal has ended the call meanwhile.
                continue
            call_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            yield HeldCall(call_id, thread, number, tuple(arguments))

    def _answer(self, call: HeldCall, result: int = 0, error: int = 0, flags: int = 0) -> None:
        with suppress(FileNotFoundError):
            answer = bytearray(struct.pack("QqiI", call.id, result, -error, flags))
            ioctl(self._descriptor, _SEND, answer)

    def let_go_on(self, call: HeldCall) -> None:
        self._answer(call, flags=_CONTINUE)

    def skip(self, call: HeldCall) -> None:
        """Have the call succeed, and do nothing."""
        self._answer(call)

    def fail(self, call: HeldCall, error: int) -> None:
        self._answer(call, error=error)

    def give(self, call: HeldCall, descriptor: int, flags: int) -> None:
        """Have an `open` with these flags return a copy of `descriptor`. It needs Linux 5.9."""
        request = bytearray(struct.pack("QIIII", call.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        self._answer(call, result=ioctl(self._descriptor, _ADD_DESCRIPTOR, request))
