"""Hooks around a loader's iterator, for timing how long the training loop waits."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

from loaderdoctor.frameworks.pytorch.loaders import LOADER_MODULE

_WAITS = "_loaderdoctor_waits"


class Waits(Protocol):
    def begin_epoch(self, loader: Any, has_new_workers: bool) -> None: ...

    def begin_wait(self) -> None: ...

    def end_wait(self) -> None: ...

    def deliver(self, batch: Any) -> None: ...

    def fail(self, error: BaseException, iterator: Any) -> None: ...


def _timed_start(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(iterator: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            method(iterator, *arguments, **keywords)
        except BaseException as error:
            if waits := vars(iterator).get(_WAITS):
                waits.fail(error, iterator)
            raise
        if waits := vars(iterator).get(_WAITS):
            waits.end_wait()

    return call


def watch_iterators(waits_for: Callable[[Any], Waits | None]) -> None:
    """Subclasses replace DataLoader.__iter__ freely, but all start from torch's iterator class."""
    module = sys.modules[LOADER_MODULE]
    base, with_workers = module._BaseDataLoaderIter, module._MultiProcessingDataLoaderIter
    start, reset, take = base.__init__, base._reset, base.__next__

    def begin(iterator: Any, loader: Any, is_new: bool) -> None:
        if waits := vars(iterator).get(_WAITS):
            waits.begin_epoch(loader, is_new)
            if isinstance(iterator, with_workers):  # Starting workers is waiting too.
                waits.begin_wait()

    def __init__(iterator: Any, loader: Any) -> None:
        vars(iterator)[_WAITS] = waits_for(loader)
        begin(iterator, loader, True)
        start(iterator, loader)

    def _reset(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            begin(iterator, loader, False)
        reset(iterator, loader, first_iter)

    def __next__(iterator: Any) -> Any:
        if (waits := iterator.__dict__.get(_WAITS)) is None:
            return take(iterator)
        waits.begin_wait()
        try:
            batch = take(iterator)
        except BaseException as error:
            waits.fail(error, iterator)
            raise
        waits.deliver(batch)
        return batch

    base.__init__, base._reset, base.__next__ = __init__, _reset, __next__
    with_workers.__init__ = _timed_start(with_workers.__init__)
    with_workers._reset = _timed_start(with_workers._reset)
