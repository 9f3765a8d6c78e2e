"""Forks the user's own process, for a live object's session server.

The fork is outside the private view of the files, so none of the user's code may run in it.
`fork_caller` runs in the caller, and the rest in the server and its sessions.
"""

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from loaderdoctor.internals import fork_hooks
from loaderdoctor.objects.ownership import is_user_module
from loaderdoctor.objects.walk import attributes
from loaderdoctor.private_files.read_only import writes_refused
from loaderdoctor.process.isolation import fork

T = TypeVar("T")

_kept_alive: list[object] = []


def _module_of(hook: object) -> str:
    function = getattr(hook, "func", hook)  # It may be a partial.
    return str(getattr(function, "__module__", None) or "builtins")


def _package_of(hook: object) -> str:
    return _module_of(hook).partition(".")[0]


def _must_wait_for_view(hook: object) -> bool:
    """Whether a fork hook is the user's or an installed package's, and so may open a log."""
    is_known = _package_of(hook) in (*sys.stdlib_module_names, "loaderdoctor")
    has_arguments = isinstance(hook, (partial, MethodType))  # They may be the user's.
    return is_user_module(_module_of(hook)) or has_arguments or not is_known


def _run_without_writes(hook: Callable[[], object]) -> bool:
    """Run a fork hook outside the view, and return whether it got through without a write."""
    with suppress(Exception):
        with writes_refused("A fork hook"):
            hook()
        return True
    return False


def _free_locks_of_packages() -> None:
    """Run the held-back hooks of packages that act before a fork too, as h5py takes a lock then.

    Only this thread can free that. A hook that tries to write is run again in the view.
    """
    packages = set(map(_package_of, fork_hooks.hooks_before_the_fork()))
    packages -= sys.stdlib_module_names
    for hook in list(fork_hooks.not_run):
        is_of_a_package = _package_of(hook) in packages and not is_user_module(_module_of(hook))
        if is_of_a_package and _run_without_writes(hook):
            fork_hooks.not_run.remove(hook)


def fork_caller() -> int:
    """Fork the user's process, and run none of its code in the child, which is outside the view.

    A child frees what other threads hold, and a finalizer of that may remove or flush a file.
    """
    everything = gc.get_objects()
    was_frozen = not any(obj is sys.modules for obj in everything)
    if was_frozen:  # gc.freeze hides the objects, and Python's lists of hooks too.
        gc.unfreeze()
        everything = gc.get_objects()
    callbacks = list(gc.callbacks)
    gc.callbacks.clear()
    if (pid := fork_hooks.fork_without(_must_wait_for_view, fork)) == 0:
        _kept_alive.append(everything)
        _free_locks_of_packages()
    else:
        gc.callbacks[:0] = callbacks
        if was_frozen:
            gc.freeze()
    return pid


def callers_objects(*kinds: type[T]) -> list[T]:
    """The instances of classes that are written in Python, or of RLock.

    They refer to their class. Going through all objects would copy the caller's memory.
    """
    gc.unfreeze()  # Frozen objects are not searched.
    referrers = gc.get_referrers(*kinds)
    gc.freeze()
    return [obj for obj in referrers if any(type(obj) is kind for kind in kinds)]


def _values_of_thread_locals() -> list[object]:
    """What this thread has in the `threading.local` objects of all modules.

    A fork from another thread frees these. PyAV's then waits for ever, for threads that are gone.
    """
    return [
        kept
        for module in list(sys.modules.values())
        for value in list(attributes(module).values())
        if type(value) is threading.local
        for kept in vars(value).values()
    ]


def go_on_in_a_new_thread(work: Callable[[], object]) -> None:
    """Run `work` in a new thread, which takes over the RLocks that this one holds, and wait.

    The caller's hook may have taken one before the fork, for its hook in a session to release.
    """
    _kept_alive.append(_values_of_thread_locals())
    locks: list[Any] = callers_objects(type(threading.RLock()))
    held = []
    for lock in locks:
        while lock._is_owned():
            lock.release()
            held.append(lock)

    def take_over() -> None:
        for lock in held:
            lock.acquire()
        work()

    thread = threading.Thread(target=take_over)
    thread.start()
    thread.join()
