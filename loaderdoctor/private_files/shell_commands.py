"""Runs a shell's commonest file commands in Python's view.

Launchers and os.system use mkdir, rm, cp, mv, chmod and the like to prepare a run's folder.
Without an overlay, these would be refused or real. With one, the real command is run unless it
would reach a folder that has no overlay, or copy a large file.

It runs in a session, in a Python that one of the scripts of shell_scripts.py starts.
"""

import functools
import getopt
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, chain
from pathlib import Path

from loaderdoctor.private_files.areas import STORE_VARIABLE, Area, Areas
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.originals import SMALL_BYTES
from loaderdoctor.private_files.view import View

Options = set[str]
"""Each with its value, if it has one: "-p", "-m755"."""
_CHUNK_BYTES = 65536
_MODE_LIKE_AN_OPTION = re.compile("-[rwxXst]")


def _mkdir(options: Options, paths: list[str]) -> None:
    with_parents = bool(options & {"-p", "--parents"})
    for path in paths:
        Path(path).mkdir(parents=with_parents, exist_ok=with_parents)


def _rm(options: Options, paths: list[str]) -> None:
    for path in map(Path, paths):
        if options & {"-r", "-R"} and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok="-f" in options)


def _sources_and_targets(options: Options, paths: list[str]) -> Iterator[tuple[str, str]]:
    """Each source of a `cp`, `mv` or `ln` with its target."""
    *sources, last = paths
    for source in sources:
        if os.path.isdir(last) and "-T" not in options:
            yield source, os.path.join(last, os.path.basename(source.rstrip("/")))
        else:
            yield source, last


def _is_skipped(options: Options, source: str, target: str) -> bool:
    """Whether -n or -u leaves `target` as it is."""
    if "-n" in options:
        return os.path.lexists(target)
    is_update = "-u" in options and os.path.isfile(target)
    return is_update and os.path.getmtime(source) <= os.path.getmtime(target)


def _link(options: Options, source: str, target: str) -> None:
    if "-f" in options:
        Path(target).unlink(missing_ok=True)
    if "-s" not in options:
        os.link(source, target)
    elif "-r" in options:
        folder = os.path.realpath(os.path.dirname(target))
        os.symlink(os.path.relpath(os.path.realpath(source), folder), target)
    else:
        os.symlink(source, target)


def _ln(options: Options, paths: list[str]) -> None:
    if len(paths) == 1:
        paths = [*paths, os.curdir]
    if "-n" in options and os.path.islink(paths[-1]):
        options = options | {"-T"}
    for source, target in _sources_and_targets(options, paths):
        _link(options, source, target)


def _copy(options: Options, source: str, target: str) -> None:
    is_recursive = bool(options & {"-r", "-R", "-a"})
    stays_a_link = is_recursive and "-L" not in options and os.path.islink(source)
    if is_recursive and os.path.isdir(source) and not stays_a_link:
        names = os.listdir(source)
        if Path(target).resolve().is_relative_to(Path(source).resolve()):
            raise ValueError(f"cannot copy the folder {source} into itself")
        os.makedirs(target, exist_ok=True)
        for name in names:
            _copy(options, os.path.join(source, name), os.path.join(target, name))
    elif _is_skipped(options, source, target):
        return
    elif stays_a_link:
        Path(target).unlink(missing_ok=True)
        os.symlink(os.readlink(source), target)
    elif "-l" in options:
        _link(options, source, target)
    elif options & {"-p", "-a"}:
        shutil.copy2(source, target)
    else:
        shutil.copy(source, target)


def _cp(options: Options, paths: list[str]) -> None:
    for source, target in _sources_and_targets(options, paths):
        if "--parents" in options:
            target = os.path.join(paths[-1], source.strip("/"))
            os.makedirs(os.path.dirname(target), exist_ok=True)
        _copy(options, source, target)


def _mv(options: Options, paths: list[str]) -> None:
    for source, target in _sources_and_targets(options, paths):
        if not _is_skipped(options, source, target):
            os.replace(source, target)


def _install(options: Options, paths: list[str]) -> None:
    mode = next((option[2:] for option in options if option.startswith("-m")), "755")
    if "-d" in options:
        _mkdir({"-p"}, paths)
        _chmod(set(), [mode, *paths])
        return
    for source, target in _sources_and_targets(options, paths):
        if "-D" in options:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
        _chmod(set(), [mode, shutil.copyfile(source, target)])


def _touch(options: Options, paths: list[str]) -> None:
    for path in paths:
        if os.path.exists(path) or "-c" not in options:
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
        # Its plain path would be replaced by our own script's.
        programs = os.path.dirname(str(shutil.which("chmod", path=os.defpath)))
        subprocess.run([os.path.join(programs, os.curdir, "chmod"), change, sample], check=True)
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


FILE_COMMANDS: dict[str, tuple[Callable[[Options, list[str]], None], str]] = {
    "mkdir": (_mkdir, "pv"),
    "rm": (_rm, "rRfv"),
    "cp": (_cp, "rRafpvunTLl"),
    "ln": (_ln, "sfnrvT"),
    "mv": (_mv, "fvunT"),
    "install": (_install, "dDpvTm:"),
    "touch": (_touch, "acm"),
    "chmod": (_chmod, "Rfv"),
    "tee": (_tee, "ai"),
}
"""Our version of each command, with the letters of the options that it knows."""
_LONG_OPTIONS = {
    "--recursive": "-R",
    "--force": "-f",
    "--verbose": "-v",
    "--archive": "-a",
    "--symbolic": "-s",
    "--link": "-l",
    "--append": "-a",
    "--update": "-u",
    "--no-clobber": "-n",
    "--no-target-directory": "-T",
}


