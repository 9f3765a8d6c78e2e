"""Inside a command: let it train for a few steps, time them, and stop it."""

import statistics
import threading
from time import perf_counter, process_time
from typing import Any, NamedTuple, NoReturn

from loaderdoctor.frameworks.pytorch import iterators, loaders, training
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.throughput import OwnStep
from loaderdoctor.probe.session import CommandHook

MOST_STEPS = 45
MOST_SECONDS = 20
_WARM_UP_STEPS = 5
_FEWEST_STEPS = 3
_OUTLIER = 5


class StepsTimed(evidence.Event):
    step: OwnStep


class _Gap(NamedTuple):
    """From one batch to the request for the next, and the wait for that one."""

    step: float
    wait: float
    cpu: float
    trained: bool


def _summary(gaps: list[_Gap]) -> tuple[list[_Gap], int]:
    """The gaps to average. A trainer may fetch several batches and then train on them all."""
    ends = [at + 1 for at, gap in enumerate(gaps) if gap.trained] or range(1, len(gaps) + 1)
    groups = [gaps[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    groups = groups[min(_WARM_UP_STEPS, -(-len(groups) // 3)) :]
    seconds = [sum(gap.step for gap in group) for group in groups]
    # A validation pass or a plot is no part of a step.
    usual = [
        g
        for g, own in zip(groups, seconds, strict=True)
        if own <= _OUTLIER * statistics.median(seconds)
    ]
    return [gap for group in usual for gap in group], len(usual)


class _LoaderSteps:
    def __init__(self, timer: "_StepTimer", loader: Any) -> None:
        self.timer = timer
        self.is_training = timer.hook.trains_with(loader)
        self.batch_size, self.batches = loaders.batch_size_and_count(loader)
        self.gaps: list[_Gap] = []
        self._delivered: tuple[float, float, int] | None = None
        self._asked = 0.0
        self._pending: _Gap | None = None
        self._first_at = 0.0

    def begin_epoch(self, loader: Any, has_new_workers: bool) -> None:
        self._delivered = None

    def begin_wait(self) -> None:
        timer = self.timer
        if self._delivered:
            training.wait_for_device()
            at, cpu, passes = self._delivered
            trained = timer.backward_passes > passes
            self.is_training |= trained
            self._pending = _Gap(perf_counter() - at, 0.0, process_time() - cpu, trained)
        if self.is_training and self._delivered:
            timer.training = timer.training or self
            is_late = perf_counter() - self._first_at > MOST_SECONDS
            most = min(MOST_STEPS, self.batches or MOST_STEPS)
            if len(self.gaps) + 1 >= most or (is_late and len(self.gaps) > _FEWEST_STEPS + 1):
                timer.stop("its epoch ended")
        timer.is_waiting = True
        timer.hook.journal().set_stage(stages.WAIT)
        self._asked = perf_counter()

    def end_wait(self) -> None:
        self.timer.is_waiting = False

    def deliver(self, batch: Any) -> None:
        if self._pending:
            self.gaps.append(self._pending._replace(wait=perf_counter() - self._asked))
        self._pending = None
        self.end_wait()
        if self.is_training and threading.current_thread() is not threading.main_thread():
            self.timer.refuse("a thread reads its loader ahead, which hides where a step ends")
        self.timer.hook.journal().set_stage(stages.STEP)
        self._first_at = self._first_at or perf_counter()
        self._delivered = perf_counter(), process_time(), self.timer.backward_passes

    def fail(self, error: BaseException, iterator: Any) -> None:
        self.end_wait()
        if self.timer.training is self and isinstance(error, StopIteration):
            self.timer.stop("its epoch ended")


class _StepTimer:
    def __init__(self, hook: CommandHook) -> None:
        self.hook = hook
        self.training: _LoaderSteps | None = None
        self.backward_passes = 0
        self.is_waiting = False

    def waits_for(self, loader: Any) -> _LoaderSteps | None:
        if self.is_waiting or loaders.worker_info() is not None:
            return None  # It is a loader that a dataset runs itself.
        return _LoaderSteps(self, loader)

    def count_backward(self) -> None:
        self.backward_passes += 1

    def refuse(self, reason: str) -> NoReturn:
        message = f"The command's step cannot be timed, as {reason}. Give --step-ms instead."
        self.hook.end_with(evidence.Unusable(message))

    def stop(self, reason: str) -> NoReturn:
        gaps, steps = _summary(self.training.gaps if self.training else [])
        if not self.training or steps < _FEWEST_STEPS:
            self.refuse(f"{reason} before {_FEWEST_STEPS} steps had been timed")
        step, wait, cpu, _ = (sum(one) / len(gaps) for one in zip(*gaps, strict=True))
        on_gpu, size = training.uses_device(), self.training.batch_size
        self.hook.end_with(
            StepsTimed(OwnStep(1000 * step, 1000 * wait, len(gaps), size, on_gpu, cpu / step))
        )


def follow_command(hook: CommandHook) -> None:
    timer = _StepTimer(hook)
    iterators.watch_iterators(timer.waits_for)
    training.before_backward(timer.count_backward)
