"""Memory and descriptors that a reading process gains."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from loaderdoctor.model.harms import CopiedOnRead, Leaked
from loaderdoctor.objects.places import place_of
from loaderdoctor.objects.sizes import python_object_bytes
from loaderdoctor.objects.trail import Step
from loaderdoctor.objects.walk import defines, length
from loaderdoctor.probe.check import state
from loaderdoctor.probe.check.access import out_of_time
from loaderdoctor.probe.check.usage import Usage
from loaderdoctor.probe.check.watchers.base import Scene, Watcher
from loaderdoctor.probe.runtime.reaping import UNREADABLE

_SUSPICIOUS_BYTES = 1_000_000
_SUSPICIOUS_SHARE = 0.2
"""Of a descriptor for each sample."""
_ROUND_SECONDS = 0.7
_MEMORY_READS, _DESCRIPTOR_READS = 200, 16
_FEWEST_READS = 4
_SMALLEST_HOLDER = 8_000_000


class Growth(Watcher):
    looks_for = "leaks and copied memory"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._process = psutil.Process()
        self._forked = scene.in_worker and scene.journal.key.method == "fork"
        self._start: tuple[int, int, int, int] | None = None
        self._samples = self._memory = self._descriptors = self._copied = 0

    def _anonymous_bytes(self) -> int:
        """Pages of a mapped file are not the process's own."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _open_descriptors(self) -> int:
        return int((getattr(self._process, "num_fds", None) or self._process.num_handles)())  # type: ignore[attr-defined]

    def _readings(self) -> tuple[int, int, int, int]:
        private = 0
        if self._forked and psutil.LINUX:
            with suppress(*UNREADABLE):
                private = self._process.memory_full_info().uss
        return self.scene.notes.samples, self._anonymous_bytes(), self._open_descriptors(), private

    def after_sample(self, seconds: float) -> None:
        self._start = self._start or self._readings()  # The first sample pays for warming up.

    def at_epoch_end(self) -> None:
        if self._start:
            gains = [now - then for now, then in zip(self._readings(), self._start, strict=True)]
            self._samples, self._memory, self._descriptors, private = gains
            self._copied = private - max(0, self._memory)

    def _steady_gain(self, measure: Callable[[], int], reads: int, least: float) -> float:
        """Growth for each read of samples that were read before, if it goes on and on."""
        rates = []
        gc.freeze()  # The main process's garbage may hold CUDA objects, which a fork cannot free.
        for confirming in (False, True, True):
            if confirming:  # Garbage that only waits for the collector is no leak.
                gc.collect()
            before = measure()
            count = self.scene.read_again(reads, _ROUND_SECONDS)
            if confirming:
                gc.collect()
            gain = measure() - before
            if 0 < gain < least and not self.scene.is_stream and count < min(reads, _FEWEST_READS):
                self.scene.journal.record(out_of_time("whether slow growth is a leak"))
            if not count or gain < least:
                return 0
            rates.append(gain / count)
        return min(rates[1:])

    def _growing(self) -> Step | None:
        """The container that gains most when samples are read again."""
        steps = state.state_steps(self.scene.roots)
        before = {path: length(step.obj) for path, step in steps.items()}
        self.scene.read_again(_DESCRIPTOR_READS, _ROUND_SECONDS)
        gains = {
            path: (length(steps[path].obj) or 0) - size
            for path, size in before.items()
            if size is not None
        }
        path = max(gains, key=gains.__getitem__, default="")
        return state.holding_attribute(steps[path]) if gains.get(path, 0) > 0 else None

    def _look_for_leak(
        self, resource: str, measure: Callable[[], int], reads: int, least: float
    ) -> bool:
        holder = self._growing()
        if holder and Usage(self.scene.trace.codes).is_bounded(holder):
            return False
        if rate := self._steady_gain(measure, reads, least):
            self.scene.journal.record(Leaked(resource, rate, place_of(holder) if holder else None))
        return bool(rate)

    def _look_for_kept_handles(self) -> None:
        """A cache with an open file for each sample stops growing only when it has them all."""
        notes, steps = self.scene.notes, state.state_steps(self.scene.roots)
        for path, gain in state.growth(notes.state_before, notes.state_after).items():
            fits = path in steps and self._samples / 2 <= gain <= self._descriptors + 1
            if fits and not Usage(self.scene.trace.codes).is_bounded(steps[path]):
                rate = gain / notes.samples
                self.scene.journal.record(Leaked("descriptors", rate, place_of(steps[path]), False))
                return

    def _look_for_copies(self) -> None:
        def is_table(obj: Any) -> bool:
            return (length(obj) or 0) > 0 or defines(obj, "__array__")

        names = self.scene.trace.names
        steps = state.state_steps(self.scene.roots).values()
        used = (step for step in steps if step.edge[1:] in names or step.parent is None)
        sizes = [(python_object_bytes(step.obj), step) for step in used if is_table(step.obj)]
        size, step = max(sizes, key=lambda pair: pair[0], default=(0, None))
        if step and size > _SMALLEST_HOLDER:
            self.scene.journal.record(
                CopiedOnRead(place_of(step), size, self._copied, self._samples)
            )

    def examine(self) -> None:
        if self._copied > _SUSPICIOUS_BYTES:
            self._look_for_copies()
        if self._descriptors > max(1, _SUSPICIOUS_SHARE * self._samples):
            least = _SUSPICIOUS_SHARE * _DESCRIPTOR_READS
            if not self._look_for_leak(
                "descriptors", self._open_descriptors, _DESCRIPTOR_READS, least
            ):
                self._look_for_kept_handles()
        if self._memory > _SUSPICIOUS_BYTES:
            self._look_for_leak(
                "memory", self._anonymous_bytes, _MEMORY_READS, _SUSPICIOUS_BYTES / 4
            )
