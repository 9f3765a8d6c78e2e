"""Writes seccomp filters, by which Linux decides what becomes of a system call.

Any process may use it.
"""

import ctypes
import struct
from collections.abc import Sequence

# A filter's instructions, the places that it can load from, and its usual result.
LOAD, JUMP_IF_EQUAL, JUMP_IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, ARCHITECTURE = 0, 4
ALLOW = 0x7FFF0000
_FIRST_ARGUMENT = 16
_PR_SET_NO_NEW_PRIVS = 38

Instruction = tuple[int, int, int, int]
"""What to do, how many instructions to skip if a test is true and if it is false, and a value."""


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def load_argument(position: int) -> Instruction:
    return LOAD, 0, 0, _FIRST_ARGUMENT + 8 * position


def packed(instructions: Sequence[Instruction]) -> object:
    """A pointer to the filter, as the kernel takes it."""
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    return ctypes.byref(_Program(len(instructions), code))


def give_up_new_privileges() -> None:
    """The kernel demands this before it takes a filter, or Landlock's rules."""
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
