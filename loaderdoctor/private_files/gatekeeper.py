"""A process that judges the system calls which the overlay and Landlock would get wrong.

An overlay copies a file of any size that native code opens for update. Landlock lets a new mode or
time through, and before Linux 5.19 there is none that can be used. So the kernel holds those calls
until this process has answered them. It guards against mistakes, and not against an attacker.

The session server forks it. `submit` runs in a session's first process.
"""

import errno
import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from loaderdoctor.private_files import landlock, seccomp, system
from loaderdoctor.private_files.areas import SHARED_MEMORY, Area, Areas
from loaderdoctor.private_files.changes import WRITING_FLAGS, Changes
from loaderdoctor.private_files.originals import LARGEST_COPY_BYTES, Originals
from loaderdoctor.private_files.seccomp import FlagTest, HeldCall, Listener
from loaderdoctor.private_files.system_calls import (
    OPENAT2,
    OPERANDS,
    Action,
    Operand,
    location_of,
    open_flags,
    root_of,
)

_LONGEST_PATH = 4096
_NAMELESS = " (deleted)"
_TO_WRITE = os.O_WRONLY | os.O_RDWR
_KEEPING_NO_CONTENTS = os.O_TRUNC | os.O_EXCL


def _calls_to_hold(areas: Areas) -> Iterator[tuple[int, FlagTest | None]]:
    """As few as will do, since each costs the caller a wait."""
    has_landlock = landlock.is_available()
    if not has_landlock:
        yield OPENAT2, None
    for number, (operand, *_) in OPERANDS.items():
        if operand.action is not Action.OPEN or operand.flags is None:
            if operand.action is Action.SET_ATTRIBUTE or not has_landlock:
                yield number, None
        elif not has_landlock:
            yield number, FlagTest(operand.flags, any_of=WRITING_FLAGS, none_of=0)
        elif areas.overlays:
            yield number, FlagTest(operand.flags, any_of=_TO_WRITE, none_of=_KEEPING_NO_CONTENTS)


def _error_for(action: Action, flags: int, exists: bool) -> int:
    """The error for a refused change. A program that checks for another must still get that one."""
    is_exclusive = action in (Action.CREATE, Action.MAKE_FOLDER) or flags & os.O_EXCL
    if exists and is_exclusive:
        return errno.EEXIST
    if not (exists or is_exclusive or action is Action.REPLACE or flags & os.O_CREAT):
        return errno.ENOENT
    return errno.EXDEV if action is Action.LINK_TO else errno.EACCES  # A program then copies.


class _Gate:
    """Answers the held calls of one session."""

    def __init__(self, areas: Areas, listener: Listener) -> None:
        self._areas = areas
        self._listener = listener

    def _is_protected(self, location: str, action: Action, mode: int | None) -> bool:
        """Whether the change would be real. Workers need files in /dev/shm, though no folders."""
        if not os.path.isabs(location) or (mode is None and location.endswith(_NAMELESS)):
            return False  # A descriptor may lead to a pipe, or to a file that has no name.
        is_folder = action is Action.MAKE_FOLDER or stat.S_ISDIR(mode or 0)
        if is_folder and action in (Action.OPEN, Action.TRUNCATE):
            return False  # The kernel refuses that itself, or makes a file with no name.
        if system.is_inside(location, SHARED_MEMORY) and not is_folder:
            return False
        if action in (Action.REMOVE, Action.REPLACE):
            location = os.path.dirname(location)
        return self._areas.of(location) is Area.PROTECTED

    def _open_without_a_copy(self, call: HeldCall, location: str, flags: int) -> None:
        """As for Python: lines that are appended are dropped, and any other open only reads."""
        if flags & os.O_APPEND and flags & os.O_WRONLY:
            descriptor = system.open(os.devnull, os.O_WRONLY)
        else:
            Changes(self._areas).note_too_large(location)
            descriptor = system.open(root_of(call) + location, os.O_RDONLY)
        try:
            self._listener.give(call, descriptor, flags)
        except OSError:
            self._listener.fail(call, errno.EACCES)
        finally:
            system.close(descriptor)

    def _would_copy_too_much(self, call: HeldCall, operand: Operand, location: str) -> bool:
        """Whether an overlay would copy a large file for the call. The file exists."""
        if self._areas.of(location) is not Area.OVERLAID:
            return False
        originals = Originals(self._areas, root_of(call))
        if operand.action is Action.SET_ATTRIBUTE:  # With privileges, no data is copied for that.
            return self._areas.has_user_namespace and originals.costs_a_copy(location)
        flags = open_flags(call, operand)
        is_for_update = flags & _TO_WRITE and not flags & _KEEPING_NO_CONTENTS
        may_write = system.access(root_of(call) + location, os.W_OK)
        return bool(is_for_update and may_write) and originals.costs_a_copy(
            location, over_bytes=LARGEST_COPY_BYTES
        )

    def _intervene(self, call: HeldCall, operand: Operand) -> bool:
        """Answer the call if it must not act on this operand, and return whether it was."""
        location = location_of(call, operand)
        mode = system.mode_of(root_of(call) + location)
        exists = mode is not None
        is_protected = self._is_protected(location, operand.action, mode)
        if not (is_protected or (exists and self._would_copy_too_much(call, operand, location))):
            return False
        flags = open_flags(call, operand)
        if operand.action is Action.SET_ATTRIBUTE and exists:
            self._listener.skip(call)
        elif is_protected:
            self._listener.fail(call, _error_for(operand.action, flags, exists))
        else:
            self._open_without_a_copy(call, location, flags)
        return True

    def answer(self, call: HeldCall) -> None:
        if call.number == OPENAT2:
            self._listener.fail(call, errno.ENOSYS)
            return
        # Its path is one that the kernel will refuse too, or its process may not be looked at.
        with suppress(OSError, OverflowError):
            if any(self._intervene(call, operand) for operand in OPERANDS[call.number]):
                return
        self._listener.let_go_on(call)


def _serve_session(store: str, descriptor: int) -> None:
    try:
        listener = Listener(descriptor)
        with suppress(FileNotFoundError):  # The session may have been ended already.
            gate = _Gate(Areas.saved_in(store), listener)
            for call in listener.calls():
                gate.answer(call)
    finally:
        system.close(descriptor)


def _serve(connection: socket.socket) -> NoReturn:
    """Serve each session in a thread, until the session server has ended."""
    try:
        while True:
            store, descriptors, *_ = socket.recv_fds(connection, _LONGEST_PATH, 1)
            if not descriptors:
                break
            threading.Thread(target=_serve_session, args=(os.fsdecode(store), *descriptors)).start()
    finally:
        os._exit(0)


class Gatekeeper(NamedTuple):
    """The process, as the session server and its forks know it."""

    pid: int
    connection: socket.socket

    def submit(self, areas: Areas) -> None:
        """Have it judge the calls of this process, and of all that this starts."""
        with self.connection:
            if (descriptor := seccomp.hold(_calls_to_hold(areas))) is not None:
                socket.send_fds(self.connection, [os.fsencode(areas.store)], [descriptor])
                system.close(descriptor)


def start() -> Gatekeeper | None:
    """Fork the gatekeeper, if this machine can have one."""
    if not (seccomp.may_be_available() and hasattr(os, "fork")):
        return None
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        ours.close()
        _serve(theirs)
    theirs.close()
    return Gatekeeper(pid, ours)
