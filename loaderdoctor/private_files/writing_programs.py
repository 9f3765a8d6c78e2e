"""Refuses the commonest programs that would change a user's files where no kernel does so.

Their command lines tell what they would write. This is no promise, as any other program may write
too. It runs as a script of its own, outside the view, and so sees each path as the program would.
It imports little, since a dataset may start such a program for each sample.
"""

import os
import sys
from collections.abc import Callable, Sequence

_COMPRESSORS = (
    *("gzip", "gunzip", "pigz", "unpigz", "bzip2", "bunzip2"),
    *("xz", "unxz", "zstd", "unzstd", "lz4"),
)
_GIT_QUESTIONS = {
    *("", "blame", "cat-file", "check-ignore", "describe", "diff", "diff-files", "diff-index"),
    *("for-each-ref", "grep", "help", "log", "ls-files", "ls-remote", "ls-tree", "merge-base"),
    *("name-rev", "rev-list", "rev-parse", "shortlog", "show", "show-ref", "status", "version"),
}
_GIT_NAMING = {"branch", "config", "remote", "submodule", "symbolic-ref", "tag"}
"""Each only lists or shows unless it is given a name, or for config and symbolic-ref a value."""
_ASKING_GIT = {
    *("list", "show", "status", "version", "ls-files", "env", "get", "get-url"),
    *("-l", "--list", "--contains", "--points-at", "--merged", "--get", "--get-all"),
}


class CommandLine:
    """A program's options, by their letters, and its operands."""

    def __init__(self, words: Sequence[str], with_value: str = "", **long_names: str) -> None:
        """`with_value` has the letters that take one. `long_names` gives other names' letters."""
        self.options: dict[str, list[str]] = {}
        self.operands: list[str] = []
        remaining = iter(words)
        for word in remaining:
            if word == "-" or not word.startswith("-"):
                self.operands.append(word)
                continue
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
                letter = long_names.get(name.replace("-", "_"), "")
                word = f"-{letter}{value}" if letter in with_value and letter else f"-{letter}"
            for end, letter in enumerate(word[1:], start=2):
                values = self.options.setdefault(letter, [])
                if letter in with_value:
                    values.append(word[end:] or next(remaining, ""))
                    break

    def has_any(self, letters: str) -> bool:
        return not self.options.keys().isdisjoint(letters)

    def values_of(self, letters: str) -> list[str]:
        return [value for letter in letters for value in self.options.get(letter, [])]

    @property
    def existing_operands(self) -> list[str]:
        return list(filter(os.path.lexists, self.operands))


def _tar(words: list[str]) -> list[str]:
    if words and not words[0].startswith("-"):  # As in `tar xfz data.tgz`, where values come last.
        letters, *rest = words
        words = []
        for letter in letters:
            words.append(f"-{letter}")
            if letter in "fCTXI" and rest:
                words.append(rest.pop(0))
        words += rest
    modes = {"extract": "x", "get": "x", "create": "c", "append": "r", "update": "u", "delete": "r"}
    line = CommandLine(words, "fCTXI", file="f", directory="C", to_stdout="O", **modes)
    if line.has_any("x") and not line.has_any("O"):
        return line.values_of("C") or [os.curdir]
    archives = line.values_of("f") if line.has_any("cruA") else []
    return archives + (line.operands if "--remove-files" in words else [])


def _unzip(words: list[str]) -> list[str]:
    line = CommandLine(words, "dP")
    if not line.operands or line.has_any("lptcvzZ"):
        return []
    return line.values_of("d") or [os.curdir]


def _zip(words: list[str]) -> list[str]:
    line = CommandLine(words, move="m")
    return line.operands if line.has_any("m") else line.operands[:1]


def _7z_or_unrar(words: list[str]) -> list[str]:
    if not words or words[0] in ("l", "t", "p", "v") or "-so" in words:
        return []
    return [word[2:] for word in words if word.startswith("-o") and len(word) > 3] or [os.curdir]


def _compressor(words: list[str]) -> list[str]:
    line = CommandLine(words, "o", stdout="c", to_stdout="c", test="t", list="l")
    if line.has_any("ctl"):
        return []
    keeps_its_input = line.has_any("o") and "--rm" not in words
    return line.values_of("o") + ([] if keeps_its_input else line.existing_operands)


def _wget(words: list[str]) -> list[str]:
    names = {"output_document": "O", "directory_prefix": "P", "input_file": "i"}
    line = CommandLine(words, "OPoaitTU", output_file="o", append_output="a", **names)
    if "--spider" in words or not (line.operands or line.has_any("i")):
        return line.values_of("oa")
    return line.values_of("oa") + (line.values_of("O") or line.values_of("P") or [os.curdir])


