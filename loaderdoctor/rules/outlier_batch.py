"""Reports a rare batch that is many times the usual size, and may exhaust the GPU's memory.

It runs in the supervisor, and `in_watched_job` in the watcher. The watched job reads its two public
thresholds.
"""

from loaderdoctor.model import averages
from loaderdoctor.model.harms import BatchSizes
from loaderdoctor.model.words import size
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, sample_path

_MANY_TIMES = 10
_RARE_SHARE = 0.05
FEWEST_BATCHES = 8
_SMALLEST_OUTLIER_BYTES = 100_000
MANY_TIMES_IN_WATCHED_JOB = 4
"""How many times the usual size makes an outlier in a watched job.

This is lower, since `watch` reports a large batch only if the job has then ended on it.
"""
_FIX = Fix("Truncate or filter out the largest samples, or batch by total size, not by count.")


def detect(run: Run, case: Case) -> Faults:
    """Yield one fault if a few batches are far larger than the median."""
    events = run.all(BatchSizes)
    sizes = [batch_bytes for event in events for batch_bytes in event.sizes]
    if len(sizes) < FEWEST_BATCHES:
        return
    usual = averages.median(sizes)
    if not usual:
        return
    threshold = max(_SMALLEST_OUTLIER_BYTES, _MANY_TIMES * usual)
    large = [batch_bytes for batch_bytes in sizes if batch_bytes >= threshold]
    if 0 < len(large) <= max(2, _RARE_SHARE * len(sizes)):
        worst = max(events, key=lambda event: max(event.sizes))
        path = sample_path(worst.largest_sample)
        subject = f"a batch with {path}" if worst.largest_sample else "a batch"
        yield Fault(
            path,
            f"{subject} is {max(large) / usual:.0f} times the usual size",
            _FIX,
            detail=f"It is {size(max(large))} against a median of {size(usual)} over "
            f"{len(sizes):,} batches; {worst.largest_shapes}.",
            symptom='"CUDA out of memory", partway through an epoch.',
            source=run.loader.reads_at,
            key="outlier",
        )


def in_watched_job(path: str | None, number: int, largest: int, usual: int, shapes: str) -> Fault:
    """The fault for a job that ended on batch `number`, which held the sample at `path`."""
    held = f" with {path}" if path else ""
    detail = (
        f"Batch {number:,} was {size(largest)}, the largest so far, against a usual {size(usual)}"
    )
    return Fault(
        path,
        f"the job ended on a batch{held}, {largest / max(1, usual):.0f} times the usual size",
        _FIX,
        detail=f"{detail}; {shapes}." if shapes else f"{detail}.",
    )


RULE = Rule("outlier-batch", "warning", detect, errors=("CUDA out of memory",))
