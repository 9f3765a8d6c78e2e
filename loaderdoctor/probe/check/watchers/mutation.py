"""What reading writes to the program's own state."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

from loaderdoctor.model.harms import Mutated, Overwritten
from loaderdoctor.objects.arrays import is_array, is_shared
from loaderdoctor.objects.indices import label
from loaderdoctor.objects.kinds import kind_of
from loaderdoctor.objects.places import place_of
from loaderdoctor.objects.trail import Step, is_literal, item_edge
from loaderdoctor.objects.walk import is_a, items, walk
from loaderdoctor.probe.check import state
from loaderdoctor.probe.check.usage import Usage
from loaderdoctor.probe.check.watchers.base import Scene, Watcher

_MOST_TIMES = 256
_REREADS = 8
_PER_SAMPLE = 0.9
_FEWEST_ENTRIES = 4
_CACHE_SPEEDUP = 2
_LARGEST_SUMMED = 1 << 28


def _holds_handles(step: Step) -> bool:
    def is_handle(obj: object) -> bool:
        return kind_of(obj) not in ("object", "lambda") or type(obj).__name__ == "memmap"

    return any(is_handle(value) for _, value in items(step.obj, _FEWEST_ENTRIES))


class Mutation(Watcher):
    looks_for = "what workers write to the dataset"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._first_reads: list[float] = []
        self._steps: dict[str, Step] = {}

    def after_sample(self, seconds: float) -> None:
        if len(self._first_reads) < _MOST_TIMES:
            self._first_reads.append(seconds)

    def _record(self, step: Step, kind: str, entries: int = 0, saved: float = 0.0) -> None:
        if self.scene.in_worker:
            event = Mutated(place_of(step), kind, entries, self.scene.notes.samples, saved)
            self.scene.journal.record(event)

    def _snapshot(self, index: Any = None) -> state.Snapshot:
        """With an `index`, whole arrays are summed, and that item of each list or dict is seen."""
        self._steps = state.state_steps(self.scene.roots)
        if index is None:
            return state.snapshot(self._steps)
        for step in list(self._steps.values()) if is_literal(index) else ():
            if type(step.obj) in (list, tuple, dict):
                with suppress(LookupError, TypeError):
                    item = Step(step.obj[index], item_edge(index), step)  # type: ignore[index]
                    self._steps |= {inner.path: inner for inner in walk([item])}
        return state.snapshot(self._steps, _LARGEST_SUMMED)

    def _changed(self, before: state.Snapshot, after: state.Snapshot) -> list[Step]:
        """Generators and handles change with every read, harmlessly."""
        paths = (path for path, mark in after.items() if before.get(path, mark) != mark)
        steps = (self._steps[path] for path in paths if path in self._steps)
        return [step for step in steps if not state.is_inside_handle(step)]

    def _unrepeatable(self) -> tuple[Any, str] | None:
        """A sample, and its field, that reading it with other random numbers has changed."""
        rereader = self.scene.rereader
        for index in self.scene.indices(2):
            first, _, last = (rereader.digest(index, seed) or {} for seed in (0, 1, 0))
            if changed := [path for path, value in last.items() if first.get(path) != value]:
                return index, changed[0]
        return None

    def _look_for_cause(self, index: Any, field: str) -> None:
        """Scratch space holds the same after the same read; a cursor or spoilt data does not."""
        rereader, snapshots = self.scene.rereader, []
        for seeds in ((2,), (3, 2)):
            for seed in seeds:
                rereader.digest(index, seed)
            snapshots.append(self._snapshot(index))
        moved = self._changed(*snapshots)
        usage = Usage(self.scene.trace.codes)
        for step in moved:
            holder = state.holding_attribute(step)
            is_data = is_array(step.obj) or step.depth - holder.depth > 1
            if is_data and not usage.is_only_added_to(holder):
                self.scene.notes.keeps_state = True
                self.scene.journal.record(Overwritten(place_of(holder), "stored data", field, 1, 1))
                return
        names = self.scene.trace.names
        iterators = [
            step
            for step in self._steps.values()
            if is_a(step.obj, Iterator) and step.edge[1:] in names and kind_of(step.obj) != "file"
        ]
        cursors = [s for s in moved if type(s.obj) is not float and not usage.is_only_added_to(s)]
        for step in (cursors + iterators)[:1]:
            self.scene.notes.keeps_state = True
            self._record(state.holding_attribute(step), "cursor")

    def _seconds_saved(self) -> float:
        times = []
        for index in self.scene.indices(_REREADS):
            started = perf_counter()
            self.scene.rereader.sample(index)
            times.append(perf_counter() - started)
        first, again = statistics.median(self._first_reads), statistics.median(times)
        return first - again if first > _CACHE_SPEEDUP * again else 0.0

    def _classify(self, step: Step, entries: int, still_changing: bool, usage: Usage) -> None:
        if is_shared(step.obj) or _holds_handles(step) or usage.is_bounded(step):
            return
        if still_changing:
            if usage.is_only_added_to(step) and not step.edge.startswith("._"):
                self._record(step, "record", entries)
        elif not self.scene.is_stream:
            per_sample = entries >= max(_FEWEST_ENTRIES, _PER_SAMPLE * self._distinct())
            if (per_sample or is_array(step.obj)) and (saved := self._seconds_saved()):
                self._record(step, "cache", entries, saved)
        if entries > 0:
            self._record(step, "grown", entries)

    def _distinct(self) -> int:
        return len({label(index) for index, _ in self.scene.notes.rows})

    def examine(self) -> None:
        scene, notes = self.scene, self.scene.notes
        if not scene.is_stream and (found := self._unrepeatable()):
            self._look_for_cause(*found)
        if not scene.in_worker or notes.state_before == notes.state_after:
            return
        before = self._snapshot()
        changed = self._changed(notes.state_before, notes.state_after)
        if not changed:
            return
        usage = Usage(scene.trace.codes)  # Tracing reads a few samples again.
        scene.read_again(1, 0)
        still = {
            state.holding_attribute(step).path for step in self._changed(before, self._snapshot())
        }
        gains = state.growth(notes.state_before, notes.state_after)
        for step in {one.path: one for one in map(state.holding_attribute, changed)}.values():
            if scene.is_stream and type(step.obj) is int and not usage.is_only_added_to(step):
                self._record(step, "changed")
            elif step.edge[1:] in scene.trace.names:
                self._classify(step, gains.get(step.path, 0), step.path in still, usage)
