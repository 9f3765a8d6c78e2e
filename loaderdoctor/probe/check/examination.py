"""What a reading process does beyond the epoch, so that its samples can be compared."""

from time import monotonic
from typing import Any

from torch.utils.data import IterableDataset

from loaderdoctor.probe.check import state
from loaderdoctor.probe.check.access import Rereader, agreed, spread
from loaderdoctor.probe.check.generators import find_generators
from loaderdoctor.probe.check.job import Notes, ReadJob
from loaderdoctor.probe.runtime.journal import Journal
from loaderdoctor.targets.recipe import root_steps

SAMPLES_REREAD = 12
REREAD_SECONDS = 1.0


class Examination:
    def __init__(
        self,
        job: ReadJob,
        journal: Journal,
        notes: Notes,
        dataset: Any,
        batched: bool,
        parts: dict[str, Any],
    ) -> None:
        self.job = job
        self.journal = journal
        self.notes = notes
        self.dataset = dataset
        self.batched = batched
        self.collate_fn = parts.get("collate_fn")
        self.roots = root_steps(parts)
        self._generators = {one: one.fingerprint() for one in find_generators(self.roots)}
        notes.state_before = state.snapshot(state.state_steps(self.roots))

    def _reread(self) -> None:
        notes = self.notes
        rereader = Rereader(self.dataset, self.batched, self.roots, self.journal)
        deadline = monotonic() + REREAD_SECONDS
        for index, _ in spread(notes.rows, SAMPLES_REREAD):
            if monotonic() > deadline:
                return
            notes.repeatable.append((index, agreed(rereader.digest(index), rereader.digest(index))))
        if self.collate_fn and self.batched and notes.first_batch:
            twice = (rereader.batch_digest(notes.first_batch, self.collate_fn) for _ in range(2))
            notes.first_batch_digest = agreed(*twice)

    def conclude(self) -> None:
        notes = self.notes
        notes.state_after = state.snapshot(state.state_steps(self.roots))
        notes.drew_random_numbers = any(
            self._generators.get(generator) != generator.fingerprint()
            for generator in self._generators
        ) or len(find_generators(self.roots)) != len(self._generators)
        if notes.worker == 0:
            notes.shared_files = {f.descriptor for f in self.job.files if f.is_still_shared()}
        is_stream = isinstance(self.dataset, IterableDataset)
        if notes.worker is not None and notes.epoch == 0 and not is_stream:
            self._reread()
