"""What is known of one loader, and of one process that reads for it. It runs in the watcher."""

import ctypes
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from loaderdoctor.machine import limits
from loaderdoctor.model.code import Frame
from loaderdoctor.model.secrets import redact
from loaderdoctor.model.watched import Epochs, SlowSample, WatchedLoader
from loaderdoctor.process import stacks
from loaderdoctor.process.memory import own_bytes
from loaderdoctor.process.reaping import UNREADABLE, is_alive
from loaderdoctor.rules import fd_leak, memory_leak
from loaderdoctor.rules.shared.watched_jobs import Rate
from loaderdoctor.watching import status
from loaderdoctor.watching.growth import Measurement, Series
from loaderdoctor.watching.incidents import Where
from loaderdoctor.watching.interruption import can_be_signalled
from loaderdoctor.watching.notes import LargeBatch, LoaderNotes, ReaderNotes, Swallowed
from loaderdoctor.watching.status import EPOCH, Stage, StatusFile
from loaderdoctor.watching.swallowed import SwallowedTotals

_MUCH_WAITING = 0.1
_MOST_ROWS = 100
_SLOWEST = 5
_LARGE_KEPT = 64
_STACK_SECONDS = 1.0
_STACK_POLL_SECONDS = 0.1
_PASSES_TO_FILL = 2
_PAST_THE_END = 1.5
"""What still grows steadily this long after it should have been full is no cache."""


def _process(pid: int) -> psutil.Process | None:
    with suppress(*UNREADABLE):
        return psutil.Process(pid)
    return None


def unmeasurable_growth() -> Iterator[str]:
    """The leaks that this system cannot show, as sentences for what a report did not check."""
    process = psutil.Process()
    if own_bytes(process.memory_info()) is None:
        yield "memory leaks, as this system counts mapped files as a worker's own memory."
    if not hasattr(process, "num_fds"):
        yield "files that workers leave open, as this system does not count them."


def _merged(earlier: Epochs, later: Epochs) -> Epochs:
    """One row that covers the epochs of two neighbouring rows."""
    return Epochs(
        first=earlier.first,
        last=later.last,
        batches=earlier.batches + later.batches,
        wait_seconds=earlier.wait_seconds + later.wait_seconds,
        loop_seconds=earlier.loop_seconds + later.loop_seconds,
        worker_memory_bytes=max(earlier.worker_memory_bytes, later.worker_memory_bytes),
    )


