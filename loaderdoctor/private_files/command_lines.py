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
_LONGEST_FIRST_LINE = 256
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


def _interpreter_of(program: str) -> list[str]:
    """The program that a script's first line names, and its option if it has one."""
    with suppress(OSError), open(program, "rb") as file:
        line = os.fsdecode(file.readline(_LONGEST_FIRST_LINE))
        if line.startswith("#!") and os.access(program, os.X_OK):
            return line.removeprefix("#!").strip().split(None, 1)
    return []


def with_interpreter(command: list[Any], scripts: str, folder: Any = "") -> list[Any]:
    """The command, with an interpreter in front if its script's own would not be in the view.

    That is /bin/sh if we have a script for it, and a Python with -E, as pipx's programs have.
    `folder` is where the command starts.
    """
    import shutil  # It would slow each Python's start.

    if not command or os.name != "posix":
        return command
    name = os.fsdecode(command[0])
    program = os.path.join(os.fsdecode(folder), name) if os.sep in name else shutil.which(name)
    if not program or os.path.dirname(program) == scripts:
        return command
    interpreter = _interpreter_of(program)
    our_sh = os.path.join(scripts, "sh")
    if interpreter == ["/bin/sh"] and os.sep in name and os.path.exists(our_sh):
        return [our_sh, *command]
    if (python := without_isolation(interpreter)) != interpreter:
        return [*python, name if os.sep in name else program, *command[1:]]
    return command
