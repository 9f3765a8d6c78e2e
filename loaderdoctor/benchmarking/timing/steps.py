"""Turns the times of each step of a training loop into the loop's figures.

It runs in a session that is the user's command.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from loaderdoctor.model import averages
from loaderdoctor.model.throughput import OwnStep

WARM_UP_STEPS = 2
"""The steps that may compile the model. The time limit starts after them."""
FEWEST_STEPS = 3
_OUTLIER = 5
"""A step that takes over this many times the median is left out."""


@dataclass(frozen=True)
class TimedStep:
    """The times of one step.

    A trainer that accumulates gradients may fetch several batches for it.
    """

    batches: int
    seconds: float
    """The time from each batch to the request for the next.

    With a GPU, it is on the GPU's clock.
    """
    period: float
    """The time from the end of the step before to the end of this one."""
    ahead_seconds: float
    """The work that the GPU had yet to do when the loop asked for the next batch."""
    host_seconds: float
    cpu_seconds: float


def steady_steps(steps: Sequence[TimedStep], workers: int) -> list[TimedStep]:
    """The steps that show the loop's usual pace.

    The first third is left out, since it warms up and takes the batches that workers made in
    advance.
    """
    kept = list(steps[len(steps) // 3 :])
    if not kept:
        return []
    # A validation pass, a checkpoint or another compilation is no part of a step.
    usual = averages.median(step.seconds for step in kept)
    kept = [step for step in kept if step.seconds <= _OUTLIER * usual]
    # Workers deliver in bursts, so only a whole number of rounds gives the true pace.
    for start in range(len(kept) // 2):
        is_whole = sum(step.batches for step in kept[start:]) % max(1, workers) == 0
        if is_whole and len(kept) - start >= FEWEST_STEPS:
            return kept[start:]
    return kept


def summarise(steps: Sequence[TimedStep], batch_size: int | None, on_gpu: bool) -> OwnStep:
    """The loop's figures, as means for one batch."""
    batches = sum(step.batches for step in steps)
    seconds = sum(step.seconds for step in steps) / batches
    period = sum(step.period for step in steps) / batches
    ahead = sum(min(step.ahead_seconds, step.seconds) for step in steps) / batches
    cpu = sum(step.cpu_seconds for step in steps)
    host = sum(step.host_seconds for step in steps)
    return OwnStep(
        milliseconds=1000 * seconds,
        wait_milliseconds=1000 * max(0.0, period - seconds),
        steps=batches,
        batch_size=batch_size,
        on_gpu=on_gpu,
        cores=cpu / host,
        ahead_milliseconds=1000 * ahead,
        batches_per_step=round(batches / len(steps)),
    )
