"""Running the watchers in one reading process, and keeping their troubles from the loader's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loaderdoctor.model import stages
from loaderdoctor.model.evidence import InternalError, NotChecked
from loaderdoctor.probe.check import state
from loaderdoctor.probe.check.access import agreed, in_time
from loaderdoctor.probe.check.twins import read_twins
from loaderdoctor.probe.check.watchers.aliasing import Aliasing
from loaderdoctor.probe.check.watchers.base import Scene, Watcher
from loaderdoctor.probe.check.watchers.batches import Batches
from loaderdoctor.probe.check.watchers.growth import Growth
from loaderdoctor.probe.check.watchers.mutation import Mutation
from loaderdoctor.probe.check.watchers.randomness import Randomness
from loaderdoctor.probe.runtime.boundary import why_not_checked

_LOST_STATE = "state that workers lack"
_SAMPLES_REREAD = 12
_REREAD_SECONDS = 1.0
_SLOWEST_TO_REREAD = 2.0
"""Seconds for a sample, past which reading some again would take too long."""


class Examination:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self._fastest = float("inf")
        self._watchers: list[Watcher] = []
        if scene.job.twins:
            return
        kinds: list[type[Watcher]] = []
        if scene.notes.epoch == 0:
            with self._looking_for(_LOST_STATE):
                scene.notes.state_before = state.snapshot(state.state_steps(scene.roots))
            kinds = [Growth, Batches, Aliasing, Mutation]
        for kind in kinds + [Randomness] * scene.in_worker:
            with self._looking_for(kind.looks_for):
                self._watchers.append(kind(scene))

    def _give_up(self, what: str, error: BaseException) -> None:
        gap = why_not_checked(what, error)
        # A sample that failed is reported already, and is bound to fail again.
        if isinstance(gap, InternalError) or not self.scene.notes.failed_samples:
            self.scene.journal.record(gap)

    @contextmanager
    def _looking_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._give_up(what, error)

    def tell(self, hook: str, *arguments: Any) -> None:
        self.scene.journal.beat(stages.EXAMINE)
        for watcher in list(self._watchers):
            try:
                getattr(watcher, hook)(*arguments)
            except (Exception, SystemExit) as error:
                self._watchers.remove(watcher)
                self._give_up(watcher.looks_for, error)

    def after_sample(self, seconds: float) -> None:
        self._fastest = min(self._fastest, seconds)
        self.tell("after_sample", seconds)

    def _note_repeatable_samples(self) -> None:
        """For the main process to compare its own with."""
        notes, rereader = self.scene.notes, self.scene.rereader
        for index in in_time(self.scene.indices(_SAMPLES_REREAD), _REREAD_SECONDS):
            first = rereader.digest(index) or {}
            notes.repeatable.append((index, same := agreed(first, rereader.digest(index))))
            if any(value is not None and path not in same for path, value in first.items()):
                notes.unrepeatable.append(index)
        if self.scene.has_own_collate and notes.first_batch:
            twice = (
                rereader.batch_digest(notes.first_batch, self.scene.collate_fn) for _ in range(2)
            )
            notes.first_batch_digest = agreed(*twice)

    def conclude(self) -> None:
        scene, notes = self.scene, self.scene.notes
        scene.journal.beat(stages.EXAMINE)
        if scene.job.twins:
            with self._looking_for(Randomness.looks_for):
                notes.rows = read_twins(scene)
            return
        if notes.epoch == 0:
            with self._looking_for(_LOST_STATE):
                notes.state_after = state.snapshot(state.state_steps(scene.roots))
        self.tell("at_epoch_end")
        if notes.worker == 0:
            notes.shared_files = {f.descriptor for f in scene.job.files if f.is_still_shared()}
        if not notes.rows:
            return
        if self._fastest > _SLOWEST_TO_REREAD:
            scene.journal.record(NotChecked("faults that raise nothing, as samples are too slow"))
            return
        self.tell("examine")
        if scene.in_worker and notes.epoch == 0 and not scene.is_stream:
            with self._looking_for(_LOST_STATE):
                self._note_repeatable_samples()
