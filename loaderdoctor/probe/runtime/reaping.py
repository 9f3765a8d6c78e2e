"""Ending the processes that we started, and removing what they leave behind."""

import ctypes
import os
import shutil
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

import psutil

from loaderdoctor.machine.limits import SHARED_MEMORY
from loaderdoctor.probe.runtime.session import semaphore_prefix

_PR_SET_CHILD_SUBREAPER = 36
_DEATH_WAIT_SECONDS = 5.0


def adopt_orphans() -> None:
    """Keep descendants that daemonise in our tree, where they can be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_running(pid: int) -> bool:
    try:
        return is_alive(psutil.Process(pid))
    except psutil.Error:
        return False


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """psutil checks each one's start time, so a process id that was reused is left alone."""
    doomed = list(processes)
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    deadline = monotonic() + _DEATH_WAIT_SECONDS
    while any(map(is_alive, doomed)) and monotonic() < deadline:
        sleep(0.002)
    for process in doomed:  # torch names a segment after its maker, and may not have unlinked it.
        for segment in SHARED_MEMORY.glob(f"torch_{process.pid}_*"):
            segment.unlink(missing_ok=True)


def kill_descendants(process: psutil.Process) -> None:
    for _ in range(10):  # One of them may be forking while the list is made.
        if not (living := list(filter(is_alive, descendants(process)))):
            return
        kill_all(living)


def kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def remove_litter(scratch: Path) -> None:
    for semaphore in SHARED_MEMORY.glob(f"sem.{semaphore_prefix(scratch)}-*"):
        semaphore.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
