"""Takes the place of torch's fetcher: reads as it does, and records instead of raising."""

from collections.abc import Iterator
from contextlib import nullcontext
from operator import getitem, itemgetter, methodcaller
from time import monotonic, perf_counter
from typing import Any

from torch.utils.data import IterableDataset

from loaderdoctor.model import evidence, stages
from loaderdoctor.model.secrets import redact
from loaderdoctor.objects.fields import digest
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.objects.indices import label
from loaderdoctor.probe.check import collating
from loaderdoctor.probe.check.connections import ConnectionWatch
from loaderdoctor.probe.check.examination import Examination
from loaderdoctor.probe.check.job import MOST_ROWS, Finish, Notes, ReadJob
from loaderdoctor.probe.check.sending import BatchWatch
from loaderdoctor.probe.check.watchers.base import Scene
from loaderdoctor.probe.runtime import workers
from loaderdoctor.probe.runtime.boundary import call_user_code, is_from_user_code, why_not_checked
from loaderdoctor.probe.runtime.journal import Journal
from loaderdoctor.targets.recipe import named_parts, reads_whole_batches, root_steps

MOST_FAILURES = 100
MOST_FAILURES_IN_FULL = 100_000
_SAMPLES_TRACED = 16
_OVERTIME_FACTOR = 2
"""After this many times the time for reading, a worker abandons the batches in its queue."""

Sample = tuple[Any, Any]
"""An index (None in a stream) and what the dataset gave for it."""


def _as_batch_of_one(dataset: Any, index: Any) -> Any:
    return dataset.__getitems__([index])[0]


