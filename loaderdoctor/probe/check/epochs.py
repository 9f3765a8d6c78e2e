"""In the main process: running a real DataLoader under one start method."""

import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from loaderdoctor.internals import loaders
from loaderdoctor.model import evidence
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.probe.check.feed import Feed
from loaderdoctor.probe.check.handles import OffsetWatch, open_connections
from loaderdoctor.probe.check.job import ReadJob, collect_notes
from loaderdoctor.probe.check.reader import Reader
from loaderdoctor.probe.runtime import session, stages, workers
from loaderdoctor.probe.runtime.journal import Journal
from loaderdoctor.targets.recipe import Recipe


class LoaderRun:
    def __init__(self, recipe: Recipe, count: int, job: ReadJob, journal: Journal) -> None:
        self.recipe = recipe
        self.journal = journal
        self.key = journal.key
        self.method = journal.key.method
        self.count = 0 if self.method == NO_WORKERS else count
        self.offsets = OffsetWatch() if self.count else None
        self.job = replace(job, has_init_fn=recipe.worker_init_fn is not None)
        if self.offsets:
            files = tuple(self.offsets.files) if self.method == "fork" else ()
            self.job = replace(self.job, connections=open_connections(), files=files)
        self.feed = Feed(recipe, max(1, self.count), job.seconds, journal)
        self.batches = 0
        """Delivered in the first epoch."""
        self.started = False
        """Whether workers got as far as reading."""

    def _start(self, loader: Any, job: ReadJob) -> Any:
        self.journal.beat(stages.START)
        with workers.observing(job, self.journal):
            return loaders.start_iterator(loader, partial(Reader, job, self.journal, job.epoch))

    def _read_epoch(self, loader: Any, job: ReadJob, is_last: bool) -> bool:
        iterator = None
        self.feed.begin_epoch(job.epoch)
        try:
            iterator = self._start(loader, job)
            self.journal.beat(stages.WAIT)
            for _ in iterator:
                self.journal.beat(stages.WAIT)
                self.feed.count_batch()
                self.started = True
                self.batches += job.epoch == 0
                if self.offsets:
                    self.offsets.look()
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            with suppress(RuntimeError):  # torch raises again from SIGCHLD, for each dead worker.
                loaders.ignore_deaths(iterator)
            if isinstance(error, Exception):
                workers.record_failure(error, iterator, self.journal)
            loaders.stop_workers(iterator, kill=True)
            return False
        if is_last:
            loaders.stop_workers(iterator, kill=False)
        return True

    def read(self, epochs: int) -> None:
        others = [one for one in threading.enumerate() if one is not threading.current_thread()]
        threads = tuple(one.name for one in others if one.name != "loaderdoctor")
        now = session.situation
        self.journal.record(
            evidence.Launched(
                self.count, threads, now.cuda_touched_at, now.unguarded_at, now.in_fork
            )
        )
        if now.connection_cut:
            self.journal.record(evidence.ConnectionCut())
        if self.method == "forkserver":
            workers.preload_forkserver()
        loader = self.recipe.loader(self.count, self.method, self.feed)
        for epoch in range(epochs):
            if not self._read_epoch(loader, replace(self.job, epoch=epoch), epoch == epochs - 1):
                break
        if self.offsets:
            notes = collect_notes(self.journal.folder, self.key)
            self.offsets.settle(notes[0].shared_files if notes else None)
