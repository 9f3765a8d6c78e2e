"""Reads a child's command line, and changes the parts that would keep it out of the view.

Any process may use it.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

CHANGING_OWNERS = ("chown", "chgrp", "setfacl")
"""Their scripts do nothing. Landlock would let the change through, and a probe does not need it."""
REAL_COMMANDS = {
    f"{folder}/{name}": name
    for folder in ("/bin", "/usr/bin")
    for name in (
        "mkdir",
        "rm",
        "cp",
        "mv",
        "ln",
        "install",
        "touch",
        "chmod",
        "tee",
        *CHANGING_OWNERS,
    )
}
"""The names of the commands that our scripts replace, by whole path."""
REPLACED_BY_PATH = REAL_COMMANDS | {"/bin/env": "env", "/usr/bin/env": "env"}
"""Those, and the command that may start a Python without our variables."""
_FIRST_LINE_FOR_SH = b"#!/bin/sh\n"
_PYTHON_PROGRAM = re.compile(r"python[\d.]*w?(\.exe)?", re.IGNORECASE)
_PYTHON_SWITCHES = re.compile(r"-([bBdEiIOPqRsSuvx]*)(.*)", re.DOTALL)
"""A word's flags that take no value, and the rest of it, such as `Wignore` or `m`."""
_TAKING_THE_NEXT_WORD = ("W", "X", "-check-hash-based-pycs")


def _starts_python(command: Sequence[Any]) -> bool:
    return bool(command and _PYTHON_PROGRAM.fullmatch(os.path.basename(os.fsdecode(command[0]))))


def _python_options(command: Sequence[Any]) -> tuple[dict[int, re.Match[str]], int]:
    """The options of a Python's command line by position, and the position of the word after them.

    That word is the script, or the code or module that -c or -m takes.
    """
    options = {}
    position = 1
    while position < len(command):
        option = _PYTHON_SWITCHES.fullmatch(os.fsdecode(command[position]))
        if not option or option[0] == "-":
            break
        options[position] = option
        rest = option[2]
        position += 2 if rest in _TAKING_THE_NEXT_WORD else 1
        if rest == "-" or rest.startswith(("c", "m")):
            break
    return options, position


def count_of_native_words(command: Sequence[Any]) -> int:
    """How many of the command's first words are read by native code, which lacks the view.

    The others are read by a Python script: one of ours for a file command, or the user's.
    """
    if command and os.path.basename(os.fsdecode(command[0])) in REAL_COMMANDS.values():
        return 1
    if _starts_python(command):
        _, script_position = _python_options(command)
        return script_position + 1
    return len(command)


def without_isolation(command: Sequence[Any]) -> list[Any]:
    """A Python's command line without -I, -E and -S, which would keep it out of the view.

    Each becomes -B, which changes nothing that a probe can see.
    """
    words = list(command)
    if _starts_python(words):
        options, _ = _python_options(words)
        for position, option in options.items():
            flags, rest = option.groups()
            words[position] = f"-{re.sub('[IES]', 'B', flags)}{rest}"
    return words


def through_our_sh(command: list[Any], scripts: str, folder: Any = "") -> list[Any]:
    """The command, run by our script for `sh` if it is a script for /bin/sh and we have one.

    `folder` is where the command starts.
    """
    our_sh = os.path.join(scripts, "sh")
    if not (command and os.sep in os.fsdecode(command[0]) and os.path.exists(our_sh)):
        return command
    program = os.path.join(os.fsdecode(folder), os.fsdecode(command[0]))
    if os.path.dirname(program) != scripts and os.access(program, os.X_OK):
        with suppress(OSError), open(program, "rb") as file:
            if file.read(len(_FIRST_LINE_FOR_SH)) == _FIRST_LINE_FOR_SH:
                return [our_sh, *command]
    return command
