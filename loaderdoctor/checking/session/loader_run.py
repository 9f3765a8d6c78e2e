"""Runs a real DataLoader under one start method. It runs in the session."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from loaderdoctor.checking.job import FIRST_EPOCH, EpochRecord, ReadJob, read_run_files
from loaderdoctor.checking.session.as_written.playing import may_set_epoch
from loaderdoctor.checking.session.offsets import OffsetWatch
from loaderdoctor.checking.session.sampler import CheckSampler
from loaderdoctor.checking.worker.observer import ReadObserver
from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.frameworks.parts import LoaderParts, root_links
from loaderdoctor.machine import limits
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.objects.sharing import is_semaphore, reaches_other_processes
from loaderdoctor.objects.walk import walk_program
from loaderdoctor.probe import session, workers
from loaderdoctor.probe.boundary import samples_of
from loaderdoctor.probe.failures import record_failure
from loaderdoctor.probe.worker_templates import WorkerTemplates
from loaderdoctor.process import stacks, stopping
from loaderdoctor.process.descriptors import open_connections
from loaderdoctor.process.journal import Journal


def _holds_shared_memory(parts: LoaderParts) -> bool:
    held = (link.obj for link in walk_program(root_links(parts.sent)))
    return any(reaches_other_processes(obj) or is_semaphore(obj) for obj in held)


class LoaderRun:
    """One loader under one start method, or with no workers."""

    def __init__(
        self,
        parts: LoaderParts,
        count: int,
        job: ReadJob,
        journal: Journal,
        templates: WorkerTemplates,
    ) -> None:
        self.parts = parts
        self._templates = templates
        self.journal = journal
        self.key = journal.key
        self.method = journal.key.method
        self.count = 0 if self.method == NO_WORKERS else count
        """The number of workers."""
        self.offsets = OffsetWatch() if self.count else None
        """None if the run has no workers."""
        facts = session.facts
        touches_cuda = not facts.is_whole_program or parts.pin_memory or facts.cuda_touched_at
        self.job = replace(
            job,
            init_fn_at=parts.init_fn_at,
            pin_memory=parts.pin_memory,
            forks_after_cuda=self.method == "fork" and bool(touches_cuda),
        )
        if self.offsets:
            files = tuple(self.offsets.files) if self.method == "fork" else ()
            self.job = replace(
                self.job, connections=open_connections(), files=files, timeout=parts.timeout
            )
        self.sampler = CheckSampler(parts, max(1, self.count), job, journal)
        self.repeats_epochs = False
        """Whether a second epoch showed a fault that other start methods must be tried for."""
        self.iterator: Any = None
        self.batches = 0
        """How many were delivered in the first epoch."""
        self.started = False
        """Whether workers got as far as reading."""

    def play(self, loader: Any, **changes: Any) -> bool:
        """Read through `loader`, with these changes to the job. Returns whether that worked."""
        job = replace(self.job, **changes)
        iterator = None
        self.sampler.begin(job)
        try:
            # A template has the state of the first epoch's start, which later ones must not repeat.
            with self._templates.starting_workers() if job.epoch == 0 else nullcontext():
                iterator = self.iterator = workers.start(loader, ReadObserver(job), self.journal)
            self.journal.set_stage(stages.WAIT)
            for _ in samples_of(iterator):
                self.sampler.count_batch()
                self.journal.set_stage(self.sampler.waiting_stage)
                self.started = True
                if job.epoch == 0:
                    self.batches += 1
                if self.offsets:
                    self.offsets.note_moved()
        except BaseException as error:
            with suppress(RuntimeError):  # torch raises again from SIGCHLD, for each dead worker.
                loader_hooks().ignore_deaths(iterator)
            if isinstance(error, Exception):
                record_failure(error, iterator, self.journal)
            # One may be waiting for a worker that has died, which is not worth the whole patience.
            patience = min(session.facts.patience, stopping.HURRIED_SECONDS)
            workers.stop(iterator, self.journal, session.facts.patience, patience)
            return False
        return True

    def records(self, scenario: str = FIRST_EPOCH) -> list[EpochRecord]:
        """What each reading process recorded in a scenario, in the order of the workers."""
        return read_run_files(self.journal, scenario)

    @contextmanager
    def next_epoch(self) -> Iterator[None]:
        """Call set_epoch as a training loop would, and undo that afterwards."""
        if not may_set_epoch(self.parts):
            yield
            return
        epochs = self.parts.epochs()
        self.parts.set_epochs([epoch + 1 for epoch in epochs])
        try:
            yield
        finally:
            self.parts.set_epochs(epochs)

    def prepare(self) -> None:
        """Record the conditions that the run starts in, and get ready for its start method."""
        threads = tuple(
            thread.name
            for thread in threading.enumerate()
            if thread is not threading.current_thread() and thread.name != "loaderdoctor"
        )
        facts = session.facts
        self.journal.record(
            evidence.Launched(
                workers=self.count,
                threads=threads,
                cuda_touched_at=facts.cuda_touched_at,
                unguarded_at=facts.unguarded_at,
                in_fork=facts.in_fork,
                shared_memory_bytes=limits.shared_memory_size(),
                descriptor_limit=limits.descriptor_limit(),
                has_no_guard=facts.has_no_guard,
            )
        )
        if facts.connection_cut:
            self.journal.record(evidence.ConnectionCut())
        if facts.in_fork and self.method == NO_WORKERS and _holds_shared_memory(self.parts):
            self.journal.record(evidence.HoldsSharedMemory())
        if self.method == "forkserver":
            workers.preload_forkserver(is_main_guarded=not facts.unguarded_at)
        if self.method == NO_WORKERS:  # This run comes last, so no worker is forked beside it.
            stacks.inspect_from_a_thread()

    def new_loader(self, **changes: Any) -> Any:
        """A stock loader of the user's parts, with this run's workers and sampler."""
        return self.parts.loader(self.count, self.method, self.sampler, **changes)
