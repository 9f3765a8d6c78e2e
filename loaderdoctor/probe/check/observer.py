"""Putting a Reader into each worker. This is unpickled before a spawned one may import torch."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from loaderdoctor.probe.check.job import ReadJob
from loaderdoctor.probe.runtime.journal import Journal
from loaderdoctor.probe.runtime.workers import fetch_with


@dataclass(frozen=True)
class ReadObserver:
    job: ReadJob

    def observe(self, journal: Journal) -> None:
        from loaderdoctor.probe.check.reader import GuardedReader
        from loaderdoctor.probe.check.sending import BatchWatch

        make = partial(GuardedReader, self.job, journal, batch_watch=BatchWatch(journal))
        epochs = count(self.job.epoch)  # A persistent worker gets a new fetcher for each.

        def make_reader(*settings: Any) -> GuardedReader:
            return make(next(epochs), *settings)

        fetch_with(make_reader, journal)
