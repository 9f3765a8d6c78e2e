"""Hooks around a loader's iterator, for timing a training loop and trying settings in it.

They run in the session of `bench --own-step`, which is the user's command. `watch_iterators` also
runs in the watched job's main process.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from loaderdoctor.frameworks.pytorch.loaders import LOADER_MODULE, on_each_epoch, on_loader_made
from loaderdoctor.frameworks.waits import WAITS, Waits, timed_next, timed_start
from loaderdoctor.model.points import Settings


def watch_iterators(
    waits_for: Callable[[Any], Waits | None], on_made: Callable[[Any], None] | None = None
) -> None:
    """Tell the `Waits` of each loader when its epochs begin, and when it is waited for.

    `on_made` gets each iterator before it has asked for an index.
    """
    module = sys.modules[LOADER_MODULE]
    base = module._BaseDataLoaderIter
    with_workers = module._MultiProcessingDataLoaderIter

    def before_epoch(iterator: Any, loader: Any, is_new: bool) -> None:
        if is_new:
            vars(iterator)[WAITS] = waits_for(loader)
        if waits := vars(iterator).get(WAITS):
            waits.begin_epoch(loader, is_new)
            if isinstance(iterator, with_workers):  # Starting workers is waiting too.
                waits.begin_wait()

    on_each_epoch(before_epoch, on_made)
    base.__next__ = timed_next(base.__next__)
    with_workers.__init__ = timed_start(with_workers.__init__)
    with_workers._reset = timed_start(with_workers._reset)


@dataclass(frozen=True)
class _Rotated:
    """A sampler's epoch, with its first `moved` batches moved to the end."""

    sampler: Any
    moved: int

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.sampler)
        first = list(islice(batches, self.moved))
        yield from batches
        yield from first


def start_at_batch(iterator: Any, number: int) -> None:
    """Make a new iterator begin at batch `number`, and read the batches before it last.

    A stream, a sampler with no length and another library's iterator are left as they are.
    """
    sampler = iterator._index_sampler
    if type(iterator).__module__ == LOADER_MODULE:
        with suppress(TypeError, NotImplementedError, ZeroDivisionError):
            iterator._index_sampler = _Rotated(sampler, number % len(sampler))
            iterator._sampler_iter = iter(iterator._index_sampler)


def before_each_iterator(action: Callable[[Any], None]) -> None:
    """Call `action` with a loader just before it chooses between workers and none."""
    hooked: set[type] = set()

    def hook(cls: Any) -> None:
        get_iterator = cls._get_iterator

        def _get_iterator(loader: Any) -> Any:
            action(loader)
            return get_iterator(loader)

        cls._get_iterator = _get_iterator

    def hook_classes_of(loader: Any, dataset: Any) -> None:
        for cls in type(loader).__mro__:
            if "_get_iterator" in vars(cls) and cls not in hooked:
                hooked.add(cls)
                hook(cls)

    on_loader_made(hook_classes_of)


@dataclass(frozen=True)
class _SetUpFirst:
    """A worker_init_fn that calls `set_up`, and then the loader's own. It runs in a worker.

    It is a class so that a spawned worker can load it.
    """

    set_up: Callable[[], None]
    own: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        self.set_up()
        if self.own:
            self.own(worker_id)


def give_settings(loader: Any, settings: Settings, set_up: Callable[[], None] | None) -> None:
    """Give the user's loader the workers, pinning and prefetch factor of `settings`.

    `set_up` runs in each worker, before the loader's own worker_init_fn.
    """
    loader.num_workers = settings.workers
    loader.pin_memory = settings.pin_memory
    if settings.workers:
        loader.prefetch_factor = settings.prefetch_factor
    else:
        loader.timeout = 0
    if set_up and not isinstance(loader.worker_init_fn, _SetUpFirst):
        loader.worker_init_fn = _SetUpFirst(set_up, loader.worker_init_fn)
