"""Lets a command train for a few steps, times them, and stops it.

It runs in a session that is the user's command.
"""

import atexit
import sys
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from loaderdoctor.benchmarking.timing.fetching import limit_threads
from loaderdoctor.benchmarking.timing.timed_loop import SettingsRefused, TimedLoop
from loaderdoctor.frameworks.pytorch import iterators, loaders, training
from loaderdoctor.frameworks.waits import WAITS
from loaderdoctor.model import evidence
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.points import Settings
from loaderdoctor.model.words import counted
from loaderdoctor.probe.session import CommandHook


class StepTimer:
    """Follows the loaders and backward passes of a command's process, to time its steps."""

    def __init__(self, hook: CommandHook, trial: "OwnLoop") -> None:
        self.hook = hook
        self.trial = trial
        self.training: TimedLoop | None = None
        """The loop that was found to be the training loop."""
        self.standby: TimedLoop | None = None
        """The latest pass without a backward pass. It is timed if the program never trains."""
        self._backward_passes = 0
        self._has_seen_backward = False
        self.is_waiting = False
        """Whether a loop is waiting for a batch. A loader begun meanwhile is inside that one."""
        self._loops: dict[str, TimedLoop] = {}

    def _label_of(self, loader: Any) -> str | None:
        """The loader's label, or None if it is not to be timed, as when a dataset runs it."""
        if self.is_waiting or loaders.worker_info() is not None:
            return None
        label = self.hook.label_of(loader)
        return label if self.trial.label in (None, label) else None

    def give_settings(self, loader: Any) -> None:
        """Give the trial's settings, if it has any, to a loader that is to be timed."""
        if (settings := self.trial.settings) and self._label_of(loader):
            setup = limit_threads if settings.threads_limited else None
            iterators.give_settings(loader, settings, setup)

    def waits_for(self, loader: Any) -> TimedLoop | None:
        """The `TimedLoop` that is to be told of this loader's waits, or None if it is not timed."""
        if not (label := self._label_of(loader)):
            return None
        settings = self.trial.settings
        if settings and loaders.workers_and_queued_batches(loader)[0] != settings.workers:
            self.hook.end_with(SettingsRefused())
        # An earlier pass may have only peeked at a batch, or gathered statistics.
        known = self._loops.get(label)
        if not known or not (known.has_trained or known is self.training):
            self._loops[label] = TimedLoop(self, loader, label)
        return self._loops[label]

    def start_at_unread_samples(self, iterator: Any) -> None:
        """Move a timed loader's new iterator past the batches that earlier runs have read."""
        if self.trial.first_batch and vars(iterator).get(WAITS):
            iterators.start_at_batch(iterator, self.trial.first_batch)

    def note_backward(self) -> None:
        """Note that a backward pass has begun.

        It sets a flag, since torch.compile may trace this, and would compile again for each value
        of a counter.
        """
        self._has_seen_backward = True

    def backward_passes(self) -> int:
        """The number of backward passes so far. Those between two calls count as one."""
        if self._has_seen_backward:
            self._has_seen_backward = False
            self._backward_passes += 1
        return self._backward_passes

    def refuse(self, reason: str) -> NoReturn:
        """End the command, and tell the supervisor why its step cannot be timed."""
        message = (
            f"The command's step cannot be timed, as {reason}. Give {Argument.STEP_MS} instead."
        )
        self.hook.end_with(evidence.Unusable(message))

    def stop(self, reason: str) -> NoReturn:
        """End the command, and send the supervisor the timed step.

        `reason` says why it ends now, for the message in case there were too few steps.
        """
        training_loop = self.training
        assert training_loop
        training_result = training_loop.result()
        if not training_result:
            self.refuse(f"{reason} after only {counted(len(training_loop.steps) + 1, 'step')}")
        results = [training_result]
        for loop in self._loops.values():
            if loop.has_trained and loop is not training_loop and (result := loop.result()):
                results.append(result)
        # A loop may draw from several loaders. The one that it waits for most is the one to tune.
        timed, *others = sorted(results, key=lambda result: -result.step.wait_share)
        shares = {other.step.loader: other.step.wait_share for other in others}
        self.hook.end_with(replace(timed, step=replace(timed.step, other_wait_shares=shares)))

    def stop_at_exit(self) -> None:
        """Send the steps timed so far when the command exits by itself.

        This is for a script that is set to train for fewer steps than we would let it, or for none.
        """
        has_crashed = hasattr(sys, "last_value")
        if not self.training and not has_crashed and not self.backward_passes():
            self.training = self.standby
        if self.training:
            self.stop("it ended")
        if self._loops and not has_crashed:
            self.refuse("no backward pass was seen between two of its batches")


@dataclass(frozen=True)
class OwnLoop:
    """Times the command's training loop. Its loader is given `settings`, if there are any.

    The supervisor makes it, and the session calls it to put its hooks in place.
    """

    label: str | None = None
    """The loader to time. By default, the first whose batches are trained on."""
    settings: Settings | None = None
    has_backward_pass: bool | None = None
    """Whether the loop has one. It is None until an earlier run has shown it."""
    first_batch: int = 0
    """Where in the epoch to begin, so as not to read what earlier runs left in the page cache."""

    def __call__(self, hook: CommandHook) -> None:
        timer = StepTimer(hook, self)
        iterators.watch_iterators(timer.waits_for, timer.start_at_unread_samples)
        iterators.before_each_iterator(timer.give_settings)
        training.before_training(timer.note_backward)
        training.before_replay_of_training(timer.note_backward)
        atexit.register(timer.stop_at_exit)