def _curl(words: list[str]) -> list[str]:
    line = CommandLine(words, "oCHXdumAD", output="o", remote_name="O", output_dir="D")
    return line.values_of("oD") + (
        [os.curdir] if line.has_any("O") and not line.has_any("D") else []
    )


def _rsync_or_scp(words: list[str]) -> list[str]:
    with_values = ("exclude", "include", "exclude_from", "include_from", "files_from", "rsh")
    line = CommandLine(words, "e", dry_run="n", **dict.fromkeys(with_values, "e"))
    if line.has_any("n") or len(line.operands) < 2:
        return []
    return line.operands if "--remove-source-files" in words else line.operands[-1:]


def _sed_or_perl(words: list[str]) -> list[str]:
    line = CommandLine(words, "efIM", in_place="i")
    return line.existing_operands if line.has_any("i") else []


def _perl(words: list[str]) -> list[str]:
    """What follows a script's name is the script's own."""
    return _sed_or_perl(words) if words and words[0].startswith("-") else []


def _ffmpeg(words: list[str]) -> list[str]:
    """An output is a word that is no option, and follows none or one that takes no value."""
    without_value = ("-y", "-n", "-an", "-vn", "-sn", "-nostdin", "-hide_banner", "-shortest")
    return [
        word
        for before, word in zip(["-y", *words], words, strict=False)
        if not word.startswith(("-", "pipe:"))
        and (before in without_value or not before.startswith("-"))
    ]


def _find(words: list[str]) -> list[str]:
    if "-delete" not in words:
        return []
    tests_start = next(place for place, word in enumerate(words) if word.startswith(("-", "(")))
    return words[:tests_start] or [os.curdir]


def _git(words: list[str]) -> list[str]:
    line = CommandLine(words, "Ccbo", output="o", branch="b", depth="b")
    command, *operands = line.operands or [""]
    if command == "clone":
        return operands[-1:] if len(operands) > 1 else [os.curdir]
    if command == "archive" or command in _GIT_QUESTIONS:
        return line.values_of("o") if command != "ls-files" else []
    most_operands = 1 if command in ("config", "symbolic-ref") and "--unset" not in words else 0
    only_lists = command in _GIT_NAMING and len(operands) <= most_operands
    may_ask = command in (*_GIT_NAMING, "stash", "lfs", "worktree")
    if only_lists or (may_ask and _ASKING_GIT.intersection(words)):
        return []
    return line.values_of("C")[:1] or [os.curdir]


def _patch(words: list[str]) -> list[str]:
    return [] if "--dry-run" in words else CommandLine(words, "dpi").values_of("d") or [os.curdir]


PATHS_WRITTEN_BY: dict[str, Callable[[list[str]], list[str]]] = {
    **dict.fromkeys(_COMPRESSORS, _compressor),
    **dict.fromkeys(("7z", "7za", "7zz", "unrar"), _7z_or_unrar),
    **dict.fromkeys(("rsync", "scp"), _rsync_or_scp),
    **dict.fromkeys(("rmdir", "unlink", "shred"), lambda words: CommandLine(words, "n").operands),
    "truncate": lambda words: CommandLine(words, "sr").operands,
    "dd": lambda words: [word.removeprefix("of=") for word in words if word.startswith("of=")],
    "sort": lambda words: CommandLine(words, "okt", output="o").values_of("o"),
    "shuf": lambda words: CommandLine(words, "oni", output="o").values_of("o"),
    "split": lambda words: CommandLine(words, "abCln").operands[1:] or [os.curdir],
    "mogrify": lambda words: CommandLine(words).existing_operands,
    "tar": _tar,
    "unzip": _unzip,
    "zip": _zip,
    "wget": _wget,
    "curl": _curl,
    "sed": _sed_or_perl,
    "perl": _perl,
    "ffmpeg": _ffmpeg,
    "find": _find,
    "git": _git,
    "patch": _patch,
}
"""For each program, the files and folders that it would change with these arguments."""


def _may_be_written(path: str, folders: list[str]) -> bool:
    if path == "-" or (path.startswith("/dev/") and not path.startswith("/dev/shm")):
        return True
    location = os.path.join(os.path.realpath(path), "")
    return any(location.startswith(os.path.join(folder, "")) for folder in folders)


def main() -> None:
    """Take the writable folders as in PATH, and a command. Fail if that would write elsewhere."""
    folders, name, *words = sys.argv[1:]
    for path in PATHS_WRITTEN_BY[name](words):
        if not _may_be_written(path, folders.split(os.pathsep)):
            sys.exit(
                f"{name}: Permission denied, as it may write to {os.path.abspath(path)}, which "
                "loaderdoctor cannot keep private here. LOADERDOCTOR_WRITABLE allows a folder."
            )


if __name__ == "__main__":
    main()
