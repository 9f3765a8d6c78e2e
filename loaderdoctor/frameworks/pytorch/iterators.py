"""Hooks around a loader's iterator, for timing how long the training loop waits."""

import sys
from collections.abc import Callable
from typing import Any

from loaderdoctor.frameworks.pytorch.loaders import LOADER_MODULE
from loaderdoctor.frameworks.waits import WAITS, Waits, timed_next, timed_start


def watch_iterators(waits_for: Callable[[Any], Waits | None]) -> None:
    """Subclasses replace DataLoader.__iter__ freely, but all start from torch's iterator class."""
    module = sys.modules[LOADER_MODULE]
    base, with_workers = module._BaseDataLoaderIter, module._MultiProcessingDataLoaderIter
    start, reset = base.__init__, base._reset

    def begin(iterator: Any, loader: Any, is_new: bool) -> None:
        if waits := vars(iterator).get(WAITS):
            waits.begin_epoch(loader, is_new)
            if isinstance(iterator, with_workers):  # Starting workers is waiting too.
                waits.begin_wait()

    def __init__(iterator: Any, loader: Any) -> None:
        vars(iterator)[WAITS] = waits_for(loader)
        begin(iterator, loader, True)
        start(iterator, loader)

    def _reset(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            begin(iterator, loader, False)
        reset(iterator, loader, first_iter)

    base.__init__, base._reset, base.__next__ = __init__, _reset, timed_next(base.__next__)
    with_workers.__init__ = timed_start(with_workers.__init__)
    with_workers._reset = timed_start(with_workers._reset)
