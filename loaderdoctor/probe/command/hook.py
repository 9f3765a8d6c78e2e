"""Takes over a process of the command when it begins to iterate its training loader.

It runs in a session that is the user's command, in each of its ranks. The command's workers have
the hooks too, but probe nothing. A loader that comes before the one at which the command stops is
probed in a copy of the session.
"""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from loaderdoctor import frameworks
from loaderdoctor.frameworks.adapters import framework_of, loader_hooks, training_hooks
from loaderdoctor.frameworks.pytorch import distributed
from loaderdoctor.hooking.naming import name_of, running_frames, variables_at
from loaderdoctor.hooking.sites import Sites, callers, is_constructing
from loaderdoctor.internals import processes
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.arguments import Argument
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.private_files.areas import STORE_FOLDER
from loaderdoctor.probe import session, workers
from loaderdoctor.probe.command.intentions import (
    running_code_mentions_training,
    training_is_ahead,
)
from loaderdoctor.probe.command.known_loaders import KnownLoader, KnownLoaders
from loaderdoctor.probe.command.own_reading import OwnReading
from loaderdoctor.process import isolation, reaping
from loaderdoctor.process.journal import Journal, RunKey, get
from loaderdoctor.targets.caller import has_no_guard, unguarded_statement
from loaderdoctor.targets.command import MOST_LOADERS, Command
from loaderdoctor.targets.roles import labels_named, role_in
from loaderdoctor.targets.target import can_fork_caller, resolve_callable

if TYPE_CHECKING:
    from loaderdoctor.frameworks.parts import LoaderParts

_STOPPED = (
    "loaders that the command makes later, as it was stopped {when}. "
    f"{Argument.ALL_LOADERS} lets it run to its end."
)


def _record_built(journal: Journal) -> None:
    """Tell the supervisor that this process has a loader, without measuring anything."""
    journal.record(evidence.Built(resident_bytes=0, grown_bytes=0, pid=os.getpid(), local_ranks=1))


def _wait_until_killed(journal: Journal) -> NoReturn:
    """Record that this process has finished, and sleep until the session is ended.

    Exiting would run the script's handlers, and torchrun would end the other ranks.

    A rank that srun started is out of the session server's reach, and so sees to its own end.
    """
    session.finish(journal)
    while (journal.folder / STORE_FOLDER).exists():
        sleep(0.5)
    reaping.kill_descendants(psutil.Process())
    os._exit(0)


