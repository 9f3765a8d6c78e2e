"""Replaces multiprocessing's semaphores, by its private names. It runs in a forked session."""

import multiprocessing
from multiprocessing import synchronize, util
from typing import Any


def renew_semaphores() -> None:
    """Make each Semaphore of this process a new one with the same value.

    Events and the counts of queues are made of them. Locks stay, as one may be held just now.
    """
    inherited: list[Any] = list(vars(util)["_afterfork_registry"].values())
    for obj in inherited:
        if isinstance(obj, synchronize.Semaphore):
            old = vars(obj)["_semlock"]
            context = multiprocessing.get_context("spawn" if old.name else "fork")
            initialise: Any = synchronize.SemLock.__init__
            initialise(obj, old.kind, old._get_value(), old.maxvalue, ctx=context)
