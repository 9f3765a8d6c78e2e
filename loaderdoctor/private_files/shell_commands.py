"""Scripts for the front of PATH, on a machine with no overlay.

Launchers and os.system use mkdir, rm, cp, mv, touch and tee to prepare a run's folder. Landlock
would refuse them, so they are run in Python. With an option that is not known here, the real
command is run, and is refused.
"""

import getopt
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from loaderdoctor.private_files.children import BOOTSTRAP_FOLDER

Options = set[str]
_PYTHON_COMMANDS = ("python", "python3", "torchrun", "accelerate")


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


def write_file_scripts(folder: str) -> None:
    # The project's folder is taken off the path, since it may have a file such as getopt.py.
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as it; it.main()"
    for name in _COMMANDS:
        if real := shutil.which(name):
            command = shlex.join([sys.executable, "-c", code, name, real])
            _write_script(
                folder, name, f"PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)} exec {command}"
            )


def write_python_scripts(folder: str) -> None:
    """These put our sitecustomize back, after a launcher's `export PYTHONPATH=$PWD`."""
    for name in filter(shutil.which, _PYTHON_COMMANDS):
        lines = [
            f'export PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            f"rest=${{PATH##*{shlex.quote(folder)}:}}",
            f'exec "$(PATH=$rest; command -v {name})"',
        ]
        _write_script(folder, name, "\n".join(lines))


def main() -> None:
    name, real, *arguments = sys.argv[1:]
    command, letters = _COMMANDS[name]
    try:
        options, paths = getopt.gnu_getopt(arguments, letters)
    except getopt.GetoptError:
        os.execv(real, [name, *arguments])
    try:
        command({option for option, _ in options}, paths)
    except (OSError, ValueError) as error:
        sys.exit(f"{name}: {error}")
