"""Judges the system calls which the overlay and Landlock would get wrong.

An overlay copies a file of any size that native code opens for update. Landlock lets a new mode or
time through, and before Linux 5.19 there is none that can be used. This guards against mistakes,
and not against an attacker.

It runs in the gatekeeper, except that a session's first process asks for `calls_to_hold`.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from loaderdoctor.private_files import landlock, system
from loaderdoctor.private_files.areas import SEMAPHORE_OR_TENSOR, SHARED_MEMORY, Area, Areas
from loaderdoctor.private_files.changes import WRITING_FLAGS, Changes
from loaderdoctor.private_files.originals import (
    LARGEST_COPY_BYTES,
    MEGABYTE,
    MOST_BYTES_COPIED,
    SMALL_BYTES,
    Originals,
)
from loaderdoctor.private_files.seccomp import FlagTest, HeldCall, Listener
from loaderdoctor.private_files.system_calls import (
    OPENAT2,
    OPERANDS,
    UNLINK,
    Action,
    Operand,
    location_of,
    open_flags,
    root_of,
)

_NAMELESS = " (deleted)"
_COPYING_WITHOUT_PRIVILEGES = (Action.SET_ATTRIBUTE, Action.MOVE, Action.LINK_TO)
_TO_WRITE = os.O_WRONLY | os.O_RDWR
_AS_A_SHELL_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
_OF_RUNTIMES = ("loaderdoctor-", "__KMP_REGISTERED_LIB_")
"""The blocks of our other sessions, and those that Intel's OpenMP makes for each process."""
_TAKING_A_NAME = (Action.REMOVE, Action.MOVE, Action.REPLACE)
_KEEPING_NO_CONTENTS = os.O_TRUNC | os.O_EXCL


def _has_staged_data(areas: Areas) -> bool:
    """Whether /dev/shm has a folder with no overlay. Landlock has to leave its files open."""
    with suppress(OSError):
        paths = (os.path.join(SHARED_MEMORY, name) for name in system.listdir(SHARED_MEMORY))
        return any(system.is_folder(path) and areas.of(path) is Area.PROTECTED for path in paths)
    return False


def _staged_files(areas: Areas) -> set[str]:
    """The files at the top of /dev/shm that have no overlay, and may be the user's."""
    if areas.is_all_overlaid or not system.is_folder(SHARED_MEMORY):
        return set()
    names = (name for name in system.listdir(SHARED_MEMORY) if not name.startswith(_OF_RUNTIMES))
    paths = (os.path.join(SHARED_MEMORY, name) for name in names)
    return {path for path in paths if not SEMAPHORE_OR_TENSOR.match(path)}


def must_hold_every_write(areas: Areas) -> bool:
    """Whether Landlock is missing, or would let some write through."""
    return not landlock.is_available() or _has_staged_data(areas)


def calls_to_hold(areas: Areas) -> Iterator[tuple[int, FlagTest | None]]:
    """As few as will do, since each costs the caller a wait."""
    holds_all = areas.holds_every_write
    if holds_all:
        yield OPENAT2, None
    elif _staged_files(areas):  # `unzip` would remove one, and then be refused its new file.
        yield UNLINK, None
    for number, (operand, *others) in OPERANDS.items():
        if operand.action is not Action.OPEN or operand.flags is None:
            may_copy = bool(others) and areas.has_user_namespace  # It renames or links.
            may_be_real = _takes_a_name(number, operand) and not areas.is_all_overlaid
            if holds_all or may_copy or may_be_real or operand.action is Action.SET_ATTRIBUTE:
                yield number, None
        elif holds_all:
            yield number, FlagTest(operand.flags, any_of=WRITING_FLAGS, none_of=0)
        elif areas.overlays:
            yield number, FlagTest(operand.flags, any_of=_TO_WRITE, none_of=_KEEPING_NO_CONTENTS)
        else:
            yield number, FlagTest(operand.flags, any_of=_AS_A_SHELL_WRITES, none_of=os.O_NOFOLLOW)


def _takes_a_name(number: int, operand: Operand) -> bool:
    """Whether the call removes or replaces a file, as no user of shared memory does."""
    return operand.action in _TAKING_A_NAME and number != UNLINK


