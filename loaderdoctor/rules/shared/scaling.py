"""Scales what one worker showed to the user's epoch and worker count. It runs in the supervisor."""

from loaderdoctor.model.runs import Run
from loaderdoctor.model.words import size


def samples_for_each_worker(run: Run) -> int | None:
    """How many samples one worker reads in an epoch, or None if that is not known."""
    total = run.loader.samples or (run.samples_read if run.complete else None)
    if total is None:
        return None
    return total // max(1, run.launched.workers)


def in_all_workers(each: float, run: Run) -> str:
    """Words for so many bytes in each worker, and for their total over the workers."""
    workers = run.launched.workers
    if not workers:
        return size(each)
    whose = f"your {workers}" if workers == run.loader.workers else f"{workers} workers"
    return f"{size(each)} in each worker, {size(each * workers)} with {whose}"


def batches_in_flight(run: Run) -> int:
    """The most batches that can exist at once.

    Every queue is full whenever training is slower than loading.
    """
    most = run.launched.workers * run.loader.prefetch_factor + 1
    return min(most, run.loader.batches or most)
