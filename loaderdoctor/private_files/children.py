"""Keeps our sitecustomize in the Pythons that a session starts, whatever environment they get.

It runs in a session and in every Python that the session starts. Any process may use
`with_bootstrap`. A method that takes `original` is called in place of that function.
"""

import os
import re
import shlex
import stat
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files import system, unseen_writes
from loaderdoctor.private_files.areas import STORE_VARIABLE
from loaderdoctor.private_files.command_lines import (
    REPLACED_BY_PATH,
    count_of_native_words,
    with_interpreter,
    without_isolation,
)
from loaderdoctor.private_files.replacing import Original, replace_function, replace_method
from loaderdoctor.private_files.view import View

BOOTSTRAP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "hooking", "bootstrap")
BOOTSTRAP_VARIABLE = "LOADERDOCTOR_BOOTSTRAP"
"""The variable that tells loaderdoctor.pth where our sitecustomize is."""
TEMPORARY_VARIABLE = "TMPDIR"
USERS_TEMPORARY_VARIABLE = "LOADERDOCTOR_TMPDIR"
_SETS_PYTHON_PATH = re.compile(r"(?<![\w$])PYTHONPATH=")
_ENVIRONMENT_OF_FORK_EXEC = 5
_ENVIRONMENT_OF_CREATE_PROCESS = 6
"""The positions of these functions' arguments."""
_WORD_OF_A_SHELL = re.compile(r"[^\s'\";&|<>()=]+")
_OUR_PREFIX = "LOADERDOCTOR_"
SCRIPTS_FOLDER = "bin"
"""The folder in the store that has the scripts of shell_scripts.py."""
BASH_START_FILE = "bash-start"
USERS_BASH_VARIABLE = "LOADERDOCTOR_USERS_BASH_ENV"
"""The BASH_ENV that the user has set. Ours reads that file first."""
_REAL_COMMAND = re.compile(rf"(?<![^\s;&|(])({'|'.join(REPLACED_BY_PATH)})(?!\S)")
SH_START_FILE = "sh-start"
"""It defines `kill` and `python` for `sh`, if they need it. `sh` reads no file as it starts."""
SH_AS_BASH = "sh-as-bash"
"""The script for the `sh` code that `pattern_needing_bash` finds."""
NO_KERNEL_HELP_VARIABLE = "LOADERDOCTOR_NO_KERNEL_HELP"
REDIRECTING_TO_A_FILE = "> *([^ &/>]|/[^d]|/d[^e])"
"""A pattern for Python, grep and bash. It passes `2>&1` and `> /dev/null`."""
NEEDING_START_FILE = "kill|activate"
"""A pattern for the code that gets those functions."""


def pattern_needing_bash(kernel_refuses_writes: bool) -> str:
    """A pattern for the `sh` code that bash must run, as only that reads our start file.

    It puts our folder back on PYTHONPATH, and may have to refuse a `>`.
    """
    return "PYTHONPATH" if kernel_refuses_writes else f"PYTHONPATH|{REDIRECTING_TO_A_FILE}"


def with_bootstrap(python_path: str | None) -> str:
    """A value for PYTHONPATH that has our sitecustomize first."""
    if not python_path:
        return BOOTSTRAP_FOLDER
    others = [folder for folder in python_path.split(os.pathsep) if folder != BOOTSTRAP_FOLDER]
    return os.pathsep.join([BOOTSTRAP_FOLDER, *others])


def _opened_in_the_view(action: tuple[Any, ...], opened: ExitStack) -> tuple[Any, ...]:
    """One of posix_spawn's file actions. If it opens a file, Python does so, and passes it on."""
    if action[0] != os.POSIX_SPAWN_OPEN:
        return action
    _, number_in_child, path, flags, mode = action
    descriptor = os.open(path, flags, mode)
    opened.callback(os.close, descriptor)
    return os.POSIX_SPAWN_DUP2, descriptor, number_in_child


