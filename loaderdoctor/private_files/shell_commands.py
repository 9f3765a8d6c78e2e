"""Scripts for the front of PATH, which run a shell's commonest file commands in Python's view.

Launchers and os.system use mkdir, rm, cp, mv, touch and tee to prepare a run's folder. Without an
overlay, these would be refused or real. With one, the real command is run unless it would take
something out of a cache, reach a folder that has no overlay, or copy a large file. It is also run
for an option that is not known here.
"""

import getopt
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from loaderdoctor.private_files.areas import STORE_VARIABLE, Area, Areas
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.children import BOOTSTRAP_FOLDER
from loaderdoctor.private_files.system import is_inside

Options = set[str]
_PYTHON_COMMANDS = ("python", "python3", "torchrun", "accelerate")
_BASH_START = """{users}
loaderdoctor_comes_first() {{
    local scripts={ours} bootstrap={bootstrap}
    [[ $PATH == "$scripts"* ]] || PATH=$scripts${{PATH//"$scripts"/}}
    [[ ${{PYTHONPATH-}} == "$bootstrap"* ]] ||
        export PYTHONPATH=$bootstrap${{PYTHONPATH:+:$PYTHONPATH}}
}}
set -o functrace
trap '{{ loaderdoctor_comes_first "$_"; }} 2>/dev/null' DEBUG
"""
"""Bash runs the function before each command. Its argument keeps the value of $_."""


def _mkdir(options: Options, paths: list[str]) -> None:
    for path in paths:
        Path(path).mkdir(parents="-p" in options, exist_ok="-p" in options)


def _rm(options: Options, paths: list[str]) -> None:
    for path in map(Path, paths):
        if options & {"-r", "-R"} and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok="-f" in options)


def _sources_and_targets(paths: list[str]) -> list[tuple[str, str]]:
    *sources, target = paths
    if not os.path.isdir(target):
        return [(source, target) for source in sources]
    return [(one, os.path.join(target, os.path.basename(one.rstrip("/")))) for one in sources]


def _cp(options: Options, paths: list[str]) -> None:
    for source, target in _sources_and_targets(paths):
        if options & {"-r", "-R", "-a"} and os.path.isdir(source):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)


def _mv(options: Options, paths: list[str]) -> None:
    for source, target in _sources_and_targets(paths):
        os.replace(source, target)


def _touch(options: Options, paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


def _tee(options: Options, paths: list[str]) -> None:
    mode = "ab" if "-a" in options else "wb"
    with ExitStack() as stack:
        files = [sys.stdout.buffer, *(stack.enter_context(open(path, mode)) for path in paths)]
        while chunk := os.read(0, 65536):
            for file in files:
                file.write(chunk)
                file.flush()


_COMMANDS: dict[str, tuple[Callable[[Options, list[str]], None], str]] = {
    "mkdir": (_mkdir, "pv"),
    "rm": (_rm, "rRfv"),
    "cp": (_cp, "rRafpv"),
    "mv": (_mv, "fv"),
    "touch": (_touch, ""),
    "tee": (_tee, "ai"),
}
"""Each with the letters of the options that it knows."""


def _write_script(folder: str, name: str, lines: str) -> None:
    (script := Path(folder, name)).write_text(f'#!/bin/sh\n{lines} "$@"\n')
    script.chmod(0o700)


def _write_file_scripts(folder: str, names: Iterable[str]) -> None:
    # The project's folder is taken off the path, since it may have a file such as getopt.py.
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as it; it.main()"
    for name in names:
        if real := shutil.which(name):
            command = shlex.join([sys.executable, "-c", code, name, real])
            _write_script(
                folder, name, f"PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)} exec {command}"
            )


def _write_python_scripts(folder: str) -> None:
    """After `export PYTHONPATH=$PWD`, for a Python in which loaderdoctor is not installed."""
    for name in filter(shutil.which, _PYTHON_COMMANDS):
        lines = [
            f'export PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            f"rest=${{PATH##*{shlex.quote(folder)}:}}",
            f'exec "$(PATH=$rest; command -v {name})"',
        ]
        _write_script(folder, name, "\n".join(lines))


def _write_bash_start(folder: str) -> str:
    """Activating another environment puts its Python ahead of our scripts. This undoes that."""
    ours, bootstrap = shlex.quote(f"{folder}:"), shlex.quote(BOOTSTRAP_FOLDER)
    users = os.environ.get("BASH_ENV")
    (script := Path(folder, "bash-start")).write_text(
        _BASH_START.format(
            ours=ours, bootstrap=bootstrap, users=f". {shlex.quote(users)}" if users else ""
        )
    )
    return str(script)


def write_scripts(folder: str, with_overlay: bool) -> dict[str, str]:
    """Returns the variables with which a shell finds them."""
    variables = {"PATH": os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])}
    _write_file_scripts(folder, _COMMANDS)
    if not with_overlay:
        _write_python_scripts(folder)
        variables["BASH_ENV"] = _write_bash_start(folder)
    return variables


def _holds_a_large_file(path: str, changes: Changes) -> bool:
    files = (os.path.join(above, name) for above, _, names in os.walk(path) for name in names)
    return any(
        os.path.exists(file) and changes.is_too_large_to_copy(file) for file in chain([path], files)
    )


def _overlay_will_do(name: str, paths: list[str]) -> bool:
    changes = Changes(areas := Areas.saved_in(os.environ[STORE_VARIABLE]))
    if not areas.overlays or changes.view.change_count():
        return False
    locations = [os.path.realpath(path) for path in paths]
    caches = (cache for cache in areas.caches for path in locations if is_inside(cache, path))
    if name in ("rm", "mv") and (any(caches) or any(map(areas.is_in_cache, locations))):
        return False
    if any(areas.of(location) is Area.PROTECTED for location in locations):
        return False
    if name == "touch":
        return not any(os.path.isfile(at) and _holds_a_large_file(at, changes) for at in locations)
    copies_to_rename = name == "mv" and areas.has_user_namespace
    return not (copies_to_rename and any(_holds_a_large_file(at, changes) for at in locations[:-1]))


def main() -> None:
    name, real, *arguments = sys.argv[1:]
    command, letters = _COMMANDS[name]
    try:
        options, paths = getopt.gnu_getopt(arguments, letters)
    except getopt.GetoptError:
        os.execv(real, [name, *arguments])
    if _overlay_will_do(name, paths):
        os.execv(real, [name, *arguments])
    try:
        command({option for option, _ in options}, paths)
    except (OSError, ValueError) as error:
        sys.exit(f"{name}: {error}")
