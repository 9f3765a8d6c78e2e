"""The loaders that one process of a command has made, and their samplers' epochs.

It runs in a session that is the user's command.
"""

import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loaderdoctor.frameworks.adapters import dataset_of
from loaderdoctor.frameworks.pytorch import distributed
from loaderdoctor.hooking.sites import Sites
from loaderdoctor.model import evidence
from loaderdoctor.probe.command.intentions import is_run_by_library_that_sets_epochs
from loaderdoctor.process.journal import Journal, RunKey


@dataclass
class KnownLoader:
    """A loader that the command has made, and the sampler's epoch at each pass over it."""

    number: int
    label: str
    epochs: list[int] = field(default_factory=list)
    set_epoch_calls: list[int] = field(default_factory=list)
    """How often the sampler's set_epoch had been called, at each pass."""


class KnownLoaders:
    """Gives each loader a number and a label, and follows the passes over it."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._known: dict[object, KnownLoader] = {}
        self._labels: list[str] = []
        self._set_epoch_calls: Counter[int] = Counter()

    def __contains__(self, loader: Any) -> bool:
        return self._key(loader) in self._known

    def __getitem__(self, loader: Any) -> KnownLoader:
        return self._known[self._key(loader)]

    def _key(self, loader: Any) -> object:
        """What identifies a loader.

        One that is made again on one line, over one dataset, is the same loader.
        """
        return self._sites.of(loader).lines, id(dataset_of(loader))

    def register(self, loader: Any, label: str) -> KnownLoader:
        """Give a new loader its number and a unique label, kept while its dataset lives."""
        self._labels.append(label)
        count = self._labels.count(label)
        key = self._key(loader)
        number = len(self._labels) - 1
        self._known[key] = KnownLoader(number, label if count == 1 else f"{label} #{count}")
        with suppress(TypeError):  # A list takes no weak reference.
            weakref.finalize(dataset_of(loader), self._known.pop, key, None)
        return self._known[key]

    def count_set_epoch(self, sampler: object) -> None:
        self._set_epoch_calls[id(sampler)] += 1

    def note_epoch(self, loader: Any, journal: Journal) -> None:
        """Record whether the epoch of a shuffling sampler has advanced over the passes so far."""
        sampler = distributed.shuffling_sampler(loader)
        if sampler is None:
            return
        known = self[loader]
        known.epochs.append(sampler.epoch)
        known.set_epoch_calls.append(self._set_epoch_calls[id(sampler)])
        # One pass that follows set_epoch is fine, even after a peek at the first batch.
        passes_since_set = len([calls for calls in known.set_epoch_calls if calls > 0])
        advanced = len(set(known.epochs)) > 1 or passes_since_set == 1
        if len(known.epochs) == 1:  # Lightning makes its first iterator before it sets an epoch.
            advanced = advanced or is_run_by_library_that_sets_epochs()
        journal.key = RunKey(journal.key.rank, known.number)
        made_at = next(iter(self._sites.of(loader).lines), None)
        journal.record(evidence.SamplerEpochs(len(known.epochs), advanced, made_at))
