"""Queue more batches, so that the other workers go on while one is slow."""

from collections.abc import Iterator

from loaderdoctor.benchmarking.speedups.change import Change
from loaderdoctor.benchmarking.speedups.pipeline import Pipeline

CHANGES_READING = False


def propose(pipeline: Pipeline) -> Iterator[Change]:
    if pipeline.timings.is_uneven and (now := pipeline.timings.prefetch_factor) < 8:
        yield Change(
            "Queue more batches, to ride out the slow ones",
            arguments={"prefetch_factor": "8"},
            settings={"prefetch_factor": 8},
            remark=f"The queues then hold up to {8 / now:.2g} times the memory.",
        )