def _cost_a_large_copy(paths: list[str], changes: Changes) -> bool:
    """Whether the files at and under the paths do, taken together."""
    inside = (
        os.path.join(above, name)
        for path in paths
        for above, _, names in os.walk(path)
        for name in names
    )
    files = filter(os.path.exists, chain(paths, inside))
    copied = (file for file in files if changes.originals.costs_a_copy(file, over_bytes=0))
    return any(total > SMALL_BYTES for total in accumulate(map(os.path.getsize, copied)))


def _with_target_last(arguments: Sequence[str]) -> tuple[str, ...]:
    """The arguments of `cp`, `mv`, `ln` or `install`, without -t or --target-directory."""
    for position, word in enumerate(arguments):
        before, after = arguments[:position], arguments[position + 1 :]
        if word in ("-t", "--target-directory") and after:
            return (*before, *after[1:], os.path.join(after[0], ""))
        if word.startswith("--target-directory="):
            return (*before, *after, os.path.join(word.partition("=")[2], ""))
    return tuple(arguments)


def _makes_hard_links(name: str, arguments: Sequence[str]) -> bool:
    short = (_LONG_OPTIONS.get(word, word) for word in arguments)
    letters = "".join(word for word in short if word.startswith("-") and word[1:2] != "-")
    return (name == "ln" and "s" not in letters) or (name == "cp" and "l" in letters)


def _real_command_will_do(name: str, paths: list[str], makes_hard_links: bool) -> bool:
    """Whether the real command can run, as overlays keep its changes private at little cost."""
    areas = Areas.saved_in(os.environ[STORE_VARIABLE])
    changes = Changes(areas)
    locations = [os.path.realpath(path) for path in paths]
    if not areas.overlays or changes.view.change_count():
        return False
    sources = locations[:-1] if name in ("cp", "mv", "install") else locations
    if name != "mkdir" and any(map(areas.holds_scratch_folder, sources)):
        return False
    if any(areas.of(location) is Area.PROTECTED for location in locations):
        return False
    # Without privileges, an overlay copies a file to link it, or to change its name or mode.
    copied = []
    if name == "touch":
        copied = list(filter(os.path.isfile, locations))
    elif name == "chmod" and areas.has_user_namespace:
        copied = locations
    elif makes_hard_links and areas.has_user_namespace:
        copied = locations[:-1]
    elif name == "mv":
        leaves_its_overlay = len(set(map(areas.overlay_root, locations))) > 1
        copied = locations[:-1] if areas.has_user_namespace or leaves_its_overlay else []
    return not _cost_a_large_copy(copied, changes)


def _steps_of(name: str, paths: list[str]) -> list[list[str]]:
    """The operands for each file, since the real command goes on after one has failed."""
    if name in ("mkdir", "rm", "touch"):
        return [[path] for path in paths]
    if name in ("cp", "mv", "ln") and len(paths) > 2:
        return [[source, paths[-1]] for source in paths[:-1]]
    return [paths]


def _run_file_command(name: str, real: str, *arguments: str) -> None:
    """Run the `real` program if that will do, or else our version of the command."""
    command, letters = FILE_COMMANDS[name]
    if name == "chmod":
        arguments = tuple(
            f"a{word}" if _MODE_LIKE_AN_OPTION.match(word) else word for word in arguments
        )
    if name in ("cp", "mv", "ln", "install"):
        arguments = _with_target_last(arguments)
    words = [word for word in arguments if not word.startswith("-")]
    named = words[1:] if name == "chmod" else words
    if not words or _real_command_will_do(name, named, _makes_hard_links(name, arguments)):
        os.execv(real, [name, *arguments])
    try:
        short = [_LONG_OPTIONS.get(word, word) for word in arguments]
        options, paths = getopt.gnu_getopt(short, letters, ["parents"])
    except getopt.GetoptError as error:
        sys.exit(f"{name}: loaderdoctor cannot keep your files private here: {error}.")
    exit_code = 0
    for operands in _steps_of(name, paths):
        try:
            command({option + value for option, value in options}, operands)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            exit_code = 1
    sys.exit(exit_code)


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


def _print_location(folder: str) -> None:
    """Print the path by which a shell can enter a folder of the view, or exit with a message."""
    if not os.path.isdir(folder):
        sys.exit(f"cd: {folder}: No such file or directory")
    entry = View(os.environ[STORE_VARIABLE]).find(folder)
    print(entry.location if entry.is_redirected else folder)


def main() -> None:
    """Run the command that the first argument names."""
    name, *arguments = sys.argv[1:]
    if name == "env-i":
        _env_with_only_ours(*arguments)
    elif name == "loaderdoctor-locate":
        _print_location(*arguments)
    elif name == "kill":
        try:
            _kill(arguments)
        except (OSError, LookupError, ValueError) as error:
            sys.exit(f"kill: {error}")
    else:
        _run_file_command(name, *arguments)
