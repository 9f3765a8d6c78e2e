"""The tap in each process that reads for a watched loader.

It runs in the watched job: in its workers, or in its main process for a loader without workers.
"""

import numbers
import operator
import os
import threading
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.model.evidence import CollateFailed
from loaderdoctor.model.secrets import redact
from loaderdoctor.objects.batches import describe_largest_array, position_of_largest
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.indices import label
from loaderdoctor.objects.links import is_literal
from loaderdoctor.probe.tap import Tap
from loaderdoctor.watching.inside import stack_thread
from loaderdoctor.watching.inside.batch_sizes import BatchSizes, harmless_size_of
from loaderdoctor.watching.inside.safety import FOLDER, harmless
from loaderdoctor.watching.notes import (
    GrowthOwner,
    LargeBatch,
    ReaderNotes,
    ReadError,
    ReadStep,
)
from loaderdoctor.watching.status import (
    ASKS_ABOUT_GROWTH,
    BATCHES,
    EPOCH,
    INDEX,
    SAMPLES,
    SHORT_INDEX,
    STAGE,
    Stage,
    StatusFile,
)

if TYPE_CHECKING:
    from loaderdoctor.watching.inside.caches import GrowthSearch
    from loaderdoctor.watching.inside.swallowing import SwallowedErrors

_KEPT = 5
_EARLIER_ERRORS_KEPT = 2
_SECONDS_UNTRACED = 60.0
"""How long a later epoch's new worker waits to trace, as each would read the source again."""
_IDLE, _SAMPLE, _COLLATE = map(float, (Stage.IDLE, Stage.SAMPLE, Stage.COLLATE))


class Reader:
    """What one process has seen of one loader. It outlives the tap of each epoch."""

    def __init__(self, loader: str, in_worker: bool, epoch: int = 0) -> None:
        notes = ReaderNotes(os.getpid(), loader, in_worker)
        notes.stack_thread = stack_thread.start(in_worker)
        self.status = StatusFile.create(FOLDER, notes)
        self.sizes = BatchSizes()
        self.slow_seconds = 0.0
        """What a sample must take to be among the slowest."""
        self._is_warm = False
        self._growth: GrowthSearch | None = None
        self._is_first_epoch = epoch == 0
        self.trace_at = 0.0 if self._is_first_epoch else perf_counter() + _SECONDS_UNTRACED
        """The time from which the next batch is traced for swallowed errors."""
        self._swallowed: SwallowedErrors | None = None

    def begin_tracing(self, is_stream: bool) -> "SwallowedErrors | None":
        """Returns what to read this batch's samples through, or None if that cannot be made."""
        self.trace_at = float("inf")
        with harmless("errors that the dataset catches"):
            from loaderdoctor.watching.inside.swallowing import SwallowedErrors

            self._swallowed = self._swallowed or SwallowedErrors(is_stream, self._is_first_epoch)
        return self._swallowed

    def end_tracing(self) -> None:
        """Publish the errors swallowed so far, and set when the next batch is traced."""
        with harmless("errors that the dataset catches"):
            assert self._swallowed
            self.trace_at = perf_counter() + self._swallowed.end_batch()
            self.status.notes.swallowed = self._swallowed.totals()
            self.status.publish()

    def note_thread(self) -> None:
        """Tell the watcher that the calling thread is the one that reads."""
        notes = self.status.notes
        notes.thread, notes.native_thread = threading.get_ident(), threading.get_native_id()
        self.status.publish()

    def look_for_growth(self, tap: "WatchTap") -> None:
        """Look for what this worker's memory grows by, and publish the answer once there is one.

        It is called between batches, for as long as the watcher asks.
        """
        from loaderdoctor.watching.inside.caches import GrowthSearch

        numbers = self.status.numbers
        owner = GrowthOwner(is_cache=False)
        with harmless("what a worker's memory grows by"):
            self._growth = self._growth or GrowthSearch(tap, numbers[SAMPLES])
            found = self._growth.owner(tap, numbers[SAMPLES])
            if not found:
                return
            owner = found
        self._growth = None
        self.status.notes.growth_owner = owner
        numbers[ASKS_ABOUT_GROWTH] = 0
        self.status.publish()

    def note_error(
        self,
        during: ReadStep,
        error: BaseException,
        index: str | None = None,
        misfit: CollateFailed | None = None,
    ) -> None:
        """Publish an exception, with its sample or with the sample that does not collate."""
        notes = self.status.notes
        epoch = int(self.status.numbers[EPOCH])
        with harmless("an error"):
            notes.errors = [
                *notes.errors[-_EARLIER_ERRORS_KEPT:],
                ReadError(during, describe_error(error), epoch, index, misfit),
            ]
            notes.error_count += 1
            self.status.publish()

    def note_slow(self, seconds: float, index: Any) -> None:
        """Publish a sample as one of the slowest, and set the time that the next must beat."""
        notes = self.status.notes
        was_warm = self._is_warm
        self._is_warm = True
        if was_warm:  # The first sample pays for imports and for opening files.
            with harmless("the slowest samples"):
                notes.slowest = sorted([*notes.slowest, (seconds, label(index))])[-_KEPT:]
                is_full = len(notes.slowest) == _KEPT
                self.slow_seconds = notes.slowest[0][0] if is_full else 0.0
                self.status.publish()

    def note_large(self, batch: Any, size: int, samples: Any, indices: Any) -> None:
        """Publish a batch that is the largest so far, with its largest sample if that is known."""
        with harmless("the sizes of batches"):
            index = None
            if type(samples) is list and type(indices) is list and len(samples) == len(indices):
                index = label(indices[position_of_largest(samples)])
            notes = self.status.notes
            notes.large = [
                *notes.large[-_KEPT:],
                LargeBatch(size, index, describe_largest_array(batch)),
            ]
            self.status.publish()


