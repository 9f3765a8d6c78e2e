"""Hooks the framework in each process of the watched job, be it a main process or a worker."""

import atexit
import os
import sys
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from loaderdoctor import frameworks
from loaderdoctor.frameworks.adapters import iterator_hooks, loader_hooks
from loaderdoctor.frameworks.pytorch import distributed
from loaderdoctor.hooking.naming import name_of, running_frames
from loaderdoctor.hooking.sites import Sites
from loaderdoctor.internals import processes
from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model import secrets
from loaderdoctor.objects import ownership
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.walk import forget_classes
from loaderdoctor.targets.roles import EVALUATION, role_in
from loaderdoctor.watching.inside import reading, safety
from loaderdoctor.watching.inside.safety import harmless
from loaderdoctor.watching.inside.waiting import ASSIGNMENT, LoaderWaits, note_exit
from loaderdoctor.watching.inside.worker import Worker
from loaderdoctor.watching.notes import Assignment, LoaderNotes

MOST_LOADERS = 64


@dataclass
class _KnownLoader:
    """A loader's waits, and a weak reference to the latest object that has been that loader."""

    waits: LoaderWaits
    latest: "weakref.ref[Any]"


def _note_uncaught_error() -> None:
    """Tell the watcher of the exception that is ending this process, if one is."""
    if error := getattr(sys, "last_value", None):
        with harmless("the job's error"):
            own_status = safety.process_status()
            own_status.notes.uncaught = describe_error(error)
            own_status.publish()


class Hooks:
    """What one process of a watched job does when a loader is made, iterated or given a worker."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._sites = Sites()
        self._worker: Worker | None = None
        self._in_worker = False
        self.forget_loaders()

    def forget_loaders(self) -> None:
        """Start with no loaders known. A fork does this again, as its loaders are its own."""
        self._by_site: dict[object, list[_KnownLoader]] = defaultdict(list)
        """The loaders of each place that makes loaders."""
        self._labels: list[str] = []
        self._starting: tuple[int, LoaderWaits] | None = None
        """The id of the dataset, and the waits, of the loader whose iterator is being made."""

    def on_made(self, loader: Any, dataset: Any) -> None:
        """Remember where a loader is being made, to name it later."""
        with harmless("the names of loaders"):
            self._sites.note(loader, dataset)
        forget_classes()

    def _new_waits(self, loader: Any) -> LoaderWaits:
        """Name a loader that is iterated for the first time, and make its status file."""
        site = self._sites.of(loader)
        label = name_of(loader, site, running_frames()).label
        self._labels.append(label)
        count = self._labels.count(label)
        if count > 1:
            label += f" #{count}"
        notes = LoaderNotes(
            pid=os.getpid(),
            rank=distributed.own_rank(),
            label=label,
            name=type_name(loader.dataset),
            first_iterated=time.time(),
            for_training=role_in(label) != EVALUATION,
            made_at=next(iter(site.lines), None),
        )
        own_status = safety.process_status()  # Made now, while there are descriptors to spare.
        if not own_status.notes.environment:
            own_status.notes.environment = describe_environment()
            own_status.publish()
            atexit.register(_note_uncaught_error)
        return LoaderWaits(notes)

    def _find_waits(self, loader: Any) -> LoaderWaits | None:
        """The waits of `loader`, which are made if it is new. None past the limit on loaders.

        A loader that is made again on one line, in place of the last, is the same loader.
        """
        at_site = self._by_site[self._sites.of(loader).lines, type_name(loader.dataset)]
        matches = [known for known in at_site if known.latest() is loader]
        if not matches:
            matches = [known for known in at_site if known.latest() is None]
        if matches:
            matches[0].latest = weakref.ref(loader)
            return matches[0].waits
        if len(self._labels) == MOST_LOADERS:
            safety.note_gap(f"loaders after the first {MOST_LOADERS} of a process.")
            return None
        waits = self._new_waits(loader)
        at_site.append(_KnownLoader(waits, weakref.ref(loader)))
        return waits

    def waits_for(self, loader: Any) -> LoaderWaits | None:
        """What a new iterator of `loader` reports to, or None if it is not to be watched.

        Only a main process watches its loaders.
        """
        frameworks.use(self._framework)
        self._starting = None
        processes.child_settings().pop(ASSIGNMENT, None)
        if not self._in_worker and safety.watcher_is_there():
            with harmless("a loader"):
                if waits := self._find_waits(loader):
                    self._starting = id(loader.dataset), waits
                    return waits
        return None

    def on_worker_start(self) -> None:
        """Make this process a worker, which is watched if its loader left it an assignment."""
        frameworks.use(self._framework)
        self._in_worker = True
        assignment = processes.child_settings().get(ASSIGNMENT)
        if assignment and safety.watcher_is_there():
            with harmless("a worker"):
                self._worker = Worker(Assignment(*assignment))

    def make_fetcher(self, *settings: Any) -> reading.WatchTap | None:
        """A tap for a watched loader, in a worker or without workers. None for any other loader.

        `settings` are the fetcher's dataset, batched, collate_fn and drop_last.
        """
        if self._in_worker:
            return self._worker.make_fetcher(*settings) if self._worker else None
        starting = self._starting
        self._starting = None
        if not starting:
            return None
        dataset_id, waits = starting
        if dataset_id != id(settings[0]):
            return None
        reader = None
        with harmless("the samples of a loader without workers"):
            reader = waits.reader
        return reading.tap_for(reader, waits.epoch, *settings) if reader else None

    def on_child_exit(self, pid: int, code: int) -> None:
        """Tell the watcher of a child that failed, if this process has iterated a loader."""
        if code and self._labels:
            with harmless("how a worker ended"):
                note_exit(pid, code)


def install(framework: str) -> None:
    """Hook the loaders, iterators and workers of a framework that has just been imported."""
    with harmless("a process"):
        secrets.remember_arguments(sys.argv)
        if package := getattr(sys.modules["__main__"], "__package__", None):
            ownership.adopt(package)
        hooks = Hooks(framework)
        adapter = loader_hooks(framework)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=hooks.forget_loaders)
        adapter.on_loader_made(hooks.on_made)
        iterator_hooks(framework).watch_iterators(hooks.waits_for)
        adapter.call_on_worker_start(hooks.on_worker_start)
        adapter.replace_fetchers(hooks.make_fetcher, for_job=True)
        processes.on_child_exit(hooks.on_child_exit)
