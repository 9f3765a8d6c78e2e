"""The tap of a check, through which each sample and batch is read.

It runs in each reading process. It records what a read raises and goes on, so that one run finds
more.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from operator import getitem, itemgetter
from time import monotonic, perf_counter
from typing import Any

from loaderdoctor.checking.detectors.base import Sample
from loaderdoctor.checking.job import MOST_ROWS, EpochRecord, Finish, ReadJob, run_file
from loaderdoctor.checking.worker.examination import Examination
from loaderdoctor.checking.worker.reading import Reading
from loaderdoctor.checking.worker.sending import BatchWatch
from loaderdoctor.checking.worker.unseen_writes import (
    PROGRAM_FAILED,
    is_from_python_file_call,
    why_a_write_is_unseen,
)
from loaderdoctor.frameworks.parts import root_links, sent_to_workers
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.secrets import redact
from loaderdoctor.objects import collating
from loaderdoctor.objects.batches import size_if_batch
from loaderdoctor.objects.fields import digest
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.indices import label
from loaderdoctor.private_files import unseen_writes, writing_lines
from loaderdoctor.probe import workers
from loaderdoctor.probe.boundary import call_user_code, is_from_user_code, why_not_checked
from loaderdoctor.probe.tap import Tap
from loaderdoctor.process.journal import Journal

MOST_FAILURES = 100
MOST_FAILURES_IN_FULL = 100_000
_OVERTIME_FACTOR = 2
"""After this many times the time for reading, a worker abandons the batches in its queue."""
_LEFT_OUT = object()
"""Takes the place of a sample or a batch that failed or was skipped."""


class CheckTap(Tap):
    """Shows each sample and batch to the detectors, and records what fails."""

    def __init__(
        self,
        job: ReadJob,
        journal: Journal,
        batch_watch: BatchWatch | None,
        dataset: Any,
        batched: bool,
        collate_fn: Callable[[Any], Any],
        drop_last: bool,
    ) -> None:
        journal.set_stage(stages.EXAMINE)
        super().__init__(dataset, batched, collate_fn, drop_last)
        self.job = job
        self.journal = journal
        self._batch_watch = batch_watch
        sent = sent_to_workers(self.dataset, self.collate_fn)
        roots = root_links(sent)
        workers.watched_roots[:] = roots
        self.reading = Reading(
            job=job,
            journal=journal,
            dataset=self.dataset,
            batched=self.batched,
            is_stream=self.is_stream,
            roots=roots,
            collate_fn=sent.get("collate_fn"),
        )
        self._cut_short = self._was_slow = self._gave_up = False
        self._failures = 0
        self._failed_samples: list[Any] = []
        self._failed_batches: list[list[Any]] = []
        self._indices: list[Any] = []
        """The indices read so far for the batch at hand."""
        self._batch_times: list[tuple[float, str | None]] = []
        """The seconds and the label of each read for the batch at hand."""
        self._healthy_outline: collating.Outline = {}
        self._started_at: float | None = None
        self._last_read_at = self._longest_wait = 0.0
        # Opened now, since batches in flight may have taken every descriptor by the epoch's end.
        self._record_file = run_file(journal, f"{os.getpid()}.partial").open("wb")
        self._examination = Examination(self.reading, self._failed_samples)
        self._changes_at_start = writing_lines.change_count
        unseen_writes.failed_programs.clear()
        journal.set_stage(stages.IDLE)

    def _is_out_of_time(self) -> bool:
        """Whether reading should stop. Once it is true, the epoch counts as cut short.

        The longest wait between reads does not count, as another worker may still be starting.
        """
        now = monotonic()
        elapsed = 0.0
        if self._started_at:
            self._longest_wait = max(self._longest_wait, now - self._last_read_at)
            elapsed = now - self._started_at - self._longest_wait
        late = elapsed > self.job.seconds * (1 if self.is_stream else _OVERTIME_FACTOR)
        self._cut_short = self._cut_short or late
        return self._cut_short

    def _record_failure(
        self, failure: evidence.Failure, failed: list[Any], index_or_batch: Any
    ) -> None:
        """Record the failure and add what failed to the list `failed`, each up to a limit."""
        self._failures += 1
        if self._failures <= (MOST_FAILURES_IN_FULL if self.job.full else MOST_FAILURES):
            self.journal.record(failure)
        if len(failed) < MOST_FAILURES:
            failed.append(index_or_batch)

    def _label_of(self, index: Any) -> str | None:
        return None if self.is_stream else label(index)

    def _sample_failed(self, index: Any, error: Exception) -> None:
        """Record that a sample raised. An error of our own is raised again instead."""
        if not is_from_user_code(error):
            raise error
        failure = evidence.SampleFailed(
            describe_error(error),
            self._label_of(index),
            self.reading.samples,
            is_from_python_file_call(error),
        )
        self._record_failure(failure, self._failed_samples, index)
        self._count(1)

    def _count(self, samples: int) -> None:
        """Count samples as read. The clock starts at the first."""
        self.reading.samples += samples
        self.journal.samples += samples
        self._last_read_at = monotonic()
        self._started_at = self._started_at or self._last_read_at

    def _note_sample(self, index: Any, sample: Any, batch_size: int = 1) -> Any:
        """Count a sample, keep its digest and show it to the detectors. Returns the sample."""
        self._count(1)
        self._indices.append(index)
        is_first = self.reading.samples == 1
        if is_first and not self.batched and (size := size_if_batch(sample)):
            self.journal.record(evidence.YieldsBatches(size))
        if len(self.reading.rows) < MOST_ROWS:
            row = digest(sample)
            self.reading.rows.append((index, row))
            if is_first and None in row.values() and self.job.epoch == 0:
                field = redact(next(path for path, value in row.items() if value is None))
                self.journal.record(
                    evidence.NotChecked(f"the contents of sample{field}, which cannot be compared")
                )
        read_seconds, _ = self._batch_times[-1]
        self._examination.after_sample(Sample(index, sample, read_seconds / batch_size))
        return sample

    def _call(self, name: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run and time the user's code for one read, whose label is `name`."""
        self.journal.set_stage(stages.SAMPLE, name)
        try:
            with ExitStack() as stack:
                for context in self._examination.contexts():
                    stack.enter_context(context)
                started = perf_counter()
                result = call_user_code(function, *arguments)
                self._batch_times.append((perf_counter() - started, name))
            return result
        except Exception:
            raise
        except BaseException as error:  # torch lets these end a worker. A Rust panic is one.
            ending = f"sys.exit({error})" if isinstance(error, SystemExit) else type(error).__name__
            frames = describe_error(error).frames
            self.journal.record(
                evidence.Died(self.journal.worker, stages.SAMPLE, name, frames, redact(ending))
            )
            raise

    def _as_batch_of_one(self, dataset: Any, index: Any) -> Any:
        return dataset.__getitems__([index])[0]

    def __getitem__(self, index: Any) -> Any:
        """Read one sample. It gives _LEFT_OUT if that fails, is skipped or comes too late."""
        if self._is_out_of_time():
            return _LEFT_OUT
        if (name := label(index)) in self.job.skipped:
            self._count(1)
            return _LEFT_OUT
        try:
            read = self._as_batch_of_one if self.reads_batches else getitem
            sample = self._call(name, read, self.dataset, index)
        except Exception as error:
            self._sample_failed(index, error)
            return _LEFT_OUT
        return self._note_sample(index, sample)

    def read_batch(self, indices: Any) -> Any:
        """Read a whole batch with __getitems__, which need not return a list.

        If that raises, each sample is tried alone.
        """
        if self._is_out_of_time():
            return _LEFT_OUT
        name = label(list(indices))
        if name in self.job.skipped:
            return _LEFT_OUT
        try:
            samples = self._call(name, super().read_batch, indices)
        except Exception as error:
            worked_alone = [self[index] is not _LEFT_OUT for index in indices]
            if all(worked_alone):
                self._sample_failed(indices, error)
            return _LEFT_OUT
        if type(samples) is list and len(samples) == len(indices):
            for index, sample in zip(indices, samples, strict=True):
                self._note_sample(index, sample, len(indices))
        else:
            self._count(len(indices))
            self._indices = list(indices)
        return samples

    def _next_in_stream(self) -> Any:
        if self.reading.stream is None:
            self.reading.stream = iter(self.dataset)
        return next(self.reading.stream)

    def __iter__(self) -> Iterator[Any]:
        while not self._is_out_of_time():
            try:
                sample = self._call(None, self._next_in_stream)
            except StopIteration:
                return
            except Exception as error:
                self._sample_failed(None, error)
                self._cut_short = True
            else:
                yield self._note_sample(None, sample)

    def collate(self, samples: Any) -> Any:
        """Collate the samples that were read, and return the batch, or None if there is none.

        A batch that we thinned out may fail for that reason, so only the failure of a whole one is
        recorded.
        """
        whole = not self._cut_short
        indices = self._indices
        if samples is _LEFT_OUT or not indices:
            return None
        if self.batched and not self.reads_batches:
            whole = whole and len(samples) == len(indices)
            samples = [sample for sample in samples if sample is not _LEFT_OUT]
        as_list = samples if type(samples) is list and self.batched else [samples]
        if len(self.reading.rows) < MOST_ROWS and not self.reads_batches:
            self._examination.call_hook("before_collate", as_list)
        self.journal.set_stage(stages.COLLATE, self._label_of(indices))
        started = perf_counter()
        try:
            batch = call_user_code(self.collate_fn, samples)
        except Exception as error:
            if whole:
                names = list(map(self._label_of, indices))
                custom = self.reading.collate_fn is not None
                failure = collating.explain_collate(
                    describe_error(error), as_list, names, self._healthy_outline, custom
                )
                self._record_failure(failure, self._failed_batches, indices)
            return None
        self._note_slow_batch(perf_counter() - started)
        if not self.reading.first_batch and as_list:
            self.reading.first_batch = indices
            self._healthy_outline = collating.outline(as_list[0])
        self._examination.call_hook("after_batch", batch, as_list, indices)
        if self._batch_watch:
            self._batch_watch.inspect(batch)
        return batch

    def _note_slow_batch(self, collating_seconds: float) -> None:
        """Record the first batch that takes longer than the user's timeout.

        The timeout is not given to our loader, since our own looking would count towards it.
        """
        seconds = collating_seconds + sum(seconds for seconds, _ in self._batch_times)
        if 0 < self.job.timeout < seconds and not self._was_slow:
            self._was_slow = True
            slowest, name = max(self._batch_times, key=itemgetter(0), default=(0, None))
            self.journal.record(
                evidence.SlowBatch(seconds, name if slowest > seconds / 2 else None)
            )

    def _finish(self, complete: bool) -> None:
        """Conclude the detectors, and write this process's EpochRecord for the session."""
        reading = self.reading
        worker = self.journal.worker
        complete = complete and not self._cut_short
        if self.job.epoch == 0:
            self.journal.record(evidence.Read(worker, reading.samples, complete))
            if reason := why_a_write_is_unseen():
                self.journal.record(evidence.WriteUnseen(reason))
            if self.is_stream and unseen_writes.failed_programs and not self._failures:
                self.journal.record(evidence.NotChecked(PROGRAM_FAILED, whole_run=True))
            if worker is not None and writing_lines.change_count > self._changes_at_start:
                self.journal.record(evidence.WorkerWroteFiles())
        self._examination.conclude()
        record = EpochRecord(
            worker=worker,
            complete=complete,
            samples=reading.samples,
            rows=reading.rows,
            first_batch=reading.first_batch,
            failed_samples=self._failed_samples,
            failed_batches=self._failed_batches,
            state_before=reading.state_before,
            state_after=reading.state_after,
            events=tuple(reading.events),
        )
        with self._record_file as file:
            pickle.dump(record, file)
        os.replace(file.name, run_file(self.journal, f"{worker}-{self.job.scenario}"))

    def _fetch(self, request: Any) -> Any:
        """Fetch a batch, or finish the epoch if the request is a Finish or the stream has ended."""
        self._indices = []
        self._batch_times = []
        try:
            if type(request) is not Finish:
                return super().fetch(request)
        except StopIteration:
            request = Finish(complete=True)
        self._finish(request.complete)
        return _LEFT_OUT

    def fetch(self, request: Any) -> Any:
        """Answer the framework's request for a batch, and give up reading if our own code fails.

        An exception that gets this far is ours, and torch would pass it on as the loader's.
        """
        batch = _LEFT_OUT
        try:
            if not self._gave_up:
                batch = self._fetch(request)
        except Exception as error:
            self._gave_up = True
            self.journal.record(why_not_checked("reading", error, whole_run=True))
        self.journal.set_stage(stages.IDLE)
        if batch is _LEFT_OUT and self.is_stream:
            raise StopIteration
        return None if batch is _LEFT_OUT else batch
