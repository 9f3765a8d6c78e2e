"""Scripts for the front of PATH, which run a shell's commonest file commands in Python's view.

Launchers and os.system use mkdir, rm, cp, mv, touch, chmod and tee to prepare a run's folder.
Without an overlay, these would be refused or real. With one, the real command is run unless it
would change a cache, reach a folder that has no overlay, or copy a large file. Other scripts stand
in for the programs that would start or end a process outside the session, or change an owner.

The session server, or a session that was forked from it, calls `write_scripts`. Each script starts
a Python of its own within the session, which runs `main` and the commands in this file.
"""

import functools
import getopt
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from loaderdoctor.private_files import landlock
from loaderdoctor.private_files.areas import STORE_VARIABLE, Area, Areas
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.children import BOOTSTRAP_FOLDER, CHANGING_OWNERS, REAL_COMMANDS
from loaderdoctor.private_files.other_processes import KILLING_BY_NAME, OUT_OF_REACH, RUN_ELSEWHERE
from loaderdoctor.private_files.system import is_inside

Options = set[str]
_PYTHON_COMMANDS = ("python", "python3", "torchrun", "accelerate")
_BASH_KILL = """
kill() {{
    if [[ $* == *%* || $1 == -[0lL] ]]; then builtin kill "$@"; else {script} "$@"; fi
}}
"""
"""Code for BASH_ENV. Bash's own kill is left with its own jobs, and with questions."""
_BASH_COME_FIRST = """
loaderdoctor_comes_first() {{
    local scripts={ours} bootstrap={bootstrap}
    [[ $PATH == "$scripts"* ]] || PATH=$scripts${{PATH//"$scripts"/}}
    [[ ${{PYTHONPATH-}} == "$bootstrap"* ]] ||
        export PYTHONPATH=$bootstrap${{PYTHONPATH:+:$PYTHONPATH}}
}}
{functions}
set -o functrace
trap '{{ loaderdoctor_comes_first "$_"; }} 2>/dev/null' DEBUG
"""
"""Code for BASH_ENV. Bash runs its function before each command, with $_ to keep that."""
_CHUNK_BYTES = 65536


def _mkdir(options: Options, paths: list[str]) -> None:
    for path in paths:
        Path(path).mkdir(parents="-p" in options, exist_ok="-p" in options)


def _rm(options: Options, paths: list[str]) -> None:
    for path in map(Path, paths):
        if options & {"-r", "-R"} and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok="-f" in options)


def _sources_and_targets(options: Options, paths: list[str]) -> Iterator[tuple[str, str]]:
    """Each source of a `cp` or `mv` with its target, apart from those that -n or -u skips."""
    *sources, last = paths
    for source in sources:
        target = last
        if os.path.isdir(last) and "-T" not in options:
            target = os.path.join(last, os.path.basename(source.rstrip("/")))
        if "-n" in options and os.path.lexists(target):
            continue
        is_update = "-u" in options and os.path.isfile(target)
        if not is_update or os.path.getmtime(source) > os.path.getmtime(target):
            yield source, target


def _cp(options: Options, paths: list[str]) -> None:
    for source, target in _sources_and_targets(options, paths):
        if options & {"-r", "-R", "-a"} and os.path.isdir(source):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)


def _mv(options: Options, paths: list[str]) -> None:
    for source, target in _sources_and_targets(options, paths):
        os.replace(source, target)


