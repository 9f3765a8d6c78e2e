"""Reports memory that grows with every sample, until the job is killed.

It runs in the supervisor, and `in_watched_job` in the watcher.
"""

import math

from loaderdoctor.model import averages
from loaderdoctor.model.division import EpochCounted
from loaderdoctor.model.harms import CacheGrew, Leaked
from loaderdoctor.model.words import counted, size
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, writes_to
from loaderdoctor.rules.shared.scaling import in_all_workers, samples_for_each_worker
from loaderdoctor.rules.shared.watched_jobs import SEE_CHECK, Rate, at_that_rate

_MANY_BYTES_IN_AN_EPOCH = 50_000_000
_MANY_BYTES_IN_A_SAMPLE = 50_000
LEAST_GROWTH_IN_WATCHED_JOB = 64_000_000
"""How many bytes a watched worker must gain before that is reported.

`watch` sees a worker's whole life, so it waits for growth instead of scaling it.
"""


def _entries_in_each_reader(cache: CacheGrew, samples: int) -> float:
    """How many entries a process has after reading so many different samples."""
    if cache.is_keyed_by_sample:
        return min(samples, cache.keys)
    return cache.keys * -math.expm1(-samples / cache.keys)


def _outgrown_caches(run: Run) -> Faults:
    """Yield a fault for a cache that would fill the machine within an epoch."""
    caches = run.all(CacheGrew)
    if not caches or run.all(Leaked):
        return
    cache = max(caches, key=lambda cache: cache.keys)
    rate = averages.median(cache.bytes_per_entry for cache in caches)
    epoch = run.first(EpochCounted)
    ranks = len(epoch.account.rows) if epoch else 1
    workers = run.loader.workers if run.launched.workers else 0
    readers = ranks * max(1, workers)
    samples = (run.loader.samples or 0) // max(1, workers)

    def held_after(percent: int) -> float:
        return readers * rate * _entries_in_each_reader(cache, samples * percent // 100)

    if held_after(100) <= cache.memory_limit:
        return
    percent = next(percent for percent in range(1, 101) if held_after(percent) > cache.memory_limit)
    key = "distinct sample" if cache.is_keyed_by_sample else "new key"
    who = counted(workers, "worker") if workers else "no workers"
    if ranks > 1:
        who += f" on each of {ranks} ranks"
    yield Fault(
        cache.place.path,
        f"{cache.place.path} is a cache that will outgrow this machine",
        Fix(
            f"Bound `{cache.place.attribute}`: drop its oldest entry once it has a few dozen, as "
            "`functools.lru_cache(maxsize=64)` does."
        ),
        detail=f"It keeps {size(rate)} for each {key}. With {who}, that comes to "
        f"{size(held_after(100))} in an epoch, and the limit here is {size(cache.memory_limit)}. "
        f"Memory runs out within {percent}% of the first epoch.",
        symptom="memory climbs until the job is killed.",
        source=cache.place.source,
        explains=writes_to(cache.place, run),
    )


def _leaks(run: Run) -> Faults:
    """Yield a fault for each leak of memory that is large for a sample, or over an epoch."""
    for leak in run.all(Leaked):
        epoch_bytes = leak.per_sample * (samples_for_each_worker(run) or 0)
        if leak.resource != "memory" or (
            epoch_bytes < _MANY_BYTES_IN_AN_EPOCH and leak.per_sample < _MANY_BYTES_IN_A_SAMPLE
        ):
            continue
        place = leak.place
        scaled = f" In one epoch that is {in_all_workers(epoch_bytes, run)}." if epoch_bytes else ""
        yield Fault(
            place.path if place else None,
            f"{place.path if place else 'memory'} grows with every sample",
            Fix(
                f"Stop adding to `{place.attribute}`, or bound it with deque(maxlen=...)."
                if place
                else "No Python container grows, so look for a native object that each read makes "
                "and never closes, such as a figure or a decoder."
            ),
            detail=f"Reading the same samples again and again took {size(leak.per_sample)} more "
            f"each time.{scaled}",
            symptom="memory climbs until the job is killed.",
            source=place.source if place else run.loader.reads_at,
            explains=writes_to(place, run),
        )


def detect(run: Run, case: Case) -> Faults:
    yield from _leaks(run)
    yield from _outgrown_caches(run)


def in_watched_job(rate: Rate, workers: int, free_bytes: int, is_persistent: bool) -> Fault:
    """The fault for a watched worker whose memory grows, and when memory will run out."""
    seconds_left = free_bytes / (rate.per_second * workers)
    forecast = at_that_rate("memory runs out", seconds_left, is_persistent)
    return Fault(
        None,
        "a worker's memory keeps growing",
        Fix(f"Bound whatever each read adds to, such as a list or a cache. {SEE_CHECK}"),
        detail=f"It grew by {size(rate.per_sample)} a sample, or {size(rate.per_second)} a "
        f"second, to {size(rate.amount)}. The loader has {counted(workers, 'worker')}, and "
        f"{size(free_bytes)} is free. {forecast}",
    )


RULE = Rule("memory-leak", "warning", detect)