class Children:
    """Replacements for the functions that start programs and set their environment."""

    def __init__(self, view: View, temporary_folder: str | None, has_overlay: bool) -> None:
        """`temporary_folder` is for native programs, if they cannot write to the usual one."""
        self._view = view
        self._has_overlay = has_overlay
        self._needing_bash = pattern_needing_bash(NO_KERNEL_HELP_VARIABLE not in os.environ)
        self._scripts = os.path.join(os.environ[STORE_VARIABLE], SCRIPTS_FOLDER)
        self._bash_start = os.path.join(self._scripts, BASH_START_FILE)
        self._sh_start = os.path.join(self._scripts, SH_START_FILE)
        self._sh_as_bash = os.path.join(self._scripts, SH_AS_BASH)
        self._temporary_folder = temporary_folder
        self._our_variables = {
            name: text for name, text in os.environ.items() if name.startswith(_OUR_PREFIX)
        }

    def _with_scripts(self, path: str) -> str:
        """A value for PATH that has the folder of our scripts first."""
        others = [folder for folder in path.split(os.pathsep) if folder != self._scripts]
        return os.pathsep.join([self._scripts, *others])

    def _hooked_environment(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        """The environment, with the variables that keep a child in the view."""
        given = {os.fsdecode(name): os.fsdecode(text) for name, text in environment.items()}
        saved_for_the_user = given.keys() & {USERS_BASH_VARIABLE, USERS_TEMPORARY_VARIABLE}
        hooked = {
            **given,
            **self._our_variables,
            **{name: given[name] for name in saved_for_the_user},  # Popen has hooked it already.
            "PYTHONPATH": with_bootstrap(given.get("PYTHONPATH")),
        }
        if os.name == "posix":
            hooked["PATH"] = self._with_scripts(given.get("PATH", os.defpath))
        if os.path.exists(self._bash_start) and given.get("BASH_ENV") != self._bash_start:
            hooked[USERS_BASH_VARIABLE] = given.get("BASH_ENV", "")
            hooked["BASH_ENV"] = self._bash_start
        if self._temporary_folder and given.get(TEMPORARY_VARIABLE) != self._temporary_folder:
            hooked[USERS_TEMPORARY_VARIABLE] = given.get(TEMPORARY_VARIABLE, "")
            hooked[TEMPORARY_VARIABLE] = self._temporary_folder
        return hooked

    def _redirected_word(self, word: Any, folder: Any) -> Any:
        """A word of a command line, changed so that the child stays in the view.

        A file command becomes our script, and a setting of PYTHONPATH gets our folder. A file of
        the session's own becomes its real location, for a native program to open.
        `folder` is where the child starts.
        """
        if not isinstance(word, (str, os.PathLike)):
            return word
        text = os.fsdecode(word)
        if _REAL_COMMAND.search(text) and os.name == "posix":
            quote = shlex.quote if " " in text else str
            word = text = _REAL_COMMAND.sub(
                lambda found: quote(os.path.join(self._scripts, REPLACED_BY_PATH[found[0]])), text
            )
        if _SETS_PYTHON_PATH.search(text) and os.name == "posix":
            is_shell_code = " " in text
            ours = shlex.quote(BOOTSTRAP_FOLDER) if is_shell_code else BOOTSTRAP_FOLDER
            return _SETS_PYTHON_PATH.sub(lambda found: f"{found[0]}{ours}:", text)
        with suppress(OSError, ValueError):
            path = os.path.join(os.fsdecode(folder), text)
            entry = self._view.find(path)
            is_own = entry.is_redirected and self._view.is_in_store(entry.location or "")
            if is_own and os.path.isfile(path):
                return entry.location
        return word

    def _redirected_command(self, command: Any, folder: Any = "") -> Any:
        """A command, as a list or as shell code, changed so that the child stays in the view."""
        if not isinstance(command, (list, tuple)):
            return self._redirected_word(command, folder)
        words = without_isolation(command)
        count = count_of_native_words(words)
        return [*(self._redirected_word(word, folder) for word in words[:count]), *words[count:]]

    def _note_replaced_files_in(self, code: Any, folder: Any) -> None:
        """Remember the files that shell code names, and of which it will see the originals."""
        for word in _WORD_OF_A_SHELL.findall(code) if isinstance(code, str) else ():
            with suppress(OSError, ValueError):
                entry = self._view.find(os.path.join(os.fsdecode(folder), word))
                is_replaced = entry.location not in (None, entry.plain_location)
                if is_replaced and stat.S_ISREG(system.mode_of(entry.plain_location) or 0):
                    unseen_writes.named_to_a_shell.add(entry.name)

    def _with_start_file(self, code: Any) -> Any:
        """Code for `sh` that reads our functions first, or has bash read its own."""
        needs_bash = isinstance(code, str) and re.search(self._needing_bash, code)
        if needs_bash and os.path.exists(self._sh_as_bash):
            return shlex.join(["exec", self._sh_as_bash, "-c", code])
        is_needed = isinstance(code, str) and re.search(NEEDING_START_FILE, code)
        if is_needed and os.path.exists(self._sh_start):
            return f". {shlex.quote(self._sh_start)}; {code}"
        return code

    def _noted(self, status: int) -> int:
        if status > 0 and not self._has_overlay:  # A negative one is of a program that was ended.
            unseen_writes.failed_programs.append(status)
        return status

    def run_in_shell(self, original: Original, command: Any) -> int:
        return self._noted(original(self._with_start_file(self._redirected_command(command))))

    def wait(self, original: Original, process: Any, *given: Any, **keywords: Any) -> int:
        """Replaces Popen.wait."""
        return self._noted(original(process, *given, **keywords))

    def execv(self, original: Original, path: Any, argv: Any) -> Any:
        return original(path, self._redirected_command(argv))

    def putenv(self, original: Original, name: Any, value: Any) -> None:
        """Set a variable, with our folder first if it is PYTHONPATH or PATH.

        os.environ shows what the program set, and a child gets our folder ahead of that.
        """
        if os.fsdecode(name) == "PYTHONPATH":
            name, value = "PYTHONPATH", with_bootstrap(os.fsdecode(value))
        elif os.fsdecode(name) == "PATH" and os.name == "posix":
            name, value = "PATH", self._with_scripts(os.fsdecode(value))
        original(name, value)

    def unsetenv(self, original: Original, name: Any) -> None:
        """Unset a variable, unless it is one of ours. PYTHONPATH keeps our folder."""
        if os.fsdecode(name) == "PYTHONPATH":
            os.putenv(name, "")
        elif os.fsdecode(name) not in self._our_variables:
            original(name)

    def execute(self, original: Original, path: Any, argv: Any, env: Any, **keywords: Any) -> Any:
        """Replaces os.execve, os.posix_spawn and os.posix_spawnp, which take an environment."""
        hooked = None if env is None else self._hooked_environment(env)
        with ExitStack() as opened:
            if actions := keywords.get("file_actions"):
                keywords["file_actions"] = [_opened_in_the_view(one, opened) for one in actions]
            return original(path, self._redirected_command(argv), hooked, **keywords)

    def fork_exec(self, original: Original, *arguments: Any) -> Any:
        """Replaces _posixsubprocess.fork_exec, which joblib calls with a copy of os.environ."""
        given = list(arguments)
        if (lines := given[_ENVIRONMENT_OF_FORK_EXEC]) is not None:
            hooked = self._hooked_environment(dict(line.split(b"=", 1) for line in lines))
            lines = [os.fsencode(f"{name}={text}") for name, text in hooked.items()]
            given[_ENVIRONMENT_OF_FORK_EXEC] = lines
        return original(*given)

    def create_process(self, original: Original, *arguments: Any) -> Any:
        """Replaces _winapi.CreateProcess, which joblib and multiprocessing call likewise."""
        given = list(arguments)
        if (environment := given[_ENVIRONMENT_OF_CREATE_PROCESS]) is not None:
            given[_ENVIRONMENT_OF_CREATE_PROCESS] = self._hooked_environment(environment)
        return original(*given)

    def popen(
        self, original: Original, process: Any, args: Any, *more: Any, **keywords: Any
    ) -> None:
        """Replaces Popen.__init__, and redirects its command, environment and working folder."""
        command = self._redirected_command(args, keywords.get("cwd") or "")
        if keywords.get("shell"):
            if keywords.get("stdout") == sys.modules["subprocess"].PIPE:  # It reads the answer.
                self._note_replaced_files_in(command, keywords.get("cwd") or "")
            command = self._with_start_file(command)
        elif isinstance(command, list) and not keywords.get("executable"):
            command = with_interpreter(command, self._scripts, keywords.get("cwd") or "")
        if keywords.get("env") is None and os.name == "posix":
            path = os.environ.get("PATH", os.defpath)
            if path != self._with_scripts(path):  # subprocess looks for the program there.
                keywords["env"] = os.environ
        if keywords.get("env") is not None:
            keywords["env"] = self._hooked_environment(keywords["env"])
        if keywords.get("cwd") is not None:
            entry = self._view.find(os.fsdecode(keywords["cwd"]))
            if entry.is_redirected and entry.location:
                keywords["cwd"] = entry.location
        original(process, command, *more, **keywords)


def install(view: View, temporary_folder: str | None, has_overlay: bool) -> None:
    """Replace this Python's functions that start programs or set their environment."""
    children = Children(view, temporary_folder, has_overlay)
    replace_function(os, "putenv", children.putenv)
    os.putenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))  # A launcher may have replaced it.
    replace_function(os, "unsetenv", children.unsetenv)
    replace_function(os, "system", children.run_in_shell)
    replace_function(os, "execv", children.execv)
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        replace_function(os, name, children.execute)

    def replace_in_popen() -> None:
        replace_method(sys.modules["subprocess"].Popen, "__init__", children.popen)
        replace_method(sys.modules["subprocess"].Popen, "wait", children.wait)

    when_imported("subprocess", replace_in_popen)
    when_imported(
        "_posixsubprocess",
        lambda: replace_function(sys.modules["_posixsubprocess"], "fork_exec", children.fork_exec),
    )
    if sys.platform == "win32":
        replace_function(sys.modules["_winapi"], "CreateProcess", children.create_process)
