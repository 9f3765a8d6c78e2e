"""Reads a job's status files, and turns what changes in them into findings.

It runs in the watcher.
"""

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from loaderdoctor.machine import limits
from loaderdoctor.model.code import Error
from loaderdoctor.model.report import Environment
from loaderdoctor.model.words import duration, size
from loaderdoctor.process.reaping import UNREADABLE, is_alive
from loaderdoctor.process.stopping import is_busy, work_done
from loaderdoctor.watching.endings import Endings
from loaderdoctor.watching.findings import Findings
from loaderdoctor.watching.followed import FollowedLoader, FollowedReader
from loaderdoctor.watching.incidents import Incidents, Memory, Where
from loaderdoctor.watching.job import Job
from loaderdoctor.watching.leaks import Leaks
from loaderdoctor.watching.notes import LoaderNotes, ProcessNotes, ReaderNotes
from loaderdoctor.watching.status import BATCHES, INDEX, STAGE, Stage, StatusFile

MOST_LOADERS = 1024
_LONGEST_STEP = 2.0
"""A longer gap between two looks means that we were paused with the job."""
_MEASURE_SECONDS = 1.0
_YOUNG_SECONDS = 10.0
"""A worker is measured at every look while it is young, as it may last only one short epoch."""
_BUSY_STEP_FACTOR = 4
"""A main process must use this many times the usual share of the CPU to count as busy."""
_KILLED = (-9, 137)
"""The exit code after SIGKILL, of a process and of the shell that started it."""


def _is_paused(process: psutil.Process | None) -> bool:
    """Whether the process is stopped by a signal or a debugger, or cannot be read."""
    with suppress(*UNREADABLE):
        return not process or process.status() in (psutil.STATUS_STOPPED, "tracing-stop")
    return True


