"""Replaces multiprocessing's semaphores, by its private names. It runs in a forked session."""

import multiprocessing
from multiprocessing import queues, sharedctypes, synchronize, util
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

    Events are made of them.
    """
    semaphores = [obj for obj in _inherited() if isinstance(obj, synchronize.Semaphore)]
    for semaphore in semaphores:
        _renew_with_its_value(semaphore)
    return bool(semaphores)


def renew_free_locks() -> bool:
    """Make each lock of this process a new one, and return whether there was any.

    One that is held stays, as its copy would never be released.
    """
    locks = (obj for obj in _inherited() if isinstance(obj, (synchronize.Lock, synchronize.RLock)))
    free = [lock for lock in locks if not vars(lock)["_semlock"]._is_zero()]
    for lock in free:
        _renew(lock, value=1, most=1)
    return bool(free)


def classes_that_wrap_a_lock() -> list[type[object]]:
    """Condition, and the classes of Values and Arrays. They keep their lock's bound methods."""
    of_values = sharedctypes.SynchronizedBase.__subclasses__()
    return [synchronize.Condition, sharedctypes.SynchronizedString, *of_values]


def bind_to_its_lock(wrapper: Any) -> None:
    wrapper.acquire, wrapper.release = wrapper._lock.acquire, wrapper._lock.release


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
