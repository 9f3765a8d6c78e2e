"""Lets a command's loaders share the time that spawned workers take to import its script.

The first loader's workers start as they would in training. Once each has imported the script, and
before it gets a dataset, it leaves a fork of itself: a template. The later loaders' workers are
forks of those. There is one for each worker id, so workers still differ in what an import makes.

A fork lacks threads and connections, so a fault that only such workers show is looked for again
with fresh ones: see checking/planning/fresh_starts.py.

It runs in the session, except where a docstring says otherwise.
"""

import linecache
import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from multiprocessing.process import BaseProcess
from pathlib import Path

from loaderdoctor.internals import launchers, processes
from loaderdoctor.model.evidence import (
    Event,
    FromEarlyForkserver,
    HelperFromTemplate,
    WorkerFromTemplate,
)
from loaderdoctor.model.options import PICKLING_METHODS
from loaderdoctor.objects.ownership import file_of_module, user_modules
from loaderdoctor.probe import early_forkserver
from loaderdoctor.process import isolation
from loaderdoctor.process.descriptors import Identity, open_connections, open_descriptors
from loaderdoctor.process.journal import Journal


def _forget_launch(pipes: frozenset[Identity]) -> None:
    """Give up the pipes that the worker was started with, whose closing tells of its end.

    It runs in a template. The numbers stay taken, as objects of the worker's still hold them.
    """
    with open(os.devnull) as nothing:
        for descriptor, status in list(open_descriptors()):
            if (status.st_dev, status.st_ino) in pipes:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _user_code_looks_for_forks() -> bool:
    """Whether the user's modules may act otherwise in a fork. It runs in a worker or a helper."""
    files = map(file_of_module, user_modules())
    source = "".join(line for file in files if file for line in linecache.getlines(file))
    return bool(re.search(r"getpid|register_at_fork|register_after_fork", source))


def _has_native_threads(pid: int) -> bool:
    """Whether the process has a thread that its fork may need. It runs in that fork.

    Libraries that can be forked, such as OpenBLAS, have ended theirs by now. jemalloc does without.
    """
    names = (file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/comm"))
    return sum(not name.startswith("jemalloc") for name in names) > 1


def _leave_template(address: Path, alive_pipe: Path) -> None:
    """Have this process leave a template once it has imported the script.

    It is a prelude, in a worker or a helper.
    """
    launch_pipes = open_connections()

    def fork_template() -> None:
        if threading.active_count() > 1 or _user_code_looks_for_forks():
            return
        if pid := isolation.fork():
            with suppress(ChildProcessError):  # The script may have its children reaped for it.
                os.waitpid(pid, 0)
            return
        try:
            if _has_native_threads(os.getppid()):
                return
            unhook()
            _forget_launch(launch_pipes)
            isolation.take_own_descriptors([])
            alive_end = os.open(alive_pipe, os.O_RDONLY | os.O_NONBLOCK)
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(address))
            listener.listen()
            if isolation.fork() == 0:  # A second fork, so that the worker has no child of ours.
                launchers.serve_forks(listener.detach(), alive_end)
        finally:
            os._exit(0)

    unhook = launchers.after_main_script(fork_template)


class WorkerTemplates:
    """The templates of one start method at a time. Those of the method before it are ended."""

    def __init__(self, journal: Journal, is_wanted: bool) -> None:
        self._journal = journal
        self._is_wanted = is_wanted
        self._method = ""
        self._first_loader = 0
        self._alive_end: int | None = None
        """Our end of a named pipe. The templates exit when it is closed, or the session ends."""

    def _path(self, name: object) -> Path:
        return self._journal.folder / f"{os.getpid()}-{self._method}.{name}"

    def close(self) -> None:
        """Have the templates exit."""
        if self._alive_end is not None:
            os.close(self._alive_end)
            self._alive_end = None

    def _follow_run(self) -> bool:
        """Get ready for the journal's current run, and return whether it can have templates."""
        _, loader, method = self._journal.key
        if not self._is_wanted or method not in PICKLING_METHODS:
            return False
        if method != self._method:
            self.close()
            self._method = method
            self._first_loader = loader
            with suppress(OSError):  # Some file systems have no named pipes.
                os.mkfifo(self._path("alive"))
                self._alive_end = os.open(self._path("alive"), os.O_RDWR)
        return self._alive_end is not None

    @contextmanager
    def _starting(self, event: Event | None) -> Iterator[None]:
        """Start this block's processes from templates, and record `event` when one is.

        A process that has no template yet leaves one. With no `event`, all start afresh.
        """
        positions = count()

        def launch(process: BaseProcess, launch_afresh: launchers.Launcher) -> object:
            address = self._path(next(positions))
            if not address.exists():
                with processes.prelude_in_children(_leave_template, address, self._path("alive")):
                    return launch_afresh(process)
            if event is None:
                return launch_afresh(process)
            assert self._alive_end is not None
            with processes.prelude_in_children(isolation.take_own_descriptors, []):
                return launchers.launch_from_server(
                    process, address, self._alive_end, lambda: self._journal.record(event)
                )

        with launchers.launching_with(self._method, launch):
            yield

    def _from_early_forkserver(self) -> AbstractContextManager[None]:
        return early_forkserver.starting_workers(
            lambda: self._journal.record(FromEarlyForkserver())
        )

    def starting_workers(self) -> AbstractContextManager[None]:
        """The block in which the current run starts its workers."""
        if not self._follow_run():
            return self._from_early_forkserver()
        is_first = self._journal.key.loader == self._first_loader
        return self._starting(None if is_first else WorkerFromTemplate())

    def starting_helper(self) -> AbstractContextManager[None]:
        """The block in which the current run starts a helper, to load its objects."""
        return (
            self._starting(HelperFromTemplate())
            if self._follow_run()
            else self._from_early_forkserver()
        )
