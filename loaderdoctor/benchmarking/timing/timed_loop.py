"""Times the steps that follow one loader's batches.

It runs in a session that is the user's command. The loop runs as it always does. On a GPU it is
never made to wait: marks in the GPU's queue tell afterwards when each step began and ended there.
"""

import threading
from dataclasses import dataclass, field, replace
from time import perf_counter, process_time
from typing import TYPE_CHECKING, Any, NamedTuple

from loaderdoctor.benchmarking.timing.steps import (
    FEWEST_STEPS,
    WARM_UP_STEPS,
    TimedStep,
    steady_steps,
    summarise,
)
from loaderdoctor.frameworks.pytorch import devices, loaders, training
from loaderdoctor.frameworks.pytorch.devices import Device, HostMark, Mark
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.throughput import OwnStep

if TYPE_CHECKING:
    from loaderdoctor.benchmarking.timing.own_step import StepTimer

MOST_STEPS = 45
MOST_SECONDS = 20
_ENOUGH_STEPS = 9
_SECONDS_WITHOUT_TRAINING = 120
"""A pass that has no backward pass for this long is taken for the program's real work."""
_QUEUES_TO_EMPTY = 6
"""A loop with many workers runs until it has taken this many times the batches in their queues."""


class LoopStopped(evidence.Event):
    """The command is waiting to be ended."""


class StepsTimed(LoopStopped):
    """The command's loop was timed, and has been stopped."""

    step: OwnStep
    first_wait_seconds: float
    """The wait for the epoch's first batch, which includes starting the workers."""
    batches_read: int


class SettingsRefused(LoopStopped):
    """The loader's own code chose other settings than those that it was given."""


@dataclass
class _Step:
    """What is noted while a step runs."""

    marks: list[tuple[Mark, Mark]] = field(default_factory=list)
    """For each batch, a mark at its delivery and one at the request for the next."""
    host_seconds: float = 0.0
    cpu_seconds: float = 0.0
    ended_at: float = 0.0


class _Delivered(NamedTuple):
    """The clocks and the count of backward passes at the moment that the loop got a batch."""

    mark: Mark
    host_time: float
    cpu_time: float
    backward_passes: int


def _copy_seconds(batch: Any, device: Device) -> float:
    """Time one copy of the batch to the device. It is 0 if the copy fails."""
    from loaderdoctor.frameworks.pytorch.moving import to_device

    start = device.mark()
    try:
        to_device(batch, device.torch_device)
    except Exception:  # The loop may have filled the device, or changed the batch.
        return 0.0
    end = device.mark()
    end.wait()
    return start.seconds_until(end)