class Reader:
    def __init__(
        self,
        job: ReadJob,
        journal: Journal,
        epoch: int,
        dataset: Any,
        batched: bool,
        collate_fn: Any,
        drop_last: bool,
        batch_watch: BatchWatch | None = None,
    ) -> None:
        journal.beat(stages.EXAMINE)
        self.job = job
        self.journal = journal
        self.dataset = dataset
        self.batched = batched
        self.collate_fn = collate_fn
        self.drop_last = drop_last
        self.notes = Notes(journal.worker, epoch)
        self.batch_watch = batch_watch
        parts = named_parts(dataset, collate_fn)
        self._custom_collate = "collate_fn" in parts
        roots = workers.watched_roots[:] = root_steps(parts)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._whole_batches = batched and not self._is_stream and reads_whole_batches(dataset)
        self._stream_ended = False
        self._cut_short = False
        self._failures = 0
        self._last_read_seconds = 0.0
        self._batch_times: list[tuple[float, str | None]] = []
        self._was_slow = False
        self._healthy_outline: dict[str, str] = {}
        self._started_at: float | None = None
        self._connections = ConnectionWatch(job.connections, roots, journal.record)
        self._examination = Examination(
            Scene(job, journal, self.notes, dataset, batched, roots, parts.get("collate_fn"))
        )
        journal.beat(stages.IDLE)

    def _past(self, factor: float) -> bool:
        elapsed = monotonic() - self._started_at if self._started_at else 0.0
        return elapsed > self.job.seconds * factor

    def _record_failure(self, failure: evidence.Failure) -> None:
        self._failures += 1
        if self._failures <= (MOST_FAILURES_IN_FULL if self.job.full else MOST_FAILURES):
            self.journal.record(failure)

    def _sample_failed(self, index: Any, error: Exception) -> None:
        if not is_from_user_code(error):
            raise error
        name = None if self._is_stream else label(index)
        self._record_failure(evidence.SampleFailed(describe_error(error), name, self.notes.samples))
        if len(self.notes.failed_samples) < MOST_FAILURES:
            self.notes.failed_samples.append(index)
        self._count(1)

    def _count(self, samples: int) -> None:
        self.notes.samples += samples
        self.journal.samples += samples
        self._started_at = self._started_at or monotonic()

    def _noted(self, index: Any, sample: Any) -> Sample:
        self._count(1)
        if len(self.notes.rows) < MOST_ROWS:
            self.notes.rows.append((index, row := digest(sample)))
            if self.notes.samples == 1 and None in row.values() and self.notes.epoch == 0:
                field = redact(next(path for path, value in row.items() if value is None))
                self.journal.record(
                    evidence.NotChecked(f"the contents of sample{field}, which cannot be compared")
                )
        self._examination.after_sample(self._last_read_seconds)
        return index, sample

    def _call(self, name: str | None, function: Any, *arguments: Any) -> Any:
        """Run the user's code for one read."""
        self.journal.beat(stages.SAMPLE, name)
        trace = self._connections.trace if self.notes.samples < _SAMPLES_TRACED else None
        try:
            started = perf_counter()
            with trace.recording() if trace else nullcontext():
                result = call_user_code(function, *arguments)
            self._last_read_seconds = perf_counter() - started
            self._batch_times.append((self._last_read_seconds, name))
            return result
        except Exception:
            raise
        except BaseException as error:  # torch lets these end a worker. A Rust panic is one.
            ending = f"sys.exit({error})" if isinstance(error, SystemExit) else type(error).__name__
            stack = describe_error(error).frames
            self.journal.record(
                evidence.Died(self.journal.worker, stages.SAMPLE, name, stack, ending)
            )
            raise

    def _read_each(self, indices: list[Any]) -> Iterator[Sample]:
        for index in indices:
            if self._past(_OVERTIME_FACTOR):
                self._cut_short = True
            elif (name := label(index)) in self.job.skipped:
                self._count(1)
            else:
                try:
                    if self._whole_batches:
                        sample = self._call(name, _as_batch_of_one, self.dataset, index)
                    else:
                        sample = self._call(name, getitem, self.dataset, index)
                except Exception as error:
                    self._sample_failed(index, error)
                else:
                    yield self._noted(index, sample)

    def _read_whole(self, indices: list[Any]) -> Any:
        """Through __getitems__, which need not return a list."""
        try:
            samples = self._call(
                label(indices), methodcaller("__getitems__", indices), self.dataset
            )
        except Exception as error:
            failures = self._failures
            if len(list(self._read_each(indices))) and self._failures == failures:
                self._sample_failed(indices, error)
            return None
        if type(samples) is list and len(samples) == len(indices):
            self._last_read_seconds /= len(indices)
            for index, sample in zip(indices, samples, strict=True):
                self._noted(index, sample)
        else:
            self._count(len(indices))
        return self._collate(samples, list(indices), whole=True)

    def _next_in_stream(self) -> Any:
        scene = self._examination.scene
        if scene.stream is None:
            scene.stream = iter(self.dataset)
        return next(scene.stream)

    def _read_stream(self, count: int) -> Iterator[Sample]:
        for _ in range(count):
            self._cut_short = self._cut_short or self._past(1)
            if self._stream_ended or self._cut_short:
                return
            try:
                sample = self._call(None, self._next_in_stream)
            except StopIteration:
                self._stream_ended = True
            except Exception as error:
                self._sample_failed(None, error)
                self._cut_short = True
            else:
                yield self._noted(None, sample)

    def _collate(self, samples: Any, indices: list[Any], *, whole: bool) -> Any:
        """A batch that we thinned out may fail for that reason, so only a `whole` one counts."""
        as_list = samples if type(samples) is list and self.batched else [samples]
        if len(self.notes.rows) < MOST_ROWS and not self._whole_batches:
            self._examination.tell("before_collate", as_list)
        self.journal.beat(stages.COLLATE, None if self._is_stream else label(indices))
        started = perf_counter()
        try:
            batch = call_user_code(self.collate_fn, samples)
        except Exception as error:
            if whole:
                names = [None if self._is_stream else label(index) for index in indices]
                self._record_failure(
                    collating.explain_collate(
                        describe_error(error),
                        as_list,
                        names,
                        self._healthy_outline,
                        self._custom_collate,
                    )
                )
                if len(self.notes.failed_batches) < MOST_FAILURES:
                    self.notes.failed_batches.append(indices)
            return None
        self._note_slow_batch(perf_counter() - started)
        if not self.notes.first_batch and as_list:
            self.notes.first_batch = indices
            self._healthy_outline = collating.outline(as_list[0])
        self._examination.tell("after_batch", batch, as_list, indices)
        if self.batch_watch:
            self.batch_watch.inspect(batch)
        return batch

    def _note_slow_batch(self, collating_seconds: float) -> None:
        """The timeout is not given to our loader, since our own looking would count towards it."""
        seconds = collating_seconds + sum(seconds for seconds, _ in self._batch_times)
        if 0 < self.job.timeout < seconds and not self._was_slow:
            self._was_slow = True
            slowest, name = max(self._batch_times, key=itemgetter(0), default=(0, None))
            self.journal.record(
                evidence.SlowBatch(seconds, name if slowest > seconds / 2 else None)
            )

    def _finish(self, complete: bool) -> None:
        self.notes.complete = complete and not self._cut_short
        if self.notes.epoch == 0:
            self.journal.record(
                evidence.Read(self.journal.worker, self.notes.samples, self.notes.complete)
            )
        self._examination.conclude()
        self.notes.hand_over(self.journal)

    def _fetch(self, request: Any) -> Any:
        if type(request) is Finish:
            self._finish(request.complete)
            return None
        indices = list(request) if self.batched else [request]
        if self._whole_batches and not self._past(_OVERTIME_FACTOR):
            return None if label(indices) in self.job.skipped else self._read_whole(request)
        if self._is_stream:
            read = list(self._read_stream(len(indices)))
            if not read or (self.drop_last and len(read) < len(indices) and self._stream_ended):
                self._finish(self._stream_ended)
                self.journal.beat(stages.IDLE)
                raise StopIteration
            whole = not self._cut_short
        else:
            read = list(self._read_each(indices))
            whole = len(read) == len(indices)
        if not read:
            return None
        samples = [sample for _, sample in read]
        indices = [index for index, _ in read]
        return self._collate(samples if self.batched else samples[0], indices, whole=whole)

    def fetch(self, request: Any) -> Any:
        self._batch_times.clear()
        batch = self._fetch(request)
        self.journal.beat(stages.IDLE)
        return batch


class GuardedReader:
    """A Reader records the user's exceptions. One that escapes it is ours, and torch would hand
    it to the main process as the loader's."""

    def __init__(
        self, job: ReadJob, journal: Journal, epoch: int, *settings: Any, **more: Any
    ) -> None:
        self._journal = journal
        self._is_stream = isinstance(settings[0], IterableDataset)
        self._reader: Reader | None = None
        try:
            self._reader = Reader(job, journal, epoch, *settings, **more)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._reader = None
        self._journal.record(why_not_checked("reading", error, whole_run=True))
        self._journal.beat(stages.IDLE)

    def fetch(self, request: Any) -> Any:
        if self._reader:
            try:
                return self._reader.fetch(request)
            except Exception as error:
                if not (self._is_stream and type(error) is StopIteration):
                    self._give_up(error)
        if self._is_stream:
            raise StopIteration
        return None
