"""Finds the user's Python files, scripts and notebooks. It runs in the supervisor."""

import os
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

INSTALLED = {"site-packages", "dist-packages"}
_NOT_SOURCE = {"__pycache__", "node_modules", *INSTALLED}
_MARKING_A_ROOT = (".git", "pyproject.toml", "setup.py", "requirements.txt")
_MOST_BYTES = {".py": 2_000_000, "": 2_000_000, ".ipynb": 20_000_000}
_LONGEST_FIRST_LINE = 200
_MOST_ENTRIES = 5000
MOST_FOLDERS = 2000
_MOST_SUBFOLDERS_WITH_CODE = 100
"""A folder with more holds a dataset or runs."""
_MOST_FOLDERS_OF_DATA = 300


class NearbyFiles(NamedTuple):
    paths: set[Path]
    is_complete: bool
    """Whether every folder was read, apart from those of datasets and runs."""


def _project_root() -> Path:
    """The current folder, or the one above it that holds the whole project."""
    here = Path.cwd().resolve()
    for folder in (here, *here.parents):
        is_marked = any((folder / name).exists() for name in _MARKING_A_ROOT)
        if is_marked and not Path.home().is_relative_to(folder):
            return folder
    return here.parent if here.name in ("src", "scripts") else here


def _is_code_to_search(entry: os.DirEntry[str]) -> bool:
    suffix = Path(entry).suffix
    with suppress(OSError):
        if suffix in _MOST_BYTES and entry.is_file() and entry.stat().st_size < _MOST_BYTES[suffix]:
            return bool(suffix) or _is_python_script(entry)
    return False


def _is_python_script(entry: os.DirEntry[str]) -> bool:
    if not os.access(entry, os.X_OK):  # A dataset's files may have no suffix either.
        return False
    with open(entry, "rb") as file:
        line = file.readline(_LONGEST_FIRST_LINE)
    return line.startswith(b"#!") and b"python" in line


def _read(folder: Path, paths: set[Path]) -> list[Path]:
    """Add the folder's code to `paths`, and return its subfolders. It may hold a whole dataset."""
    subfolders = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, _MOST_ENTRIES):
            if entry.is_dir(follow_symlinks=False):
                if not entry.name.startswith(".") and entry.name not in _NOT_SOURCE:
                    subfolders.append(Path(entry))
            elif _is_code_to_search(entry):
                paths.add(Path(entry).resolve())
    return subfolders


def files_near(folder: Path) -> NearbyFiles:
    """Those under the folder, the current one and the project's root, nearest first."""
    starts = dict.fromkeys([folder, Path.cwd().resolve(), _project_root()])
    waiting = deque(starts)
    of_data: list[Path] = []
    paths: set[Path] = set()
    for _ in range(MOST_FOLDERS):
        if not waiting:
            break
        subfolders = [one for one in _read(waiting.popleft(), paths) if one not in starts]
        if len(subfolders) > _MOST_SUBFOLDERS_WITH_CODE:
            of_data += subfolders
        else:
            waiting += subfolders
    for subfolder in islice(of_data, _MOST_FOLDERS_OF_DATA):  # The list grows as it is read.
        of_data += _read(subfolder, paths)
    return NearbyFiles(paths, is_complete=not waiting)
