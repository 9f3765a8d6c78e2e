"""Cuts a fork loose from its parent, so that the user's process stays as it was.

It runs in the fork: the session server, a session or a copy of one. `fork` runs in the parent, and
every session calls `undo_process_settings`, forked or not.
"""

import gc
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

from loaderdoctor.internals import processes
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.ownership import file_of_module
from loaderdoctor.private_files.reopening import access_of, replace_descriptor
from loaderdoctor.process.descriptors import open_descriptors, owners
from loaderdoctor.process.reaping import SHM_FOLDER_PREFIX, SHM_MANAGER

_kept_alive: list[object] = []
_held_back_handlers: dict[int, Callable[..., object]] = {}


def fork() -> int:
    """os.fork, without Python's warning about threads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        return os.fork()


def undo_process_settings() -> None:
    """Undo the user's signal settings that would end a probe, or hide its children's deaths."""
    if not hasattr(signal, "pthread_sigmask"):
        return
    # With SIGPIPE at its default, writing a pickle to a worker that has died would kill us.
    if signal.getsignal(signal.SIGPIPE) != signal.SIG_IGN:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    signal.setitimer(signal.ITIMER_REAL, 0)  # A watchdog does not allow for the time we take.
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def leave_caller(output: int) -> None:
    """Give up the caller's terminal, signal handlers, streams, tracer and exit handlers.

    It runs in the session server, straight after the fork. `output` is the descriptor to print to.
    """
    os.setsid()
    gc.freeze()  # The caller's garbage may have finalizers that delete its files.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGCHLD}:
        if callable(signal.getsignal(number)):  # One for SIGUSR1 may save a checkpoint.
            signal.signal(number, lambda *_: None)
    if callable(handler := signal.getsignal(signal.SIGCHLD)):  # It may reap our sessions.
        _held_back_handlers[signal.SIGCHLD] = handler
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    undo_process_settings()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _kept_alive.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    sys.settrace(None)  # A debugger or coverage tool would report to the caller.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    processes.disown_parents_resources(is_in_view=False)


def restore_handlers() -> None:
    """Give a session in its view the caller's handler of SIGCHLD, which a DataLoader sets once."""
    for number, handler in _held_back_handlers.items():
        signal.signal(number, handler)


def cut_pipe_ends(access: int) -> None:
    """Lead to nowhere each inherited pipe that is open with this access, O_RDONLY or O_WRONLY.

    Our stdout and stderr are left.
    """
    nowhere = os.open(os.devnull, access)
    for descriptor, status in list(open_descriptors()):
        is_pipe = stat.S_ISFIFO(status.st_mode)
        if is_pipe and access_of(descriptor) & os.O_ACCMODE == access:
            os.dup2(nowhere, descriptor, os.get_inheritable(descriptor))
    os.close(nowhere)


def _reopen(descriptor: int) -> None:
    """Give a readable file or a folder a position of its own, by opening it again in its place."""
    flags = access_of(descriptor)
    if not flags & (os.O_WRONLY | os.O_APPEND):
        os.lseek(descriptor, 0, os.SEEK_CUR)  # It raises for O_PATH, which has no position.
        replace_descriptor(descriptor, os.open(f"/proc/self/fd/{descriptor}", flags))


def _disconnect(descriptor: int) -> None:
    """Replace a connection with one that takes what is written and never answers."""
    ours, far_end = socket.socketpair()
    far_end.shutdown(socket.SHUT_WR)
    _kept_alive.append(far_end)
    ours.setblocking(False)  # Nothing empties it, so a writer must fail rather than wait.
    with ours:
        os.dup2(ours.fileno(), descriptor, inheritable=False)


def _peer(descriptor: int) -> str | None:
    """The address that a stream socket is connected to, or None if there is none."""
    with socket.socket(fileno=os.dup(descriptor)) as view, suppress(OSError):
        if view.type == socket.SOCK_STREAM:
            return str(view.getpeername())
    return None


def _connect_to_new_shm_manager(descriptor: int) -> None:
    """Replace a connection to torch's shared memory manager with one to a manager of our own.

    The parent's would abort if one of our processes were killed in the middle of a request.
    """
    program = os.path.join(os.path.dirname(file_of_module("torch")), "bin", SHM_MANAGER)
    manager = subprocess.Popen([program], stdout=subprocess.PIPE)
    _kept_alive.append(manager)
    assert manager.stdout
    with manager.stdout as output, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(output.readline().strip())
        os.dup2(connection.fileno(), descriptor, inheritable=False)


def take_own_descriptors(roots: list[Link]) -> list[Link]:
    """Give this session private file positions, and dead ends in place of its connections.

    Returns the objects under `roots` whose connection was replaced.
    """
    held = owners(roots)
    of_roots = {number: link for number, link in held.items() if link.from_root()[0] in roots}
    cut = []
    for descriptor, status in list(open_descriptors()):
        with suppress(OSError):
            # `cut_pipe_ends` sees to a global's pipe that is only written, which would fill up.
            pipes = of_roots if access_of(descriptor) & os.O_WRONLY else held
            peer = _peer(descriptor) if stat.S_ISSOCK(status.st_mode) else None
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                _reopen(descriptor)
            elif peer and SHM_FOLDER_PREFIX in peer:
                _connect_to_new_shm_manager(descriptor)
            elif peer is not None or (stat.S_ISFIFO(status.st_mode) and descriptor in pipes):
                _disconnect(descriptor)
                cut.append(descriptor)
    return [of_roots[descriptor] for descriptor in cut if descriptor in of_roots]