def _writes_a_plain_file(flags: int) -> bool:
    """Whether it is opened as by `>`, `>>` or `tar`. shm_open always adds O_NOFOLLOW."""
    return bool(flags & _AS_A_SHELL_WRITES) and not flags & os.O_NOFOLLOW


def _error_for(action: Action, flags: int, exists: bool) -> int:
    """The error for a refused change. A program that checks for another must still get that one."""
    is_exclusive = action in (Action.CREATE, Action.MAKE_FOLDER) or flags & os.O_EXCL
    if exists and is_exclusive:
        return errno.EEXIST
    if not (exists or is_exclusive or action is Action.REPLACE or flags & os.O_CREAT):
        return errno.ENOENT
    return errno.EXDEV if action is Action.LINK_TO else errno.EACCES  # A program then copies.


class Gate:
    """Answers the held calls of one session."""

    def __init__(self, areas: Areas, listener: Listener) -> None:
        self._areas = areas
        self._listener = listener
        self._staged_files = _staged_files(areas)
        self._copied: dict[str, int] = {}
        """The sizes of the files that the overlay has been let copy."""

    def _is_protected(
        self, call: HeldCall, operand: Operand, location: str, mode: int | None
    ) -> bool:
        """Whether the change would be real. Workers need blocks at the top of /dev/shm."""
        action = operand.action
        if not os.path.isabs(location) or (mode is None and location.endswith(_NAMELESS)):
            return False  # A descriptor may lead to a pipe, or to a file that has no name.
        is_folder = action is Action.MAKE_FOLDER or stat.S_ISDIR(mode or 0)
        if is_folder and action in (Action.OPEN, Action.TRUNCATE):
            return False  # The kernel refuses that itself, or makes a file with no name.
        is_written_as_a_file = _writes_a_plain_file(open_flags(call, operand))
        is_no_block = is_folder or is_written_as_a_file or _takes_a_name(call.number, operand)
        removes_staged_file = action is Action.REMOVE and location in self._staged_files
        if os.path.dirname(location) == SHARED_MEMORY and not (is_no_block or removes_staged_file):
            return False
        if action in _TAKING_A_NAME:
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

    def _copies_data(self, call: HeldCall, operand: Operand, location: str) -> bool:
        """Whether an overlay must have its own copy of the file's data for the call."""
        if operand.action is Action.OPEN:
            flags = open_flags(call, operand)
            is_for_update = bool(flags & _TO_WRITE) and not flags & _KEEPING_NO_CONTENTS
            return is_for_update and system.access(root_of(call) + location, os.W_OK)
        return self._areas.has_user_namespace and operand.action in _COPYING_WITHOUT_PRIVILEGES

    def _would_copy_too_much(self, call: HeldCall, operand: Operand, location: str) -> bool:
        """Whether an overlay would pass a limit with its copy of the file. If not, that counts."""
        is_overlaid = self._areas.of(location) is Area.OVERLAID
        if not (is_overlaid and self._copies_data(call, operand, location)):
            return False
        if not Originals(self._areas, root_of(call)).costs_a_copy(location, over_bytes=MEGABYTE):
            return False
        largest = SMALL_BYTES if operand.action is Action.SET_ATTRIBUTE else LARGEST_COPY_BYTES
        size = system.lstat(root_of(call) + location).st_size
        copied = self._copied | {location: size}
        if size > largest or sum(copied.values()) > MOST_BYTES_COPIED:
            return True
        self._copied = copied
        return False

    def _intervene(self, call: HeldCall, operand: Operand) -> bool:
        """Answer the call if it must not act on this operand, and return whether it was."""
        location = location_of(call, operand)
        mode = system.mode_of(root_of(call) + location)
        exists = mode is not None
        flags = open_flags(call, operand)
        is_protected = self._is_protected(call, operand, location, mode)
        if not (is_protected or (exists and self._would_copy_too_much(call, operand, location))):
            return False
        if operand.action is Action.SET_ATTRIBUTE and exists:
            self._listener.skip(call)
        elif is_protected:
            self._listener.fail(call, _error_for(operand.action, flags, exists))
        elif operand.action is Action.OPEN:
            self._open_without_a_copy(call, location, flags)
        else:
            Changes(self._areas).note_too_large(location)
            self._listener.fail(call, errno.EACCES)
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
