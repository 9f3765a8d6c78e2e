"""Taking over a process of the command when it first iterates a loader."""

import gc
import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep
from typing import Any, NoReturn

from loaderdoctor.internals import loaders, processes, tensors
from loaderdoctor.model import evidence, secrets, stages
from loaderdoctor.objects import ownership
from loaderdoctor.probe.command.sites import Sites
from loaderdoctor.probe.runtime import litter, session, workers
from loaderdoctor.probe.runtime.journal import Journal, RunKey, get
from loaderdoctor.targets.caller import unguarded_statement
from loaderdoctor.targets.command import MOST_LOADERS, Command, unsupported
from loaderdoctor.targets.target import can_fork_caller, resolve_callable


@dataclass
class _Seen:
    number: int
    dataset: object
    """Held, so that no other dataset can get its id."""
    epochs: list[int] = field(default_factory=list)
    resets: list[int] = field(default_factory=list)


def _park(journal: Journal) -> NoReturn:
    """Exiting would run the script's handlers, which may save, and torchrun would end the rest."""
    session.finish(journal)
    while True:
        sleep(60)


class Catcher:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan: session.Plan = get(folder / session.PLAN_FILE)
        self.sites = Sites()
        self._seen: dict[object, _Seen] = {}
        self._set_epoch_calls: Counter[int] = Counter()
        self._journals: dict[int, Journal] = {}
        self._probing = False

    def _journal(self) -> Journal:
        if os.getpid() not in self._journals:
            self._journals[os.getpid()] = Journal(self.folder, RunKey(session.own_rank()))
        return self._journals[os.getpid()]

    def on_set_epoch(self, sampler: object) -> None:
        self._set_epoch_calls[id(sampler)] += not self._probing

    def _note_epoch(self, loader: Any, seen: _Seen, journal: Journal) -> None:
        from torch.utils.data import DistributedSampler

        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, DistributedSampler) and sampler.shuffle:
            seen.epochs.append(sampler.epoch)
            seen.resets.append(self._set_epoch_calls[id(sampler)])
            # One pass that follows set_epoch is fine, even after a peek at the first batch.
            passes_since_set = sum(calls > 0 for calls in seen.resets)
            advanced = len(set(seen.epochs)) > 1 or passes_since_set == 1
            journal.key = RunKey(journal.key.rank, seen.number)
            journal.record(
                evidence.SamplerEpochs(len(seen.epochs), advanced, self.sites.of(loader))
            )

    def _probe(self, loader: Any, number: int, label: str, journal: Journal) -> None:
        from loaderdoctor.targets.discovery import adjusted
        from loaderdoctor.targets.recipe import Recipe

        target = self.plan.target
        workers.watch_this_process(journal)
        recipe = adjusted(
            Recipe.of(loader, label), target.batch_size, resolve_callable(target.collate_fn)
        )
        session.perform(self.plan, {number: recipe}, journal)

    def _probe_from_a_fork(self, loader: Any, number: int, label: str, journal: Journal) -> None:
        """The script is to go on, so we must not open its lazy handles or move its files."""
        journal.beat(stages.IDLE)
        if pid := os.fork():
            os.waitpid(pid, 0)
            return
        try:
            gc.freeze()
            processes.disown_parents_resources()
            session.stand_in_for_fork(loader)
            journal = self._journal()
            self._guarded(loader, number, label, journal)
            journal.key = RunKey(journal.key.rank)
            journal.beat(stages.IDLE)
        finally:
            os._exit(0)

    def _guarded(self, loader: Any, number: int, label: str, journal: Journal) -> None:
        try:
            self._probe(loader, number, label, journal)
        except Exception as error:
            session.record_own_failure(journal, error)
            _park(journal)

    def on_epoch(self, loader: Any) -> None:
        from torch.utils.data import get_worker_info

        if self._probing or get_worker_info():
            return
        # With workers, this is what an unguarded script would meet. It must not train here.
        processes.refuse_while_starting_up()
        journal, key = self._journal(), (self.sites.of(loader), id(loader.dataset))
        is_new = key not in self._seen
        seen = self._seen.setdefault(key, _Seen(len(self._seen), loader.dataset))
        self._note_epoch(loader, seen, journal)
        if not is_new or seen.number >= MOST_LOADERS:
            return
        command = self.plan.target.source
        assert isinstance(command, Command)
        is_last = len(self._seen) == command.loaders
        session.situation.unguarded_at = unguarded_statement()
        probe = self._guarded if is_last or not can_fork_caller() else self._probe_from_a_fork
        self._probing = True
        probe(loader, seen.number, self.sites.new_label(loader), journal)
        self._probing = False
        if is_last:
            _park(journal)
        journal.key = RunKey(journal.key.rank)
        journal.beat(stages.IDLE)


def hook_torch(folder: str) -> None:
    if not (Path(folder) / session.PLAN_FILE).exists():
        return
    catcher = Catcher(Path(folder))
    secrets.remember_arguments(sys.argv)
    if package := getattr(sys.modules["__main__"], "__package__", None):
        ownership.adopt(package)
    litter.keep_ledger_in(catcher.folder)
    if not processes.is_starting_up():
        session.prepare_process(catcher.plan, catcher.folder)
    tensors.on_cuda_use(session.note_cuda_use)
    loaders.watch_loaders(catcher.sites.note, catcher.on_epoch, catcher.on_set_epoch)


def refuse_loaders_of(folder: str, module: str, class_name: str, method: str) -> None:
    def refuse(loader: object, *arguments: object, **keywords: object) -> NoReturn:
        journal = Journal(Path(folder), RunKey())
        journal.record(evidence.Unusable(unsupported(module)))
        _park(journal)

    if cls := getattr(sys.modules[module], class_name, None):
        setattr(cls, method, refuse)