class LoaderHook:
    """Follows the loaders of one process of a command, and decides where to probe and stop it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan: session.Plan = get(folder / session.PLAN_FILE)
        assert isinstance(self.plan.target.source, Command)
        self.wanted = self.plan.target.source.loaders
        """The count of loaders at which to stop the command. 1 means at its training loader."""
        self.sites = Sites()
        self._known = KnownLoaders(self.sites)
        self._journals: dict[int, Journal] = {}
        self.reading = OwnReading(folder)
        self._last_passed: Any = None
        """The latest loader that the program was let through on the way to its training loader."""

    def journal(self) -> Journal:
        """The journal of the calling process. A fork gets one of its own."""
        if os.getpid() not in self._journals:
            self._journals[os.getpid()] = Journal(self.folder, RunKey(distributed.own_rank()))
        return self._journals[os.getpid()]

    def label_of(self, loader: Any) -> str:
        """The name by which the user knows `loader`. A new loader is registered first."""
        if loader not in self._known:
            _record_built(self.journal())
            label, _ = name_of(loader, self.sites.of(loader), running_frames())
            self._known.register(loader, label)
        return self._known[loader].label

    def trains_with(self, loader: Any) -> bool:
        """Whether `loader` is the training loader, as far as can be told before its first batch."""
        return not training_is_ahead(role_in(self.label_of(loader)), running_frames())

    def mentions_training(self) -> bool:
        """Whether the user's code that is running now looks as if it trains at some point."""
        return running_code_mentions_training()

    def end_with(self, event: evidence.Event) -> NoReturn:
        """Record `event`, and stop the command here."""
        self.journal().record(event)
        _wait_until_killed(self.journal())

    def _is_chosen(self, known: KnownLoader) -> bool:
        """Whether the plan asks for this loader, by its whole label or by its name.

        Its line alone will not do, as other loaders may be made there.
        """
        wanted = self.plan.in_loader
        return wanted is not None and bool(labels_named(wanted, [known.label]))

    def _is_probing_or_in_worker(self) -> bool:
        return self.reading.probing or loader_hooks().worker_info() is not None

    def is_in_constructor(self) -> bool:
        """Whether the command's main process is inside a DataLoader's __init__.

        A loader that starts its workers as it is made would be caught before the others are.
        """
        ignored = self._is_probing_or_in_worker() or processes.is_starting_up()
        return not ignored and any(map(is_constructing, callers(sys._getframe())))

    def on_set_epoch(self, sampler: object) -> None:
        """Count a call of the sampler's set_epoch, unless a probe made it."""
        if not self.reading.probing:
            self._known.count_set_epoch(sampler)

    def _parts(
        self, loader: Any, wrapper: Any, *, for_training: bool = True, iterated: bool = True
    ) -> "LoaderParts":
        """The parts of a registered loader, with the target's batch size and collate_fn applied."""
        from loaderdoctor.frameworks.discovery import parts_of, with_usability

        target = self.plan.target
        parts = parts_of(loader, self._known[loader].label, wrapper)
        parts = replace(
            parts,
            for_training=parts.for_training and for_training,
            has_its_last_sampler=iterated,
            variables=variables_at(self.sites.of(loader)),
        )
        collate_fn = resolve_callable(target.collate_fn)
        return with_usability(parts.adjusted(target.batch_size, collate_fn))

    def _unprobed_loaders(self, journal: Journal) -> Iterator[tuple[Any, Any]]:
        """Register and yield each loader that exists and has not been probed, with its wrapper."""
        from loaderdoctor.frameworks.pytorch.trainers import coming_loaders

        frames = running_frames()
        try:
            coming = {id(upcoming.obj): upcoming for upcoming in coming_loaders(frames)}
        except Exception as error:
            coming = {}
            reason = f"the validation loader, as making it raised {describe_error(error)}."
            journal.record(evidence.NotChecked(reason))
        for loader in self.sites.existing():
            is_alike = framework_of(loader) == frameworks.in_use()
            if is_alike and loader_hooks().is_outermost(loader) and loader not in self._known:
                label, wrapper = name_of(loader, self.sites.of(loader), frames)
                if made := coming.get(id(loader)):
                    location = label.partition(" ")[0]
                    label = f"{location} {made.label}"
                    wrapper = made.wrapper
                if self._is_within_limit(self._known.register(loader, label), journal):
                    yield loader, wrapper

    def _is_within_limit(self, known: KnownLoader, journal: Journal) -> bool:
        """Whether this loader is among those that are checked.

        The first that is not is recorded.
        """
        if known.number == MOST_LOADERS:
            journal.leave_run()
            reason = f"{known.label} and later loaders, as at most {MOST_LOADERS} are checked."
            journal.record(evidence.NotChecked(reason))
        return known.number < MOST_LOADERS

    def _probe(self, all_parts: Callable[[], dict[int, "LoaderParts"]], journal: Journal) -> None:
        """Perform the plan's task in this process. A failure is recorded, and stops the command."""
        try:
            workers.watch_this_process(journal)
            session.perform(self.plan, all_parts(), journal)
        except Exception as error:
            session.record_own_failure(journal, error)
            _wait_until_killed(journal)

    def _probe_and_go_on(self, loader: Any, wrapper: Any, for_training: bool) -> None:
        """Probe a loader in a copy of the session, and then let the command go on.

        In a fork, we neither open the script's lazy handles nor move its files. Where there is no
        fork, the script must not go on from what we have read, and is started again.
        """
        number = self._known[loader].number

        def all_parts() -> dict[int, "LoaderParts"]:
            return {number: self._parts(loader, wrapper, for_training=for_training)}

        journal = self.journal()
        journal.set_stage(stages.IDLE)
        if number in self.plan.finished_loaders:
            _record_built(journal)
        elif not can_fork_caller():
            self._probe(all_parts, journal)
            journal.leave_run()
            self.end_with(evidence.StoppedOnTheWay())
        elif pid := isolation.fork():
            with suppress(ChildProcessError):  # The script may have its children reaped for it.
                os.waitpid(pid, 0)
        else:
            try:
                gc.freeze()
                processes.disown_parents_resources()
                session.stand_in_for_fork(loader)
                journal = self.journal()
                self._probe(all_parts, journal)
                journal.leave_run()
                journal.set_stage(stages.IDLE)
            finally:
                os._exit(0)
        journal.leave_run()
        journal.set_stage(stages.IDLE)

    def _probe_and_stop(self, loader: Any, wrapper: Any) -> NoReturn:
        """Probe the loaders that the task wants, in this process, and stop the command.

        `loader` is the one that the program is about to use, unless that has been probed.
        """
        journal = self.journal()
        journal.leave_run()

        def all_parts() -> dict[int, "LoaderParts"]:
            found = [] if loader is None else [(loader, self._parts(loader, wrapper))]
            is_chosen = loader is not None and self._is_chosen(self._known[loader])
            if not self.plan.task.takes_one_loader or (self.plan.in_loader and not is_chosen):
                found += [
                    (other, self._parts(other, other_wrapper, iterated=False))
                    for other, other_wrapper in self._unprobed_loaders(journal)
                ]
            if not self.plan.task.takes_one_loader:
                when = "before it trained" if self.wanted == 1 else f"at loader {self.wanted}"
                journal.record(evidence.NotChecked(_STOPPED.format(when=when)))
            return {self._known[probed].number: parts for probed, parts in found}

        self._probe(all_parts, journal)
        _wait_until_killed(journal)

    def _before_training(self) -> None:
        """Probe and stop, as the program is about to train.

        The loader that we last let through was the training loader after all.
        """
        if not self._is_probing_or_in_worker():
            self.reading.probing = True
            self._probe_and_stop(
                self._last_passed if self.plan.task.takes_one_loader else None, None
            )

    def on_epoch(self, loader: Any) -> None:
        """Note the start of a pass over `loader`. A loader that is new may be probed here."""
        if self._is_probing_or_in_worker():
            return
        # With workers, this is what an unguarded script would meet. It must not train here.
        processes.refuse_while_starting_up()
        frameworks.use(str(framework_of(loader)))
        journal = self.journal()
        if loader in self._known:
            self._known.note_epoch(loader, journal)
            return
        self.reading.probing = True
        try:
            self._on_new_loader(loader, journal)
        except Exception as error:
            session.record_own_failure(journal, error)
            _wait_until_killed(journal)
        self.reading.probing = False

    def _on_new_loader(self, loader: Any, journal: Journal) -> None:
        """Register a loader at its first pass, and stop the command there or let it through."""
        frames = running_frames()
        label, wrapper = name_of(loader, self.sites.of(loader), frames)
        known = self._known.register(loader, label)
        self._known.note_epoch(loader, journal)
        session.facts.unguarded_at = unguarded_statement()
        session.facts.has_no_guard = has_no_guard()
        if multiprocessing.parent_process():  # A rank that mp.spawn started has its method.
            processes.note_start_method_choice(processes.default_start_method())
        trains_later = training_is_ahead(role_in(label), frames) and not self._is_chosen(known)
        if self.wanted == 1 and trains_later and known.number + 1 < MOST_LOADERS:
            if self._last_passed is None:
                training_hooks().before_training(self._before_training)
            self._last_passed = loader
            journal.leave_run()
            journal.record(evidence.LoaderPassed())
        elif self.wanted in (1, known.number + 1):
            self._probe_and_stop(loader, wrapper)
        if not self.plan.task.takes_one_loader and self._is_within_limit(known, journal):
            self._probe_and_go_on(loader, wrapper, for_training=not trains_later)