def _touch(options: Options, paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


@functools.cache
def _changed_mode(change: str, mode: int) -> int:
    """The mode that chmod's `change` turns `mode` into.

    The real chmod works out what words such as g+rwX do, on a file or folder of our own.
    """
    with tempfile.TemporaryDirectory(dir=os.environ[STORE_VARIABLE]) as folder:
        sample = Path(folder, "sample")
        if stat.S_ISDIR(mode):
            sample.mkdir()
        else:
            sample.touch()
        sample.chmod(stat.S_IMODE(mode))
        subprocess.run([str(shutil.which("chmod", path=os.defpath)), change, sample], check=True)
        return stat.S_IMODE(sample.stat().st_mode)


def _chmod(options: Options, words: list[str]) -> None:
    change, *paths = words
    for top in map(Path, paths):
        inside = top.rglob("*") if "-R" in options else ()
        for path in [top, *(member for member in inside if not member.is_symlink())]:
            path.chmod(_changed_mode(change, path.stat().st_mode))


def _tee(options: Options, paths: list[str]) -> None:
    mode = "ab" if "-a" in options else "wb"
    with ExitStack() as stack:
        files = [sys.stdout.buffer, *(stack.enter_context(open(path, mode)) for path in paths)]
        while chunk := os.read(0, _CHUNK_BYTES):
            for file in files:
                file.write(chunk)
                file.flush()


_COMMANDS: dict[str, tuple[Callable[[Options, list[str]], None], str]] = {
    "mkdir": (_mkdir, "pv"),
    "rm": (_rm, "rRfv"),
    "cp": (_cp, "rRafpvunTL"),
    "mv": (_mv, "fvunT"),
    "touch": (_touch, ""),
    "chmod": (_chmod, "Rfv"),
    "tee": (_tee, "ai"),
}
"""Our version of each command, with the letters of the options that it knows."""
_LONG_OPTIONS = {
    "--parents": "-p",
    "--recursive": "-R",
    "--force": "-f",
    "--verbose": "-v",
    "--archive": "-a",
    "--append": "-a",
    "--update": "-u",
    "--no-clobber": "-n",
    "--no-target-directory": "-T",
}


def _write_script(folder: str, name: str, lines: str) -> None:
    """Write an executable shell script, whose last line is given the script's arguments."""
    script = Path(folder, name)
    script.write_text(f'#!/bin/sh\n{lines} "$@"\n')
    script.chmod(0o700)


def _write_calling_script(folder: str, name: str, *arguments: str) -> None:
    """Write a script that calls `main` with its name, `arguments`, and then its own arguments."""
    # The project's folder is taken off the path, since it may have a file such as getopt.py.
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as it; it.main()"
    command = shlex.join([sys.executable, "-c", code, name, *arguments])
    _write_script(folder, name, f"PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)} exec {command}")


def _write_env_script(folder: str) -> None:
    """Write a script for `env`, which keeps our variables when it is told to clear them all."""
    if real := shutil.which("env"):
        _write_calling_script(folder, "env-i", real)
        clearing = shlex.quote(os.path.join(folder, "env-i"))
        lines = [
            f'case $1 in -|-i|--ignore-environment) shift; exec {clearing} "$@";; esac',
            f"exec {shlex.quote(real)}",
        ]
        _write_script(folder, "env", "\n".join(lines))


def _write_refusing_scripts(folder: str) -> None:
    """Write scripts in place of the programs that would have another process act."""
    for name in filter(shutil.which, RUN_ELSEWHERE):
        message = shlex.quote(f"{name} was not run, as it {OUT_OF_REACH}.")
        _write_script(folder, name, f"echo {message} >&2\nfalse")


def _write_killing_scripts(folder: str) -> str:
    """Write scripts that end no process outside the session, and return bash's code to use them."""
    for name in filter(shutil.which, KILLING_BY_NAME):
        _write_script(folder, name, "false")  # As when no process matches.
    _write_calling_script(folder, "kill")
    return _BASH_KILL.format(script=shlex.quote(os.path.join(folder, "kill")))


def _write_python_scripts(folder: str) -> None:
    """Write scripts for `python` and its launchers, which put our folder back on PYTHONPATH.

    They are needed after `export PYTHONPATH=$PWD`, for a Python in which loaderdoctor is not
    installed.
    """
    for name in filter(shutil.which, _PYTHON_COMMANDS):
        lines = [
            f'export PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            f"rest=${{PATH##*{shlex.quote(folder)}:}}",
            f'exec "$(PATH=$rest; command -v {name})"',
        ]
        _write_script(folder, name, "\n".join(lines))


def _write_git_script(folder: str) -> None:
    """Write a script for git, which scripts ask for their commit from within a new run folder.

    That folder lies in the store, so the question is put in the real folder above it.
    """
    if real := shutil.which("git"):
        changes = shlex.quote(os.path.join(os.path.dirname(folder), "changes", ""))
        lines = [
            "case $1 in rev-parse|describe|diff|log|show|status)",
            f"    here=$(pwd -P) changes={changes}",
            '    key=${here#"$changes"}',
            '    [ "$key" = "$here" ] || cd "$(cat "$changes${key%%/*}/origin")";;',
            "esac",
            f"exec {shlex.quote(real)}",
        ]
        _write_script(folder, "git", "\n".join(lines))


def _bash_code_to_come_first(folder: str) -> str:
    """Code for bash that keeps our scripts in use.

    Activating another environment puts its Python ahead of them. This undoes that.
    """
    ours, bootstrap = shlex.quote(f"{folder}:"), shlex.quote(BOOTSTRAP_FOLDER)
    # A function comes before a program of its name, even if that is a whole path.
    functions = (
        f'function {path} {{ {shlex.quote(os.path.join(folder, name))} "$@"; }}'
        for path, name in REAL_COMMANDS.items()
    )
    return _BASH_COME_FIRST.format(ours=ours, bootstrap=bootstrap, functions="\n".join(functions))


def write_scripts(folder: str, with_overlay: bool) -> dict[str, str]:
    """Write all the scripts into `folder`, and return the variables that lead a shell to them."""
    variables = {"PATH": os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])}
    for name in _COMMANDS:
        if real := shutil.which(name):
            _write_calling_script(folder, name, real)
    for name in filter(shutil.which, CHANGING_OWNERS):
        _write_script(folder, name, "true")
    _write_env_script(folder)
    _write_refusing_scripts(folder)
    bash_code = ""
    if not landlock.can_refuse_signals():
        bash_code += _write_killing_scripts(folder)
    if not with_overlay:
        _write_python_scripts(folder)
        _write_git_script(folder)
        bash_code += _bash_code_to_come_first(folder)
    if bash_code:
        users = os.environ.get("BASH_ENV")
        script = Path(folder, "bash-start")
        script.write_text(f". {shlex.quote(users)}\n{bash_code}" if users else bash_code)
        variables["BASH_ENV"] = str(script)
    return variables


