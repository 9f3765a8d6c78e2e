"""Counting the ranks that our command started. The others are on other nodes, or in other tasks."""

import os
from contextlib import suppress
from pathlib import Path


def _announce(file: Path) -> None:
    with suppress(OSError):
        file.touch()


def announce_variable(folder: Path) -> None:
    """As a Python starts. Its workers inherit RANK, and so count as the same rank."""
    if (rank := os.environ.get("RANK", "")).isdecimal():
        _announce(folder / f"{rank}.rank")


def announce_process(folder: Path) -> None:
    """Before it joins a process group, which waits for the others to have done so too."""
    _announce(folder / f"{os.getpid()}.member")


def stated_count() -> int | None:
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(stated) if stated.isdecimal() else None


def count(folder: Path, inherited: int | None) -> int:
    """`inherited` is what loaderdoctor was told itself, by a launcher whose ranks are not ours."""
    if (stated := stated_count()) and stated != inherited:
        return stated
    return max(1, *(len(list(folder.glob(kind))) for kind in ("*.rank", "*.member")))
