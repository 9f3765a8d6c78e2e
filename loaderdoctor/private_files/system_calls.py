"""Linux's system calls that change files on x86-64, and the files that a held one names.

It runs in the gatekeeper, and in a session's first process.
"""

import ctypes
import errno
import os
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import SEMAPHORE_OR_TENSOR
from loaderdoctor.private_files.seccomp import HeldCall

_CURRENT_FOLDER = -100
LONGEST_PATH = 4096
_MOST_LINKS = 40
_AT_SYMLINK_NOFOLLOW = 0x100


class Action(Enum):
    """What a call does to a file that it names."""

    OPEN = auto()
    TRUNCATE = auto()
    CREATE = auto()
    MAKE_FOLDER = auto()
    REMOVE = auto()
    MOVE = auto()
    REPLACE = auto()
    LINK_TO = auto()
    SET_ATTRIBUTE = auto()


class Operand(NamedTuple):
    """A file that a call acts on, by the positions of the arguments that name it."""

    action: Action
    path: int | None
    descriptor: int | None = None
    """That of the folder in which a relative path starts. With no path, that of the file."""
    flags: int | None = None
    follows_link: bool = False


_attribute = partial(Operand, Action.SET_ATTRIBUTE, follows_link=True)
_ATTRIBUTE_OF_LINK = Operand(Action.SET_ATTRIBUTE, 0)
OPERANDS: dict[int, list[Operand]] = {
    2: [Operand(Action.OPEN, 0, flags=1, follows_link=True)],  # open
    257: [Operand(Action.OPEN, 1, 0, flags=2, follows_link=True)],  # openat
    85: [Operand(Action.OPEN, 0, follows_link=True)],  # creat
    76: [Operand(Action.TRUNCATE, 0, follows_link=True)],  # truncate
    82: [Operand(Action.MOVE, 0), Operand(Action.REPLACE, 1)],  # rename
    264: [Operand(Action.MOVE, 1, 0), Operand(Action.REPLACE, 3, 2)],  # renameat
    316: [Operand(Action.MOVE, 1, 0), Operand(Action.REPLACE, 3, 2)],  # renameat2
    83: [Operand(Action.MAKE_FOLDER, 0)],  # mkdir
    258: [Operand(Action.MAKE_FOLDER, 1, 0)],  # mkdirat
    84: [Operand(Action.REMOVE, 0)],  # rmdir
    87: [Operand(Action.REMOVE, 0)],  # unlink
    263: [Operand(Action.REMOVE, 1, 0)],  # unlinkat
    86: [Operand(Action.CREATE, 1), Operand(Action.LINK_TO, 0)],  # link
    265: [Operand(Action.CREATE, 3, 2), Operand(Action.LINK_TO, 1, 0, follows_link=True)],  # linkat
    88: [Operand(Action.CREATE, 1)],  # symlink
    266: [Operand(Action.CREATE, 2, 1)],  # symlinkat
    133: [Operand(Action.CREATE, 0)],  # mknod
    259: [Operand(Action.CREATE, 1, 0)],  # mknodat
    90: [_attribute(0)],  # chmod
    91: [_attribute(None, 0)],  # fchmod
    268: [_attribute(1, 0)],  # fchmodat
    452: [_attribute(1, 0, flags=3)],  # fchmodat2
    92: [_attribute(0)],  # chown
    93: [_attribute(None, 0)],  # fchown
    94: [_ATTRIBUTE_OF_LINK],  # lchown
    260: [_attribute(1, 0, flags=4)],  # fchownat
    132: [_attribute(0)],  # utime
    235: [_attribute(0)],  # utimes
    261: [_attribute(1, 0)],  # futimesat
    280: [_attribute(1, 0, flags=3)],  # utimensat
    188: [_attribute(0)],  # setxattr
    189: [_ATTRIBUTE_OF_LINK],  # lsetxattr
    190: [_attribute(None, 0)],  # fsetxattr
    197: [_attribute(0)],  # removexattr
    198: [_ATTRIBUTE_OF_LINK],  # lremovexattr
    199: [_attribute(None, 0)],  # fremovexattr
}
"""By the number of each call."""
UNLINK = 87
"""shm_unlink and sem_unlink use it, and `find`, `rm` and `tar` use `unlinkat`."""
OPENAT2 = 437
"""Its flags are out of a filter's sight. A program that is refused it uses `openat`."""


def root_of(call: HeldCall) -> str:
    """The folder under which the caller's paths lead where they do for it, through its mounts."""
    return f"/proc/{call.thread}/root"


def open_flags(call: HeldCall, operand: Operand) -> int:
    """The flags with which the call opens the file, or 0 if it does something else."""
    if operand.action is not Action.OPEN:
        return 0
    if operand.flags is None:  # As `creat` has none.
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    return call.arguments[operand.flags]


def _follows_link(call: HeldCall, operand: Operand) -> bool:
    if operand.flags is None:
        return operand.follows_link
    is_open = operand.action is Action.OPEN
    against = os.O_NOFOLLOW | os.O_EXCL if is_open else _AT_SYMLINK_NOFOLLOW
    return not call.arguments[operand.flags] & against


def _path_given(call: HeldCall, operand: Operand) -> str:
    address = 0 if operand.path is None else call.arguments[operand.path]
    if not address:
        return ""
    memory = system.open(f"/proc/{call.thread}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, LONGEST_PATH, address).partition(b"\0")[0])
    finally:
        system.close(memory)


def _start_of_relative_path(call: HeldCall, operand: Operand) -> str:
    descriptor = _CURRENT_FOLDER
    if operand.descriptor is not None:
        descriptor = ctypes.c_int(call.arguments[operand.descriptor]).value
    link = "cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"
    return system.readlink(f"/proc/{call.thread}/{link}")


def _link_target(location: str, call: HeldCall) -> str | None:
    """Where the link leads for the caller. None if there is no link."""
    if location in ("/proc/self", "/proc/thread-self"):
        return str(call.thread)
    try:
        return system.readlink(root_of(call) + location)
    except OSError:
        return None


def location_of(call: HeldCall, operand: Operand) -> str:
    """The whole path of the file, without links. It raises OSError if that cannot be told."""
    path = _path_given(call, operand)
    if SEMAPHORE_OR_TENSOR.match(path):  # Workers make many, so no links are looked for.
        return os.path.normpath(path)
    location = "/" if os.path.isabs(path) else _start_of_relative_path(call, operand)
    names = [name for name in path.split("/") if name]
    links_followed = 0
    while names:
        member = os.path.normpath(os.path.join(location, names.pop(0)))
        target = _link_target(member, call) if names or _follows_link(call, operand) else None
        if target is None:
            location = member
            continue
        if (links_followed := links_followed + 1) > _MOST_LINKS:
            raise system.error(errno.ELOOP)
        names[:0] = filter(None, target.split("/"))
        if os.path.isabs(target):
            location = "/"
    return location
