"""In the main process: running a real DataLoader under one start method."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from loaderdoctor.internals import loaders
from loaderdoctor.machine import limits
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.probe.check.connections import open_connections
from loaderdoctor.probe.check.feed import Feed
from loaderdoctor.probe.check.job import Notes, ReadJob, collect_notes
from loaderdoctor.probe.check.observer import ReadObserver
from loaderdoctor.probe.check.offsets import OffsetWatch
from loaderdoctor.probe.check.reader import GuardedReader
from loaderdoctor.probe.check.twins import hidden_randomness
from loaderdoctor.probe.runtime import session, stacks, stopping, workers
from loaderdoctor.probe.runtime.boundary import samples_of
from loaderdoctor.probe.runtime.failures import record_failure
from loaderdoctor.probe.runtime.journal import Journal
from loaderdoctor.targets.recipe import Recipe

_SECOND_EPOCH_SECONDS = 0.3
_TWIN_EPOCHS = (2, 3)


class LoaderRun:
    def __init__(self, recipe: Recipe, count: int, job: ReadJob, journal: Journal) -> None:
        self.recipe = recipe
        self.journal = journal
        self.key = journal.key
        self.method = journal.key.method
        self.count = 0 if self.method == NO_WORKERS else count
        self.offsets = OffsetWatch() if self.count else None
        self.job = replace(job, init_fn_at=recipe.init_fn_at)
        if self.offsets:
            files = tuple(self.offsets.files) if self.method == "fork" else ()
            self.job = replace(
                self.job, connections=open_connections(), files=files, timeout=recipe.timeout
            )
        self.feed = Feed(recipe, max(1, self.count), job, journal)
        self.repeats_epochs = False
        """Whether a second epoch showed a fault that other start methods must be tried for."""
        self._iterator: Any = None
        self.batches = 0
        """Delivered in the first epoch."""
        self.started = False
        """Whether workers got as far as reading."""

    def _start(self, loader: Any, job: ReadJob) -> Any:
        make_reader = partial(GuardedReader, job, self.journal, job.epoch)
        return workers.start(loader, make_reader, ReadObserver(job), self.journal)

    def _read_epoch(self, loader: Any, job: ReadJob) -> bool:
        iterator = None
        self.feed.begin(job)
        try:
            iterator = self._iterator = self._start(loader, job)
            self.journal.beat(stages.WAIT)
            for _ in samples_of(iterator):
                self.feed.count_batch()
                self.journal.beat(self.feed.waiting_stage)
                self.started = True
                self.batches += job.epoch == 0
                if self.offsets:
                    self.offsets.look()
        except BaseException as error:
            with suppress(RuntimeError):  # torch raises again from SIGCHLD, for each dead worker.
                loaders.ignore_deaths(iterator)
            if isinstance(error, Exception):
                record_failure(error, iterator, self.journal)
            # One may be waiting for a worker that has died, which is not worth the whole patience.
            patience = min(session.situation.patience, stopping.HURRIED_SECONDS)
            workers.stop(iterator, self.journal, session.situation.patience, patience)
            return False
        return True

    def notes(self, epoch: int) -> list[Notes]:
        return collect_notes(self.journal, epoch)

    @contextmanager
    def next_epoch(self) -> Iterator[None]:
        """Call set_epoch as a training loop would, and undo that afterwards."""
        epochs = self.recipe.epochs()
        self.recipe.set_epochs([epoch + 1 for epoch in epochs])
        try:
            yield
        finally:
            self.recipe.set_epochs(epochs)

    def _read_twins(self, indices: tuple[Any, ...]) -> None:
        passes: list[Notes] = []
        for epoch in _TWIN_EPOCHS[: 1 if self.recipe.persistent_workers else 2]:
            fresh = self.recipe.loader(self.count, self.method, self.feed, persistent_workers=False)
            self._read_epoch(fresh, replace(self.job, epoch=epoch, twins=indices))
            passes += self.notes(epoch)[: 1 if passes else 2]
            if len(passes) > 1 and (
                found := hidden_randomness(passes[0], passes[-1], self.job.init_fn_at)
            ):
                self.journal.record(found)
                self.repeats_epochs = True
                return

    def _look_for_repeats(self, loader: Any) -> None:
        notes = self.notes(0)
        drew = any(one.drew_random_numbers for one in notes)
        if self.recipe.is_stream or (drew and not self.recipe.persistent_workers):
            with self.next_epoch():
                self._read_epoch(loader, replace(self.job, epoch=1, seconds=_SECOND_EPOCH_SECONDS))
            self.repeats_epochs = any(one.repeats_epochs for one in self.notes(1))
        hidden = tuple(index for one in notes for index in one.unrepeatable)
        if hidden and self.count > 1 and not any(one.keeps_state for one in notes):
            loaders.stop_workers(self._iterator, kill=False)
            self._read_twins(hidden)

    def read(self, thorough: bool) -> None:
        """One epoch. If `thorough`, also the short passes that need fresh workers."""
        others = [one for one in threading.enumerate() if one is not threading.current_thread()]
        threads = tuple(one.name for one in others if one.name != "loaderdoctor")
        now = session.situation
        self.journal.record(
            evidence.Launched(
                self.count,
                threads,
                now.cuda_touched_at,
                now.unguarded_at,
                now.in_fork,
                limits.shared_memory_size(),
                limits.descriptor_limit(),
            )
        )
        if now.connection_cut:
            self.journal.record(evidence.ConnectionCut())
        if self.method == "forkserver":
            workers.preload_forkserver()
        if self.method == NO_WORKERS:  # This run comes last, so no worker is forked beside it.
            stacks.inspect_from_a_thread()
        loader = self.recipe.loader(self.count, self.method, self.feed)
        if not session.situation.in_fork:  # It could write to memory that the caller shares.
            self.recipe.set_epochs(self.recipe.epochs())
        worked = self._read_epoch(loader, self.job)
        notes = self.notes(0)
        if self.offsets:
            self.offsets.look()
        clean = not any(one.failed_samples or one.failed_batches for one in notes)
        if worked and clean and thorough and self.offsets and not self.offsets.moved:
            self._look_for_repeats(loader)
        loaders.stop_workers(self._iterator, kill=False)
        if self.offsets:
            self.offsets.settle(notes[0].shared_files if notes else None)
