"""Replaces multiprocessing's semaphores, by its private names. It runs in a forked session."""

import multiprocessing
from multiprocessing import queues, synchronize, util
from typing import Any


def _inherited() -> list[Any]:
    return list(vars(util)["_afterfork_registry"].values())


def _renew(semaphore: Any, value: int, most: int) -> None:
    old = vars(semaphore)["_semlock"]
    context = multiprocessing.get_context("spawn" if old.name else "fork")
    initialise: Any = synchronize.SemLock.__init__
    initialise(semaphore, old.kind, value, most, ctx=context)


def _renew_with_its_value(semaphore: Any) -> None:
    old = vars(semaphore)["_semlock"]
    _renew(semaphore, old._get_value(), old.maxvalue)


def renew_semaphores() -> bool:
    """Make each Semaphore of this process a new one with the same value. Return whether it has any.

    Events are made of them. Locks stay, as one may be held just now.
    """
    semaphores = [obj for obj in _inherited() if isinstance(obj, synchronize.Semaphore)]
    for semaphore in semaphores:
        _renew_with_its_value(semaphore)
    return bool(semaphores)


def renew_counts_of_queues() -> None:
    """Give each queue counts of its own and no bound, in a fork where what is put is dropped."""
    most = synchronize.SEM_VALUE_MAX  # type: ignore[attr-defined]
    for obj in _inherited():
        if isinstance(obj, queues.Queue):
            state = vars(obj)
            _renew(state["_sem"], most - obj.qsize(), most)
            state["_maxsize"] = most
            if "_unfinished_tasks" in state:
                _renew_with_its_value(state["_unfinished_tasks"])


def forget_waiters(condition: synchronize.Condition) -> None:
    """Count no waiter of the parent's, or `notify` would wait for ever to hear that it woke."""
    for name in ("_sleeping_count", "_woken_count", "_wait_semaphore"):
        while vars(condition)[name].acquire(False):
            pass
