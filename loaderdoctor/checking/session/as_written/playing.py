"""Iterates the user's loader as a training loop would.

It runs in a copy of the session, or in a new session where there is no fork. `may_set_epoch` runs
in the session too.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from loaderdoctor.checking.session.as_written.taps import PassingObserver
from loaderdoctor.frameworks.parts import LoaderParts, root_links
from loaderdoctor.frameworks.pytorch import as_written, loaders
from loaderdoctor.model import stages
from loaderdoctor.objects.sharing import is_proxy, reaches_other_processes
from loaderdoctor.objects.walk import walk_program
from loaderdoctor.probe import session, workers
from loaderdoctor.probe.boundary import call_user_code, samples_of
from loaderdoctor.process.journal import Journal

SHARES_MEMORY = (
    "set_epoch could write to your shared memory. Pass a function that builds the target"
)
_kept_alive: list[object] = []
"""Objects that must not be finalised before this process is killed."""


def may_set_epoch(parts: LoaderParts) -> bool:
    """Whether set_epoch can be called without changing the objects of the user's own process.

    A fork of the caller is a true copy of its objects, unless they share memory with it.
    """
    if not session.facts.has_callers_objects:
        return True
    roots = root_links(parts.sent | {"sampler": parts.indices})
    reaches_caller = is_proxy if session.facts.has_own_shared_memory else reaches_other_processes
    return not any(reaches_caller(link.obj) for link in walk_program(roots))


def set_epoch(parts: LoaderParts, epoch: int) -> None:
    """Call set_epoch on every part of the loader that has it."""
    for part in parts.all_with_set_epoch:
        with suppress(Exception):  # It may want other arguments.
            part.set_epoch(epoch)


class Playing:
    """Iterates the user's own loader.

    From its construction on, every loader of this process has `count` workers and a tap.
    """

    def __init__(self, parts: LoaderParts, journal: Journal, count: int) -> None:
        if parts.is_adjusted:
            raise as_written.CannotRun("its batch size or collate_fn was overridden")
        self.parts = parts
        self.journal = journal
        self.questions = journal.folder / f"{os.getpid()}.question"
        """The file in which to put a question for the first worker. See PassingTap."""
        self._method = journal.key.method if count else None
        self._prepared = as_written.prepare(parts.outer, count, journal.key.method)
        self.started = self._prepared.methods
        """The start method of each iterator that the loader has started so far."""
        observer = PassingObserver(self.questions)
        if self._method == "forkserver":
            workers.preload_forkserver(is_main_guarded=not session.facts.unguarded_at)
        hooks = workers.observing(observer, journal)
        _kept_alive.append(hooks)
        hooks.__enter__()  # For good, as this process is killed after its one pass.
        loaders.look_for_deaths_often()
        make_tap = observer.taps(journal, in_worker=False)

        def tap_own_dataset(dataset: Any, *settings: Any) -> object:
            return make_tap(dataset, *settings) if dataset is parts.dataset else None

        loaders.replace_fetchers(tap_own_dataset)

    def epoch(self) -> Iterator[Any]:
        """Yield the batches of one epoch. It raises CannotRun if the loader cannot be run here."""
        try:
            yield from self._batches()
        except Exception as error:
            if self._prepared.lost_its_gpu and not isinstance(error, as_written.CannotRun):
                raise as_written.CannotRun(as_written.USES_GPU) from None
            raise

    def _batches(self) -> Iterator[Any]:
        self.journal.set_stage(stages.WAIT)
        # Dropping an iterator would have torch end its workers in mid-sample.
        batches = call_user_code(iter, self.parts.outer)
        _kept_alive.append(batches)
        for batch in samples_of(batches):
            if self._method not in self.started:
                raise as_written.CannotRun("it chooses its own workers")
            self.journal.set_stage(stages.WAIT)
            yield batch