class FollowedLoader:
    """What the watcher knows of one loader in one main process."""

    def __init__(self, file: StatusFile[LoaderNotes]) -> None:
        self.file = file
        self.process = _process(file.notes.pid)
        self.large: dict[int, LargeBatch] = {}
        """The largest batches that its readers have made, by size."""
        self.swallowed = SwallowedTotals()
        self.silent_seconds = 0.0
        self.progress: object = None
        self._rows: list[Epochs] = []
        self._epochs_per_row = 1
        self._epoch = 0
        """The first epoch that is in no row yet."""
        self._totals = [0.0, 0.0, 0.0]
        """The seconds waited, the seconds looped and the batches, when that epoch began."""
        self._peak_memory_by_epoch: dict[int, int] = {}
        self._slowest: dict[str, float] = {}
        self.states_while_reading: Counter[str] = Counter()
        """How often a worker was seen in each of the system's states, while it was in a sample."""
        self.restarts = 0
        self.restart_seconds = 0.0
        """How long each later epoch took to have one worker ready, added up."""
        self._last_restarted_epoch = 0

    @property
    def notes(self) -> LoaderNotes:
        return self.file.notes

    @property
    def epoch(self) -> int:
        return int(self.file.numbers[EPOCH])

    @property
    def is_waited_for(self) -> bool:
        """Whether the training loop is waiting for a batch from it now."""
        return bool(self.file.numbers[status.WAITING_SINCE])

    def note_memory(self, epoch: int, resident: int) -> None:
        """Keep `resident` if it is the most that a worker has held in this epoch."""
        epoch = max(epoch, self._epoch)
        self._peak_memory_by_epoch[epoch] = max(resident, self._peak_memory_by_epoch.get(epoch, 0))

    def take_notes_of(self, reader: ReaderNotes) -> None:
        """Merge a reader's start, slowest samples and largest batches into the loader's."""
        if reader.start and reader.start[0] > self._last_restarted_epoch:
            self._last_restarted_epoch, seconds = reader.start
            self.restarts += 1
            self.restart_seconds += seconds
        for seconds, index in reader.slowest:
            self._slowest[index] = max(seconds, self._slowest.get(index, 0))
        slowest_first = sorted(self._slowest.items(), key=lambda entry: -entry[1])
        self._slowest = dict(slowest_first[:_SLOWEST])
        self.large |= {batch.size: batch for batch in reader.large}
        self.large = dict(sorted(self.large.items())[-_LARGE_KEPT:])

    def _row_up_to(self, last: int, totals: list[float]) -> Epochs:
        """A row for the epochs that are in none yet, up to `last`, which ended with `totals`."""
        waited, looped, batches = (
            now - before for now, before in zip(totals, self._totals, strict=True)
        )
        peaks = [size for epoch, size in self._peak_memory_by_epoch.items() if epoch <= last]
        return Epochs(
            first=self._epoch,
            last=last,
            batches=int(batches),
            wait_seconds=waited,
            loop_seconds=looped,
            worker_memory_bytes=max(peaks, default=0),
        )

    def _add_row(self, row: Epochs) -> None:
        """Add to the last row while that has room, and merge the rows in pairs when too many.

        Rows so take in more and more epochs, and a long job needs no more of them.
        """
        rows = self._rows
        if rows and rows[-1].last - rows[-1].first + 1 < self._epochs_per_row:
            rows[-1] = _merged(rows[-1], row)
        else:
            rows.append(row)
        if len(rows) == _MOST_ROWS:
            rows[:] = map(_merged, rows[::2], rows[1::2])
            self._epochs_per_row *= 2

    def read_epochs(self) -> None:
        """Add the epochs that have ended since the last call to the rows of the report."""
        current = self.epoch
        for epoch in range(max(self._epoch + 1, current - status.EPOCHS_KEPT // 2), current + 1):
            start = status.first_slot_of_totals(epoch)
            totals = self.file.numbers[start : start + len(status.TOTALS)].tolist()
            self._add_row(self._row_up_to(epoch - 1, totals))
            self._epoch = epoch
            self._totals = totals
            self._peak_memory_by_epoch = {
                number: size
                for number, size in self._peak_memory_by_epoch.items()
                if number >= epoch
            }

    def summary(self) -> WatchedLoader:
        """The loader's part of the report, with the epoch that is still running."""
        notes = self.notes
        totals = [self.file.numbers[slot] for slot in status.TOTALS]
        waited, looped, batches = totals
        wait_share = waited / looped if looped else 0.0
        feeds_training = notes.for_training and not notes.is_read_ahead and batches > 1
        return WatchedLoader(
            label=notes.label,
            name=notes.name,
            rank=notes.rank,
            workers=notes.workers,
            start_method=notes.start_method,
            batches=int(batches),
            wait_share=wait_share,
            wait_seconds=waited,
            epochs=(*self._rows, self._row_up_to(max(self._epoch, self.epoch), totals)),
            slowest=tuple(
                SlowSample(f"dataset[{index}]", seconds) for index, seconds in self._slowest.items()
            ),
            for_training=notes.for_training,
            starves_training=feeds_training and wait_share > _MUCH_WAITING,
        )


class FollowedReader:
    """What the watcher knows of one process that reads samples."""

    def __init__(self, file: StatusFile[ReaderNotes], loader: FollowedLoader, now: float) -> None:
        self.file = file
        self.loader = loader
        self.process = _process(file.notes.pid)
        self.memory = Series(memory_leak.LEAST_GROWTH_IN_WATCHED_JOB)
        self.descriptors = Series(fd_leak.LEAST_GROWTH_IN_WATCHED_JOB)
        self.first_seen_at = now
        self.measured_at = -float("inf")
        self.resident_bytes = 0
        self.errors_taken = 0
        """How many of its errors the watcher has dealt with."""
        self.swallowed_taken = Swallowed()
        """Its totals when they were last added to its loader's."""
        self.silent_seconds = 0.0
        self.progress: object = None
        self.stall: object = None
        """The key of its stall's finding, while that lasts."""

    @property
    def notes(self) -> ReaderNotes:
        return self.file.notes

    @property
    def stage(self) -> Stage:
        return Stage(int(self.file.numbers[status.STAGE]))

    @property
    def epoch(self) -> int:
        return int(self.file.numbers[EPOCH])

    @property
    def samples(self) -> float:
        return float(self.file.numbers[status.SAMPLES])

    @property
    def index(self) -> str | None:
        """The index of the sample that it is reading, redacted, or None if it is in none."""
        return redact(self.file.index) if self.stage is Stage.SAMPLE else None

    @property
    def where(self) -> Where:
        return Where(self.loader.notes, self.epoch, self.notes, self.index)

    def measure(self, now: float) -> None:
        """Add the process's memory and its count of descriptors to their series."""
        self.measured_at = now
        with suppress(*UNREADABLE):
            if not self.process:
                return
            if self.stage is Stage.SAMPLE:
                self.loader.states_while_reading[self.process.status()] += 1
            memory = self.process.memory_info()
            # A worker that is exiting frees what it has leaked.
            if memory.rss and not self.file.numbers[status.HAS_LEFT_LOOP]:
                self.resident_bytes = memory.rss
                self.loader.note_memory(self.epoch, memory.rss if self.notes.in_worker else 0)
                if (own := own_bytes(memory)) is not None:
                    self.memory.add(Measurement(self.samples, now, own))
                if hasattr(self.process, "num_fds"):
                    self.descriptors.add(Measurement(self.samples, now, self.process.num_fds()))

    def descriptor_limit(self) -> int | None:
        """How many files the process may have open. Where that cannot be read, our own limit."""
        with suppress(*UNREADABLE):
            if self.process and psutil.LINUX:
                return max(0, self.process.rlimit(psutil.RLIMIT_NOFILE)[0]) or None
        return limits.descriptor_limit()

    def _await_stack(self, folder: Path) -> str | None:
        """Wait up to a second for the reading thread's stack, and return the text from there."""
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_STACK_POLL_SECONDS)
            text = stacks.written_stacks(folder, self.notes.pid)
            # faulthandler heads each stack with "Thread" or "Current thread".
            if found := re.search(rf"hread 0x0*{self.notes.thread:x} ", text):
                return text[found.start() :]
        return None

    def _signal(self, thread: int) -> bool:
        """Send the stack signal to one thread of the process, on Linux. Returns whether it went."""
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None) if psutil.LINUX else None
        if not (tgkill and self.process and is_alive(self.process)):
            return False
        return bool(tgkill(self.notes.pid, thread, int(stacks.STACK_SIGNAL or 0)) == 0)

    def _stack_of_worker(self, folder: Path) -> str | None:
        """Ask the worker's stack thread for the stacks: by a file, and then by a signal."""
        request = folder / f"{self.notes.pid}.ask"
        request.touch()
        text = self._await_stack(folder)
        request.unlink(missing_ok=True)
        # C code has the GIL, so the stacks stand still and are safe to read without it.
        if text is None and self._signal(self.notes.stack_thread):
            return self._await_stack(folder)
        return text

    def ask_for_stack(self, folder: Path) -> tuple[Frame, ...]:
        """The reading thread's stack, or nothing if it cannot be had without disturbing the job."""
        pid = self.notes.pid
        thread = self.notes.native_thread
        text = None
        with suppress(OSError):
            (folder / f"{pid}.stack").write_bytes(b"")
            if self.notes.stack_thread:
                text = self._stack_of_worker(folder)
            elif can_be_signalled(pid, thread) and self._signal(thread):
                text = self._await_stack(folder)
            (folder / f"{pid}.stack").write_bytes(b"")
        return stacks.parse_stack(text or "")

    def is_growth_harmful(self, rate: Rate, free_bytes: int) -> bool:
        """Whether the worker's steady growth in memory should be reported.

        A cache is harmless if it will be full, or its worker gone, before memory runs out. The
        worker is asked what grows. Until it has answered, nothing is reported.
        """
        owner = self.notes.growth_owner
        if not owner:
            self.file.numbers[status.ASKS_ABOUT_GROWTH] = 1
            return False
        loader = self.loader.notes
        ends: list[float] = []  # The counts of samples at which the growth should stop.
        if owner.full_at is not None:
            ends.append(owner.full_at)
        if owner.samples:
            # A worker that persists meets every sample in the end, after a few passes over them.
            share = _PASSES_TO_FILL if loader.persistent else 1 / max(1, loader.workers)
            ends.append(owner.samples * share)
        end = min(ends, default=None)
        if not owner.is_cache or end is None or self.samples > _PAST_THE_END * end:
            return True
        samples_left = min(end - self.samples, owner.samples or end)
        return rate.per_sample * samples_left * max(1, loader.workers) > free_bytes
