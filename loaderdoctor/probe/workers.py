"""Starts and stops real workers, with an observer inside each.

It runs in a session or a copy of one, except where a docstring says that it runs in a worker.
"""

import atexit
import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import psutil

from loaderdoctor import frameworks
from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.frameworks.defaults import FetcherFactory
from loaderdoctor.internals import pipes, processes
from loaderdoctor.model import evidence, secrets, stages
from loaderdoctor.objects import ownership
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.links import Link
from loaderdoctor.private_files import entering
from loaderdoctor.probe.boundary import call_user_code
from loaderdoctor.process import leftovers, stacks, stopping
from loaderdoctor.process.journal import Journal, RunKey, read_status, read_statuses
from loaderdoctor.process.reaping import UNREADABLE
from loaderdoctor.process.waiting import waited_on

PRELOAD = "loaderdoctor.checking.session.preload"
watched_roots: list[Link] = []
"""What this process is reading from, for naming the object behind a hang."""
observed: list[RunKey] = []
"""Not empty in a worker that we started, unlike in one of a command's own."""
unguarded_scripts: list[processes.MainScript] = []
"""The caller's script, if spawned workers must not run all of it."""


class Observer(Protocol):
    """Makes the taps through which a task sees each read.

    One with a true `as_trained` attribute gets all of the framework's own threads and stages.
    """

    def taps(self, journal: Journal, in_worker: bool) -> FetcherFactory:
        """Return the factory of this process's taps.

        It is called in each process that will read. In a worker, that is before worker_init_fn.
        """


def watch_this_process(journal: Journal) -> None:
    """Have this process write its stack, and record what it waits on, when it is asked to.

    It runs in a session or a worker.
    """

    def name_the_wait(frame: FrameType) -> None:
        if waits_on := waited_on(frame, watched_roots):
            journal.record(waits_on)

    stacks.report_on_request(journal.folder, name_the_wait)


@dataclass
class _WorkerSetup:
    """What a worker needs to take part.

    It is pickled ahead of the user's objects. Its methods run in the worker.
    """

    folder: Path
    key: RunKey
    observer: Observer
    user_packages: tuple[str, ...]
    secret_values: tuple[str, ...]
    unguarded_scripts: tuple[processes.MainScript, ...]
    framework: str
    journal: Journal | None = None

    def join(self) -> Journal:
        """Return this worker's journal, which the first call opens."""
        if self.journal is None:
            observed.append(self.key)
            self.journal = Journal(self.folder, self.key)
            watch_this_process(self.journal)
        return self.journal

    def on_worker_start(self) -> None:
        """Report this worker's crashes and start-up errors, and replace its fetcher with a tap."""
        journal = self.join()
        stacks.report_crashes(self.folder)
        stacks.inspect_from_a_thread()
        journal.set_stage(stages.INIT)
        loader_hooks().on_worker_exception(
            lambda error: journal.record(evidence.WorkerFailed(describe_error(error), stages.INIT))
        )
        make_tap = self.observer.taps(journal, in_worker=True)

        def tap_workers_dataset(dataset: Any, *settings: Any) -> Any:
            """A tap for the worker's dataset, or None for a loader that the dataset runs."""
            journal.worker = loader_hooks().worker_info().id
            if dataset is not loader_hooks().worker_info().dataset:
                return None
            return make_tap(dataset, *settings)

        loader_hooks().replace_fetchers(tap_workers_dataset)