class Watcher:
    """Looks at a job's status files from outside it, and keeps the findings up to date."""

    def __init__(self, folder: Path, job: Job, incidents: Incidents, stall: float) -> None:
        self.folder = folder
        self._job = job
        self._incidents = incidents
        self._stall_seconds = stall
        self.findings = Findings()
        self.loaders: dict[str, FollowedLoader] = {}
        self.gaps: dict[str, None] = {}
        """What could not be watched, as an ordered set of sentences."""
        self.environment: Environment | None = None
        self.uncaught: Error | None = None
        """The first exception that was seen to end one of the job's processes."""
        self._batches_if_ended: dict[str, float] | None = None
        """Once the job is asked to end: the most that each loader could still deliver."""
        self._readers: dict[str, FollowedReader] = {}
        self._processes: dict[str, StatusFile[ProcessNotes]] = {}
        self._endings = Endings(folder, job, incidents, self.findings)
        self._leaks = Leaks(incidents, self.findings)
        self._work: dict[str, tuple[float, int]] = {}
        """For each loader, the latest `work_done` of its main process."""
        self._memory_readings = deque([self._read_memory()], maxlen=3)
        self._memory_read_at = self._looked_at = monotonic()
        self._clock = 0.0
        """Seconds for which we were running."""

    @staticmethod
    def _read_memory() -> Memory:
        """The machine's free memory and its use of shared memory, now."""
        capacity = limits.shared_memory_size()
        used = shutil.disk_usage(limits.SHARED_MEMORY).used if capacity else 0
        return Memory(
            resident=0, free=limits.available_memory(), shared_used=used, shared_size=capacity
        )

    def _open(self, name: str) -> None:
        """Begin to follow a status file, as that of a process, a loader or a reader."""
        file: StatusFile[Any] = StatusFile(self.folder / f"{name}.status")
        if not file.refresh():
            return
        if isinstance(file.notes, ProcessNotes):
            self._processes[name] = file
        elif isinstance(file.notes, LoaderNotes) and len(self.loaders) < MOST_LOADERS:
            self.loaders[name] = FollowedLoader(file)
        elif isinstance(file.notes, ReaderNotes) and file.notes.loader in self.loaders:
            reader = FollowedReader(file, self.loaders[file.notes.loader], self._clock)
            self._readers[name] = reader
            self._take_notes(reader)

    def _open_new_files(self) -> None:
        for name, suffix in map(os.path.splitext, os.listdir(self.folder)):
            known = name in self.loaders or name in self._readers or name in self._processes
            if suffix == ".status" and not known:
                with suppress(OSError, ValueError):  # It is still being made.
                    self._open(name)

    def _count_swallowed(self, reader: FollowedReader) -> None:
        """Add the errors that a reader has swallowed to its loader's, and update the findings."""
        loader = reader.loader
        loader.swallowed.add(reader.swallowed_taken, reader.notes.swallowed)
        reader.swallowed_taken = reader.notes.swallowed
        for caught, traced in loader.swallowed.by_clause():
            finding = self._incidents.swallows(loader.notes, caught, traced)
            self.findings.put(("swallowed", loader.notes.label, caught.handler), finding)

    def _take_notes(self, reader: FollowedReader) -> None:
        """Take in a reader's changed notes, and make a finding of each new error."""
        notes = reader.notes
        self._count_swallowed(reader)
        reader.loader.take_notes_of(notes)
        new_errors = notes.error_count - reader.errors_taken
        reader.errors_taken = notes.error_count
        if not new_errors:
            return
        for raised in notes.errors[-new_errors:]:
            # While a job is being ended, its sockets and files go away under the workers.
            if raised.during == "exit" or self._job.was_asked_to_end:
                continue
            if raised.during == "send" and _is_shutdown(raised.error.type):
                continue
            where = Where(reader.loader.notes, raised.epoch, notes, raised.index)
            self.findings.add(self._incidents.raised(where, raised))

    def _follow_stall(self, reader: FollowedReader, step: float) -> None:
        """Report a reader that makes no progress while the loop waits, and later that it went on.

        `step` is the seconds since the last look.
        """
        numbers = reader.file.numbers
        progress = numbers[STAGE], numbers[INDEX], numbers[BATCHES]
        if progress != reader.progress or reader.stage is Stage.IDLE:
            if reader.stall:
                symptom = f"a pause in training. It ended after {duration(reader.silent_seconds)}."
                self.findings.set_symptom(reader.stall, symptom)
                self.findings.changed = True
            reader.progress = progress
            reader.silent_seconds = 0.0
            reader.stall = None
        elif not _is_paused(reader.process):
            reader.silent_seconds += step
            is_late = reader.silent_seconds > self._stall_seconds and reader.loader.is_waited_for
            if is_late and not reader.stall:
                where = reader.where
                stage = reader.stage
                stack = reader.ask_for_stack(self.folder)
                reader.stall = self.findings.add(self._incidents.stalled(where, stage, stack))
            symptom = f"a hang. It had not returned after {duration(reader.silent_seconds)}."
            self.findings.set_symptom(reader.stall, symptom)

    def _retire(self, name: str) -> None:
        """Stop following a reader that has ended, and keep what would explain a crash."""
        reader = self._readers.pop(name)
        if reader.file.refresh():
            self._take_notes(reader)
        if reader.stage is Stage.IDLE:  # Its stall may have ended since the last look.
            self._follow_stall(reader, 0.0)
        self._endings.remember(reader, min(self._memory_readings, key=lambda reading: reading.free))
        reader.file.remove()
        pid = reader.notes.pid
        if all(other.notes.pid != pid for other in self._readers.values()):
            (self.folder / f"{pid}.stack").unlink(missing_ok=True)

    def _follow_reader(self, name: str, reader: FollowedReader, step: float) -> None:
        """Look once at a reader: whether it has ended, raised, stalled or grown."""
        if not (reader.process and is_alive(reader.process)):
            self._retire(name)
            return
        if reader.file.refresh():
            self._take_notes(reader)
        self._follow_stall(reader, step)
        is_young = self._clock - reader.first_seen_at < _YOUNG_SECONDS
        if is_young or self._clock - reader.measured_at > _MEASURE_SECONDS:
            reader.measure(self._clock)
            if reader.notes.in_worker:  # The main process's memory is mostly the model's.
                self._leaks.follow(reader, self._memory_readings[-1].free)

    def _follow_wait(self, name: str, loader: FollowedLoader, step: float) -> None:
        """Report a long wait of the training loop that no sample explains.

        The wait does not count while the CPU is in use, as it is by workers that are importing.
        """
        readers = [reader for reader in self._readers.values() if reader.loader is loader]
        progress = loader.file.numbers[BATCHES], [reader.progress for reader in readers]
        is_reading = any(reader.stage is not Stage.IDLE for reader in readers)
        if is_reading or progress != loader.progress or not loader.is_waited_for:
            loader.progress = progress
            loader.silent_seconds = 0.0
        elif loader.process and is_alive(loader.process) and not _is_paused(loader.process):
            work = work_done(loader.process)
            before = self._work.get(name, (0.0, 0))
            self._work[name] = work
            was_late = loader.silent_seconds > self._stall_seconds
            is_working = is_busy(before, work, _BUSY_STEP_FACTOR * step)
            if is_working or any(_is_paused(reader.process) for reader in readers):
                loader.silent_seconds = 0.0
            else:
                loader.silent_seconds += step
            is_explained = self.findings.has_error_in(loader.notes.label, "worker-hang")
            if loader.silent_seconds > self._stall_seconds and not (was_late or is_explained):
                where = Where(loader.notes, loader.epoch)
                self.findings.add(self._incidents.stalled(where, Stage.IDLE, stack=()))

    def _follow_loader(self, name: str, loader: FollowedLoader, step: float) -> None:
        """Look once at a loader: its epochs, a stale value, and the loop's wait for it."""
        loader.file.refresh()
        loader.read_epochs()
        notes = loader.notes
        if notes.stale:
            epoch, place = notes.stale
            self.findings.put(
                ("stale", notes.label), self._incidents.stale(Where(notes, epoch), place)
            )
        self._follow_wait(name, loader, step)

    def _follow_orders(self) -> None:
        """Report each training loader whose sampler repeats its order, and withdraw the others.

        Ranks share a loader's label, and one that sets its epoch does not excuse another.
        """
        all_notes = [loader.notes for loader in self.loaders.values()]
        unset = [notes for notes in all_notes if notes.same_order_epochs > 1 and notes.for_training]
        for label in {notes.label for notes in all_notes} - {notes.label for notes in unset}:
            self.findings.put(("order", label), None)
        for notes in unset:
            finding = self._incidents.epoch_not_set(Where(notes, epoch=0))
            self.findings.put(("order", notes.label), finding)

    def _follow_request_to_end(self) -> None:
        """Forget that the job was asked to end, if it turns out to go on.

        A job that delivers more batches than were queued has caught the signal, and goes on.
        """
        if not self._job.was_asked_to_end:
            return
        delivered = {name: loader.file.numbers[BATCHES] for name, loader in self.loaders.items()}
        if self._batches_if_ended is None:
            self._batches_if_ended = {
                name: delivered[name] + loader.notes.queued_batches + 1
                for name, loader in self.loaders.items()
            }
        elif any(count > self._batches_if_ended.get(name, 0) for name, count in delivered.items()):
            self._job.was_asked_to_end = False
            self._batches_if_ended = None

    def _follow_processes(self) -> None:
        """Take in each process's notes, and report the readers now known to have crashed."""
        for file in self._processes.values():
            file.refresh()
            self.gaps |= dict.fromkeys(file.notes.gaps)
            self.environment = self.environment or file.notes.environment
            self.uncaught = self.uncaught or file.notes.uncaught
            for pid, code in file.notes.exit_codes.items():
                self._endings.explain(pid, code)
        self._endings.explain_those_with_stacks()

    def look(self) -> None:
        """Read all the status files once, and bring the findings up to date."""
        now = monotonic()
        step = min(now - self._looked_at, _LONGEST_STEP)
        self._looked_at = now
        self._clock += step
        self._open_new_files()
        self._follow_request_to_end()
        for name, reader in list(self._readers.items()):
            self._follow_reader(name, reader, step)
        for name, loader in self.loaders.items():
            self._follow_loader(name, loader, step)
        self._follow_orders()
        self._follow_processes()
        if now - self._memory_read_at > _MEASURE_SECONDS:
            self._memory_readings.append(self._read_memory())
            self._memory_read_at = now

    def conclude(self, code: int) -> None:
        """Take a last look once the job has ended with `code`, and say why if it failed."""
        self.look()
        self.look()  # A reader's file may have been listed before its loader's.
        if not code or self._job.was_asked_to_end:
            return
        mains = {loader.notes.pid for loader in self.loaders.values()}
        # In a Windows venv the job's first process only starts Python, and passes its code on.
        main = mains.pop() if psutil.WINDOWS and len(mains) == 1 else self._job.pid
        self._endings.explain(main, code)
        for loader in self.loaders.values():
            notes = loader.notes
            if self.findings.has_error_in(notes.label, "worker-hang", "stale-workers"):
                continue
            if notes.error:
                epoch, error = notes.error
                self.findings.add(self._endings.finding_for_error(Where(notes, epoch), error))
            elif outlier := notes.outlier:
                where = Where(notes, outlier.epoch)
                batch = loader.large.get(outlier.size)
                self.findings.add(self._incidents.outlier(where, outlier, batch))
        if code in _KILLED and self.loaders and not self.findings.all():
            self.gaps[self._why_killed()] = None

    def _why_killed(self) -> str:
        """The sentence for a job that got SIGKILL, when no finding explains that."""
        free = min(reading.free for reading in self._memory_readings)
        return (
            "why the job was killed. The system sends SIGKILL when memory runs out, and a "
            f"scheduler when time is up. Just before, {size(free)} of memory was free."
        )


def _is_shutdown(error_type: str) -> bool:
    """Whether the error is one that a queue raises when the other end has gone."""
    return error_type in ("BrokenPipeError", "ConnectionResetError", "EOFError")
