"""Ending the processes that we started."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic, sleep

import psutil

from loaderdoctor.machine.limits import SHARED_MEMORY

UNREADABLE = (psutil.Error, OSError, ValueError, RuntimeError)
"""psutil converts only the errors that it expects. Sandboxes and dying processes raise others."""
_PR_SET_CHILD_SUBREAPER = 36
_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = struct.pack("16xI124x", 0x2000)
"""A JOBOBJECT_EXTENDED_LIMIT_INFORMATION with only that flag."""
_DEATH_WAIT_SECONDS = 5.0
_JANITOR = "torch_shm_manager"
"""Under the file_system sharing strategy. It frees its clients' memory, and exits 2 s later."""


def adopt_orphans() -> None:
    """Keep descendants that daemonise in our tree, where they can be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    elif sys.platform == "win32":  # It has no such tree, but a job's members end with its owner.
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job, this_process = map(ctypes.c_void_p, (kernel.CreateJobObjectW(None, None), -1))
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, _KILL_ON_CLOSE, len(_KILL_ON_CLOSE))
        kernel.AssignProcessToJobObject(job, this_process)


def is_alive(process: psutil.Process) -> bool:
    try:  # Windows has no zombies, and lists every process to tell the status of one.
        return process.is_running() and (psutil.WINDOWS or process.status() != psutil.STATUS_ZOMBIE)
    except UNREADABLE:
        return False


def is_running(pid: int) -> bool:
    try:
        return is_alive(psutil.Process(pid))
    except UNREADABLE:
        return False


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except UNREADABLE:
        return []


def in_session_of(leader: int) -> list[psutil.Process]:
    """Outside Linux, this is the only way to the children of a process that has ended."""
    members = []
    for pid in psutil.pids() if hasattr(os, "getsid") else ():
        with suppress(*UNREADABLE):
            if os.getsid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def _wait_for(processes: list[psutil.Process]) -> None:
    deadline = monotonic() + _DEATH_WAIT_SECONDS
    while any(map(is_alive, processes)) and monotonic() < deadline:
        sleep(0.002)


def remove_segments_of(pid: int) -> None:
    """torch names a segment after its maker, which may have been killed before unlinking it."""
    for segment in SHARED_MEMORY.glob(f"torch_{pid}_*"):
        with suppress(OSError):
            segment.unlink()


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """psutil checks each one's start time, so a process id that was reused is left alone."""
    doomed = list(processes)
    for process in doomed:
        with suppress(*UNREADABLE):
            process.kill()
    _wait_for(doomed)
    for process in doomed:
        remove_segments_of(process.pid)


def _is_janitor(process: psutil.Process) -> bool:
    try:
        return process.name() == _JANITOR
    except UNREADABLE:
        return False


def kill_family(members: Callable[[], list[psutil.Process]]) -> list[psutil.Process]:
    """Returns those that were spared because they clean up after the others."""
    for _ in range(10):  # One of them may be forking while the list is made.
        living = list(filter(is_alive, members()))
        janitors = list(filter(_is_janitor, living))
        if living == janitors:
            break
        kill_all(process for process in living if process not in janitors)
    return janitors


def kill_descendants(process: psutil.Process, janitors: Iterable[psutil.Process] = ()) -> None:
    """`janitors` were spared earlier, and may be descendants no longer."""
    spared = [*janitors, *kill_family(lambda: descendants(process))]
    _wait_for(spared)
    kill_all(spared)
