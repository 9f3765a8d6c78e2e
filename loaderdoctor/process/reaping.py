"""Finds and ends the processes that we started. Any process may use it."""

import ctypes
import os
import shutil
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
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
_GPU_RELEASE_SECONDS = 30.0
_POLL_SECONDS = 0.002
_MOST_KILLING_ROUNDS = 10
SHM_MANAGER = "torch_shm_manager"
SHM_FOLDER_PREFIX = "torch-shm-dir-"
"""torch's helper for file_system sharing. It frees its clients' memory, and exits 2 s later."""


ShmManagers = dict[psutil.Process, Path]
"""torch_shm_manager processes, each with its temporary folder."""


def adopt_orphans() -> None:
    """Keep descendants that daemonise in our tree, where they can be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    elif sys.platform == "win32":  # It has no such tree, but a job's members end with its owner.
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        this_process = ctypes.c_void_p(-1)  # Windows's handle for the calling process.
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, _KILL_ON_CLOSE, len(_KILL_ON_CLOSE))
        kernel.AssignProcessToJobObject(job, this_process)


def is_alive(process: psutil.Process) -> bool:
    """Whether the process exists and is no zombie."""
    try:  # Windows has no zombies, and lists every process to tell the status of one.
        return process.is_running() and (psutil.WINDOWS or process.status() != psutil.STATUS_ZOMBIE)
    except UNREADABLE:
        return False


def is_running(pid: int) -> bool:
    """Whether the process with this id exists and is no zombie."""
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
    """The processes in the POSIX session that `leader` began.

    Outside Linux, this is the only way to the children of a process that has ended.
    """
    members = []
    if hasattr(os, "getsid"):
        for pid in psutil.pids():
            with suppress(*UNREADABLE):
                if os.getsid(pid) == leader:
                    members.append(psutil.Process(pid))
    return members


def _is_still_ending(process: psutil.Process) -> bool:
    """Whether a killed process still has threads, on Linux.

    It shows as a zombie once its first thread has gone. The last one frees its GPU memory.
    """
    try:
        return psutil.LINUX and process.is_running() and process.num_threads() > 1
    except UNREADABLE:
        return False


def _wait_until_gone(processes: list[psutil.Process]) -> None:
    """Wait, for a limited time, until the processes have ended and freed their GPU memory."""
    deadline = monotonic() + _DEATH_WAIT_SECONDS
    while any(map(is_alive, processes)) and monotonic() < deadline:
        sleep(_POLL_SECONDS)
    ended = [process for process in processes if not is_alive(process)]
    while any(map(_is_still_ending, ended)) and monotonic() < deadline + _GPU_RELEASE_SECONDS:
        sleep(_POLL_SECONDS)


def _segments_of(process: psutil.Process) -> list[Path]:
    """The shared memory files that the process has made and not yet unlinked.

    torch names a segment after its maker, and unlinks it a moment later.

    A job in another container may have the same process id, so only those that it has open count.
    """
    named = {str(file) for file in SHARED_MEMORY.glob(f"torch_{process.pid}_*")}
    if not named:
        return []
    held = [file.path for file in process.open_files()]
    held += [mapping.path for mapping in process.memory_maps()]
    return [Path(path) for path in held if path in named]


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Kill the processes, wait for them, and remove the shared memory that they were making.

    psutil checks each one's start time, so a process id that was reused is left alone.
    """
    to_kill = list(processes)
    segments = []
    if SHARED_MEMORY.is_dir():
        for process in to_kill:
            with suppress(*UNREADABLE):
                process.suspend()  # Or it could make another segment after the look.
    for process in to_kill:
        with suppress(*UNREADABLE):
            segments += _segments_of(process)
        with suppress(*UNREADABLE):
            process.kill()
    _wait_until_gone(to_kill)
    for segment in segments:
        with suppress(OSError):
            segment.unlink()


def _shm_managers_among(processes: list[psutil.Process]) -> ShmManagers:
    """The torch_shm_manager processes that are listening for clients.

    One that is not listening yet has nothing to free, and would abort and leave a folder.
    """
    found = {}
    for process in processes:
        with suppress(*UNREADABLE):
            if process.name() == SHM_MANAGER:
                for socket in process.net_connections("unix"):
                    folder = Path(str(socket.laddr)).parent
                    if folder.name.startswith(SHM_FOLDER_PREFIX):
                        found[process] = folder
    return found


def kill_family(members: Callable[[], list[psutil.Process]]) -> ShmManagers:
    """Kill what `members` lists, again and again until none is left.

    Returns the torch_shm_manager processes, which are spared because they clean up after the
    others.
    """
    shm_managers: ShmManagers = {}
    for _ in range(_MOST_KILLING_ROUNDS):  # One of them may be forking while the list is made.
        living = list(filter(is_alive, members()))
        shm_managers |= _shm_managers_among(living)
        to_kill = [process for process in living if process not in shm_managers]
        if not to_kill:
            break
        kill_all(to_kill)
    return shm_managers


def kill_descendants(process: psutil.Process, shm_managers: ShmManagers | None = None) -> None:
    """Kill everything under `process`, and torch's shared memory managers last.

    `shm_managers` were spared earlier, and may be descendants no longer.
    """
    spared = (shm_managers or {}) | kill_family(lambda: descendants(process))
    _wait_until_gone(list(spared))
    kill_all(spared)
    for folder in spared.values():  # One aborts if a client is killed in mid-request.
        shutil.rmtree(folder, ignore_errors=True)