class WatchTap(Tap):
    """A tap that shows the watcher which sample is being read, and notes what goes wrong.

    Every line that runs for each sample is paid for by the whole job.
    """

    def __init__(self, reader: Reader, *settings: Any) -> None:
        self._reader = reader
        self._numbers = reader.status.numbers
        self._indices: Any = None
        self._stream: Any = None
        self._position = 0
        self._tracer: SwallowedErrors | None = None
        """Set only during a batch that is traced."""
        super().__init__(*settings)

    @property
    def dataset_iter(self) -> Any:
        """The dataset's own iterator, whose state torchdata saves, and which it may replace."""
        return self._stream

    @dataset_iter.setter
    def dataset_iter(self, stream: Any) -> None:
        self._stream = stream

    def note_thread(self) -> None:
        """Tell the watcher that the calling thread is the one that reads.

        This is for a framework that makes the fetcher in one thread, and reads in another.
        """
        self._reader.note_thread()

    def _show_index(self, index: Any) -> None:
        """Write an index of any type to the status file, as a number or else as text."""
        if isinstance(index, numbers.Integral) and int(index) >= 0:
            self._numbers[INDEX] = int(index)
        else:
            text = repr(index) if is_literal(index) else label(index)
            # The watcher redacts it, but would not know a secret that has been cut short.
            self._reader.status.set_index_text(redact(text) if len(text) > SHORT_INDEX else text)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and index >= 0:
            self._numbers[INDEX] = index
        else:
            self._show_index(index)
        started = perf_counter()
        if self._tracer:
            sample = self._tracer.read(index, partial(operator.getitem, self.dataset), index)
        else:
            sample = self.dataset[index]
        if (seconds := perf_counter() - started) > self._reader.slow_seconds:
            self._reader.note_slow(seconds, index)
        return sample

    def read_batch(self, indices: Any) -> Any:
        self._show_index(indices)
        return self.dataset.__getitems__(indices)

    def __iter__(self) -> Iterator[Any]:
        self._stream = iter(self.dataset)
        return self._weak_self

    def __next__(self) -> Any:
        self._numbers[INDEX] = self._position
        self._position += 1
        return self._tracer.read(None, next, self._stream) if self._tracer else next(self._stream)

    def _explain_collate(self, error: Exception, samples: Any) -> None:
        """Publish an error from collate_fn, with the sample that does not fit if there is one."""
        from loaderdoctor.frameworks.parts import sent_to_workers
        from loaderdoctor.objects.collating import explain_collate

        misfit = None
        with harmless("the sample that does not collate"):
            if self.batched and type(samples) is list:
                has_indices = not self.is_stream and len(samples) == len(self._indices)
                labels = [
                    label(self._indices[position]) if has_indices else None
                    for position in range(len(samples))
                ]
                custom = "collate_fn" in sent_to_workers(self.dataset, self.collate_fn)
                misfit = explain_collate(
                    describe_error(error), samples, labels, healthy={}, custom=custom
                )
        self._reader.note_error("collate", error, misfit=misfit)

    def collate(self, samples: Any) -> Any:
        """Call the user's collate_fn, and note its error, or a batch that is the largest so far."""
        self._numbers[STAGE] = _COLLATE
        try:
            batch = self.collate_fn(samples)
        except Exception as error:
            self._explain_collate(error, samples)
            raise
        size = harmless_size_of(batch)
        if self._reader.sizes.is_record(size):
            indices = self._indices if self.batched else [self._indices]
            named = None if self.is_stream else indices
            self._reader.note_large(batch, size, samples if self.batched else [samples], named)
        return batch

    def fetch(self, indices: Any) -> Any:
        """Make one batch, while keeping the stage and the counts in the status file up to date.

        Now and then the batch is traced for swallowed errors. An exception is noted and raised
        again.
        """
        numbers = self._numbers
        self._indices = indices
        numbers[STAGE] = _SAMPLE
        if perf_counter() >= self._reader.trace_at:
            self._tracer = self._reader.begin_tracing(self.is_stream)
        try:
            return self._fetcher.fetch(indices)
        except BaseException as error:
            is_the_end = self.is_stream and isinstance(error, StopIteration)
            if numbers[STAGE] == _SAMPLE and not is_the_end:
                if isinstance(error, Exception):
                    self._reader.note_error("sample", error, self._reader.status.index)
                elif not isinstance(error, KeyboardInterrupt):
                    self._reader.note_error("exit", error, self._reader.status.index)
            raise
        finally:
            numbers[STAGE] = _IDLE
            numbers[BATCHES] += 1
            numbers[SAMPLES] += len(indices) if self.batched and type(indices) is list else 1
            self._indices = None
            if self._tracer:
                self._tracer = None
                self._reader.end_tracing()
            if numbers[ASKS_ABOUT_GROWTH]:
                self._reader.look_for_growth(self)


def tap_for(reader: Reader, epoch: int, *settings: Any) -> WatchTap:
    """Make the tap for one epoch, from a fetcher's dataset, batched, collate_fn and drop_last.

    Making it calls a stream's __iter__, whose errors are the job's.
    """
    status = reader.status
    status.notes.is_stream = loader_hooks().is_stream(settings[0])
    reader.note_thread()
    status.numbers[EPOCH] = epoch
    status.numbers[STAGE] = Stage.INIT
    try:
        return WatchTap(reader, *settings)
    finally:
        status.numbers[STAGE] = _IDLE
