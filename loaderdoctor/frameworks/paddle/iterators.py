"""Hooks around a Paddle loader's iterator, for timing how long the training loop waits."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from loaderdoctor.frameworks.paddle.loaders import module
from loaderdoctor.frameworks.waits import WAITS, Waits, timed_next, timed_start

_LOADER = "_loaderdoctor_loader"


def watch_iterators(waits_for: Callable[[Any], Waits | None]) -> None:
    iterators = module("dataloader_iter")
    base, with_workers = iterators._DataLoaderIterBase, iterators._DataLoaderIterMultiProcess
    start, reset = base.__init__, with_workers._reset

    def begin(iterator: Any, loader: Any, is_new: bool) -> None:
        if waits := vars(iterator).get(WAITS):
            waits.begin_epoch(loader, is_new)
            if isinstance(iterator, with_workers):
                waits.begin_wait()

    def __init__(iterator: Any, loader: Any) -> None:
        vars(iterator).update({WAITS: waits_for(loader), _LOADER: weakref.ref(loader)})
        begin(iterator, loader, True)
        start(iterator, loader)

    @functools.wraps(reset)
    def _reset(iterator: Any) -> None:
        begin(iterator, vars(iterator)[_LOADER](), False)
        reset(iterator)

    base.__init__ = __init__
    with_workers.__init__, with_workers._reset = map(timed_start, (with_workers.__init__, _reset))
    for cls in (with_workers, iterators._DataLoaderIterSingleProcess):
        cls.__next__ = timed_next(cls.__next__)
