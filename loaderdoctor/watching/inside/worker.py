"""The hooks of a worker that a watched loader has started.

It runs in that worker.
"""

from time import monotonic
from typing import Any

from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.internals import processes
from loaderdoctor.watching.inside.reading import Reader, WatchTap, tap_for
from loaderdoctor.watching.notes import (
    Assignment,
)
from loaderdoctor.watching.status import (
    EPOCH,
    HAS_LEFT_LOOP,
    STAGE,
    Stage,
)


class Worker:
    """Notes how the worker starts and ends, and gives each of its epochs a tap."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._epoch = assignment.epoch - 1
        self._reader = reader = Reader(assignment.loader, in_worker=True, epoch=assignment.epoch)
        reader.status.numbers[EPOCH] = assignment.epoch
        reader.status.numbers[STAGE] = Stage.INIT
        self._is_starting = True
        loader_hooks().on_worker_exception(self._on_exception)
        processes.on_queue_error(lambda error: reader.note_error("send", error))
        processes.on_target_end(self._on_loop_end)

    def _on_loop_end(self) -> None:
        self._reader.status.numbers[HAS_LEFT_LOOP] = 1

    def _on_exception(self, error: BaseException) -> None:
        """Publish an exception of the worker's start. The tap notes those that come later."""
        if self._is_starting:
            self._reader.status.notes.worker = loader_hooks().worker_info().id
            self._reader.note_error("init", error)

    def make_fetcher(self, *settings: Any) -> WatchTap | None:
        """The tap for this worker's next epoch, or None for a loader that the dataset runs."""
        info = loader_hooks().worker_info()
        if settings[0] is not info.dataset:
            return None
        notes = self._reader.status.notes
        notes.worker = info.id
        notes.start = notes.start or (
            self._assignment.epoch,
            monotonic() - self._assignment.began_at,
        )
        self._is_starting = True
        self._epoch += 1
        tap = tap_for(self._reader, self._epoch, *settings)
        self._is_starting = False
        if self._assignment.persistent and info.id == 0 and self._epoch == self._assignment.epoch:
            from loaderdoctor.watching.inside.stale import trace_first_batch

            trace_first_batch(tap, self._assignment.loader)
        return tap