def flush_output() -> None:
    """Flush stdout and stderr, even if user code has broken them. Any process may use it."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _prepare_child(folder: Path, scripts: tuple[processes.MainScript, ...]) -> None:
    """Keep a spawned child's files private, note what it leaves, and limit its main script.

    It runs in that child, which is a worker or a helper.
    """
    entering.install()  # A Python that lacks loaderdoctor.pth may not have done so.
    leftovers.keep_ledger_in(folder)
    for script in scripts:
        processes.run_only_part_of_main(script)


def _prepare_helper(folder: Path, scripts: tuple[processes.MainScript, ...]) -> None:
    """Prepare a spawned helper from inside, and have it exit quietly if it fails to start."""
    _prepare_child(folder, scripts)
    processes.on_start_failure(lambda *_: os._exit(1))  # A real worker has recorded the same error.


def starting_helper(folder: Path) -> AbstractContextManager[None]:
    """Prepare the processes that are spawned inside this block as our helpers.

    A helper is not a worker, but must import what a worker would.
    """
    return processes.prelude_in_children(_prepare_helper, folder, tuple(unguarded_scripts))


def preload_forkserver(is_main_guarded: bool) -> None:
    """Have multiprocessing's forkserver import torch before it forks workers.

    Importing torch has no effect that a worker could notice, and then happens only once.

    From Python 3.14 the server runs the main script too, where we could not see that fail.
    """
    with_main = is_main_guarded and not unguarded_scripts
    multiprocessing.set_forkserver_preload(["__main__", PRELOAD] if with_main else [PRELOAD])


def start_forkserver(is_main_guarded: bool) -> None:
    """Have the forkserver make its imports from now on, beside whatever comes before its runs."""
    from multiprocessing import forkserver

    preload_forkserver(is_main_guarded)
    with suppress(OSError):  # Its own runs will meet that again.
        forkserver.ensure_running()


def _prelude(setup: _WorkerSetup) -> None:
    """Join the run, and hook the framework once it is imported.

    It runs in a spawn or forkserver worker, before that loads anything else.
    """
    for package in setup.user_packages:
        ownership.adopt(package)
    secrets.known_values.update(setup.secret_values)
    worker_pid = os.getpid()
    journal = setup.join()
    journal.set_stage(stages.LOAD)
    _prepare_child(setup.folder, setup.unguarded_scripts)

    def record_failure(error: BaseException, in_main_script: bool) -> None:
        stage = stages.MAIN if in_main_script else stages.LOAD
        journal.record(evidence.WorkerFailed(describe_error(error), stage))
        os._exit(1)

    def on_import() -> None:
        gc.freeze()
        gc.enable()
        loader_hooks().call_on_worker_start(on_worker_start)

    def on_worker_start() -> None:
        if os.getpid() == worker_pid:  # A fork of this worker's template has its own prelude.
            setup.on_worker_start()
            atexit.register(exit_if_orderly)

    def exit_if_orderly() -> None:
        """Exit at once if the worker is idle.

        Unloading torch takes a spawned worker longer than a small epoch does.
        """
        status = read_status(setup.folder, os.getpid())
        if status and status.stage == stages.IDLE:
            flush_output()
            os._exit(0)

    processes.on_start_failure(record_failure)
    gc.disable()  # As in preload.py.
    frameworks.use(setup.framework)
    frameworks.when_loaded(setup.framework, on_import)


@contextmanager
def observing(observer: Observer, journal: Journal) -> Iterator[None]:
    """Workers that are started inside this block join the journal's run."""
    setup = _WorkerSetup(
        folder=journal.folder,
        key=journal.key,
        observer=observer,
        user_packages=tuple(ownership.adopted_packages),
        secret_values=tuple(secrets.known_values),
        unguarded_scripts=tuple(unguarded_scripts),
        framework=frameworks.in_use(),
    )
    with ExitStack() as stack:
        stack.enter_context(loader_hooks().calling_in_forked_workers(setup.on_worker_start))
        stack.enter_context(processes.prelude_in_children(_prelude, setup))
        stack.enter_context(pipes.broken_pipe_if_child_dies())
        warnings.filterwarnings("ignore", "Got pickle error")
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
        yield


def start(loader: Any, observer: Observer, journal: Journal) -> Any:
    """iter(loader), with the observer's tap in each process that reads."""
    make_fetcher = observer.taps(journal, in_worker=False)
    journal.set_stage(stages.START)
    loader_hooks().look_for_deaths_often()
    as_trained = getattr(observer, "as_trained", False)
    arguments = loader, make_fetcher, journal.folder, as_trained
    earlier_pids = set(read_statuses(journal.folder))
    with observing(observer, journal):
        try:
            return call_user_code(loader_hooks().start_iterator, *arguments)
        except (EOFError, ConnectionError):
            if journal.key.method != "forkserver":
                raise
            if set(read_statuses(journal.folder)) - earlier_pids:  # A worker did start.
                raise
        # From Python 3.14 the server runs the main script, and dies unobserved if that fails.
        processes.restart_forkserver([PRELOAD])
        return call_user_code(loader_hooks().start_iterator, *arguments)


def stop(
    iterator: Any, journal: Journal, patience: float, idle_patience: float | None = None
) -> list[stopping.Hung]:
    """End an iterator's workers in mid-epoch, each after its sample. Returns those that hung."""
    if loader_hooks().ends_between_samples(iterator, patience):
        return []
    loader_hooks().ignore_deaths(iterator)
    living = []
    for worker in loader_hooks().workers_of(iterator):
        with suppress(*UNREADABLE):
            if worker.is_alive():
                living.append(psutil.Process(worker.pid))
    hung = stopping.finish_samples(
        journal.folder, living, patience, idle_patience, lambda: journal.set_stage(stages.WAIT)
    )
    loader_hooks().stop_workers(iterator, kill=True)
    return hung