class TimedLoop:
    """The steps of one loop so far, and whether they are enough.

    The loader's iterator calls `begin_epoch`, `begin_wait`, `end_wait`, `deliver` and `fail`.
    """

    def __init__(self, timer: "StepTimer", loader: Any, label: str) -> None:
        self.timer = timer
        self.label = label
        self.batch_size, self.epoch_batches = loaders.batch_size_and_count(loader)
        self.workers, self._queued = loaders.workers_and_queued_batches(loader)
        self.has_trained = False
        # A program that never trains, such as one for inference, has a step for each batch.
        self._may_never_train = (
            timer.trial.has_backward_pass is not True
            and timer.hook.trains_with(loader)
            and not training.has_optimizer()
        )
        # Or this pass only gathers statistics, before the optimizer is made.
        self._may_train_later = (
            timer.trial.has_backward_pass is None and timer.hook.mentions_training()
        )
        self._last_batch: Any = None
        self.steps: list[_Step] = []
        self.device: Device | None = None
        self.first_wait = 0.0
        self._step = _Step()
        self._delivered: _Delivered | None = None
        self._began_epoch_at = 0.0
        self._batches_in_epoch = self._batches_taken = 0
        self._origin: tuple[Mark, float] | None = None
        """The end of the first step, on the device's clock and on the host's."""

    @property
    def _has_marks_on_device(self) -> bool:
        """Whether steps are marked in the device's queue, instead of on the host's clock.

        A trial of the advice uses no mark that makes the loop wait, as that would change its pace.
        """
        return self.device is not None and not (self.device.marks_wait and self.timer.trial.label)

    def _mark(self) -> Mark:
        return self.device.mark() if self.device and self._has_marks_on_device else HostMark()

    def _end_first_step(self) -> None:
        """Find the device, which the loop has chosen by now, and wait for it to align clocks."""
        self.device = devices.in_use()
        if self.device:
            self.device.synchronize()
        mark = self._mark()
        mark.wait()
        self._origin = mark, perf_counter()

    def _is_the_programs_work(self) -> bool:
        """Whether this pass is the loop to time, and not one that only comes before training."""
        has_lasted = perf_counter() - self._began_epoch_at > _SECONDS_WITHOUT_TRAINING
        return self.has_trained or has_lasted or not self._may_train_later

    def _end_batch(self) -> None:
        """Add the last batch's times to the step under way, and end the step if it is complete.

        It is complete after a backward pass, or after each batch if the program may never train.
        """
        assert self._delivered
        delivered = self._delivered
        step = self._step
        self._delivered = None
        step.ended_at = perf_counter()
        step.host_seconds += step.ended_at - delivered.host_time
        step.cpu_seconds += process_time() - delivered.cpu_time
        step.marks.append((delivered.mark, self._mark()))
        if self.timer.backward_passes() != delivered.backward_passes:
            self.has_trained = True
        elif self.has_trained or not self._may_never_train:
            return
        if not self._is_the_programs_work():
            self.timer.standby = self
        elif not self.timer.training:
            if threading.current_thread() is not threading.main_thread():
                self.timer.refuse("a thread reads its loader ahead, which hides where a step ends")
            self.timer.training = self
        self._step = _Step()
        if self._origin:
            self.steps.append(step)
        else:
            self._end_first_step()

    def _has_run_long_enough(self) -> bool:
        if len(self.steps) < WARM_UP_STEPS + FEWEST_STEPS:
            return False
        wanted = max(MOST_STEPS, _QUEUES_TO_EMPTY * self._queued)
        is_late = perf_counter() - self.steps[WARM_UP_STEPS - 1].ended_at > MOST_SECONDS
        return is_late or (self._batches_taken >= wanted and len(self.steps) >= _ENOUGH_STEPS)

    def _timed_steps(self) -> list[TimedStep]:
        """Wait for the device, and turn each step's marks into seconds.

        Without marks on the device, the work that it had yet to do is spread over the steps.
        """
        asked_at = perf_counter()
        if self.device:
            self.device.synchronize()
        timed: list[TimedStep] = []
        if not self._origin:
            return timed
        origin, origin_at = self._origin
        last_end = 0.0
        backlog = 0.0
        if self.device and self.steps and not self._has_marks_on_device:
            backlog = (perf_counter() - asked_at) / len(self.steps)
        for step in self.steps:
            end = origin.seconds_until(step.marks[-1][1])
            ahead = max(0.0, end - (step.ended_at - origin_at)) if self.device else 0.0
            seconds = sum(start.seconds_until(done) for start, done in step.marks)
            timed.append(
                TimedStep(
                    batches=len(step.marks),
                    seconds=seconds,
                    period=end - last_end + backlog,
                    ahead_seconds=ahead,
                    host_seconds=step.host_seconds,
                    cpu_seconds=step.cpu_seconds,
                )
            )
            last_end = end
        return timed

    def result(self) -> StepsTimed | None:
        """The loop's figures, or None if it has had too few steps."""
        steps = steady_steps(self._timed_steps(), self.workers)
        if len(steps) < FEWEST_STEPS:
            return None
        step = summarise(steps, self.batch_size, on_gpu=self.device is not None)
        step = replace(step, loader=self.label, has_backward_pass=self.has_trained)
        if self.device:
            step = replace(
                step, copy_milliseconds=1000 * _copy_seconds(self._last_batch, self.device)
            )
        return StepsTimed(step, self.first_wait, self._batches_taken + self._queued)

    def begin_epoch(self, loader: Any, has_new_workers: bool) -> None:
        self._began_epoch_at = perf_counter()
        self._batches_in_epoch = 0

    def begin_wait(self) -> None:
        """Note that the loop asks for its next batch, and stop the command if enough is timed."""
        timer = self.timer
        if self._delivered:
            self._end_batch()
        if timer.training is self:
            if self._has_run_long_enough():
                timer.stop("it was stopped")
            if self._batches_in_epoch == self.epoch_batches:
                timer.stop("its epoch ended")
        timer.is_waiting = True
        timer.hook.journal().set_stage(stages.WAIT)

    def end_wait(self) -> None:
        """Note that the loop is no longer waiting for a batch."""
        self.timer.is_waiting = False

    def deliver(self, batch: Any) -> None:
        """Note that the loop has got a batch, and begins to work on it."""
        self.end_wait()
        self._batches_in_epoch += 1
        self._batches_taken += 1
        self._last_batch = batch
        if self._batches_in_epoch == 1:
            self.first_wait = perf_counter() - self._began_epoch_at
        self.timer.hook.journal().set_stage(stages.STEP)
        self._delivered = _Delivered(
            mark=self._mark(),
            host_time=perf_counter(),
            cpu_time=process_time(),
            backward_passes=self.timer.backward_passes(),
        )

    def fail(self, error: BaseException, iterator: Any) -> None:
        """Note that the iterator raised, and stop the command if its training epoch has ended."""
        self.end_wait()
        if self.timer.training is self and isinstance(error, StopIteration):
            self.timer.stop("its epoch ended")
