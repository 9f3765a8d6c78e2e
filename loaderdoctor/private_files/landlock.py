"""Has Linux refuse every write outside some folders, to this process and all that it starts.

From Linux 6.12, it also refuses them a signal to any other process.

Landlock needs no privilege, and works in a default Docker container.

It runs in a session's first process. The session server asks what the kernel can do.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from loaderdoctor.private_files import filters

# The numbers of the system calls.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1

# The rights that a rule can grant.
_WRITE_FILE = 1 << 1
_REMOVE_DIR = 1 << 4
_REMOVE_FILE = 1 << 5
_MAKE_DIR = 1 << 7
_MAKE_REG = 1 << 8
_MAKE_SOCK = 1 << 9
_MAKE_FIFO = 1 << 10
_MAKE_SYM = 1 << 12
_REFER = 1 << 13
_TRUNCATE = 1 << 14

_SCOPE_SIGNAL = 1 << 1

_FIRST_VERSION_WITH_SCOPES = 6
_FIRST_USABLE_VERSION = 2
"""Version 1 forbids every rename between folders, even between those that are allowed."""


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    words = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    return int(ctypes.CDLL(None).syscall(ctypes.c_long(number), *words))


def _version() -> int:
    """The version of the kernel's Landlock, which is below 1 if there is none."""
    return _syscall(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION) if sys.platform == "linux" else 0


def is_available() -> bool:
    return _version() >= _FIRST_USABLE_VERSION


def can_refuse_signals() -> bool:
    return _version() >= _FIRST_VERSION_WITH_SCOPES


def allow_writes_only_in(folders: Iterable[str], only_files_in: str) -> None:
    """Have the kernel refuse writes outside `folders`, if it has Landlock.

    In `only_files_in`, files may be changed too, but no folder made or removed.
    """
    if not is_available():
        return
    rights = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _REFER
    rights |= _MAKE_DIR | _MAKE_REG | _MAKE_SOCK | _MAKE_FIFO | _MAKE_SYM
    if _version() > _FIRST_USABLE_VERSION:
        rights |= _TRUNCATE
    scopes = _SCOPE_SIGNAL if can_refuse_signals() else 0
    network_rights = 0
    attributes = struct.pack("QQQ", rights, network_rights, scopes)
    ruleset = _syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    allowed = {only_files_in: rights & ~(_MAKE_DIR | _REMOVE_DIR), **dict.fromkeys(folders, rights)}
    for folder, granted in allowed.items():
        with suppress(OSError):
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", granted, descriptor), 0)
            os.close(descriptor)
    filters.give_up_new_privileges()
    _syscall(_RESTRICT_SELF, ruleset, 0)
    with suppress(OSError):
        os.close(ruleset)