def _holds_a_large_file(path: str, changes: Changes) -> bool:
    files = (os.path.join(above, name) for above, _, names in os.walk(path) for name in names)
    return any(
        os.path.exists(file) and changes.originals.is_too_large_to_copy(file)
        for file in chain([path], files)
    )


def _real_command_will_do(name: str, paths: list[str]) -> bool:
    """Whether the real command can run, as overlays keep its changes private at little cost."""
    areas = Areas.saved_in(os.environ[STORE_VARIABLE])
    changes = Changes(areas)
    locations = [os.path.realpath(path) for path in paths]
    if not locations:
        return True
    if not areas.overlays or changes.view.change_count():
        return False
    caches = (cache for cache in areas.caches for path in locations if is_inside(cache, path))
    if name in ("rm", "mv", "chmod") and any(caches):
        return False
    sources = locations[:-1] if name in ("cp", "mv") else locations
    if name != "mkdir" and any(map(areas.holds_scratch_folder, sources)):
        return False
    changed = locations[-1:] if name == "cp" else locations
    if any(map(areas.is_in_cache, changed)):
        return False
    if any(areas.of(location) is Area.PROTECTED for location in locations):
        return False
    # Without privileges, an overlay copies a file to change its name or mode.
    copied = []
    if name == "touch":
        copied = list(filter(os.path.isfile, locations))
    elif name == "chmod" and areas.has_user_namespace:
        copied = locations
    elif name == "mv":
        leaves_its_overlay = len(set(map(areas.overlay_root, locations))) > 1
        copied = locations[:-1] if areas.has_user_namespace or leaves_its_overlay else []
    return not any(_holds_a_large_file(location, changes) for location in copied)


def _run_file_command(name: str, real: str, *arguments: str) -> None:
    """Run the `real` program if that will do, or else our version of the command."""
    command, letters = _COMMANDS[name]
    words = [word for word in arguments if not word.startswith("-")]
    if _real_command_will_do(name, words[1:] if name == "chmod" else words):
        os.execv(real, [name, *arguments])
    try:
        short = [_LONG_OPTIONS.get(word, word) for word in arguments]
        options, paths = getopt.gnu_getopt(short, letters)
        command({option for option, _ in options}, paths)
    except getopt.GetoptError as error:
        sys.exit(f"{name}: loaderdoctor cannot keep your files private here: {error}.")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"{name}: {error}")


def _kill(words: list[str]) -> None:
    """Send a signal as `kill` does, through the os.kill that spares other processes."""
    name = "TERM"
    if words[0] in ("-s", "-n"):
        _, name, *words = words
    elif words[0].startswith("-") and words[0] != "--":
        name = words.pop(0).removeprefix("-")
    number = (
        int(name) if name.isdigit() else signal.Signals[f"SIG{name.upper().removeprefix('SIG')}"]
    )
    for word in words:
        if word != "--":
            os.kill(int(word), number)


def _env_with_only_ours(real: str, *arguments: str) -> None:
    """Run the real `env` with our variables, which os.execve adds to any environment."""
    os.execve(real, ["env", *arguments], {})


def main() -> None:
    """Run the command that the first argument names."""
    name, *arguments = sys.argv[1:]
    if name == "env-i":
        _env_with_only_ours(*arguments)
    elif name == "kill":
        try:
            _kill(arguments)
        except (OSError, LookupError, ValueError) as error:
            sys.exit(f"kill: {error}")
    else:
        _run_file_command(name, *arguments)
