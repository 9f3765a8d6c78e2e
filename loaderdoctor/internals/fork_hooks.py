"""Holds back hooks from os.register_at_fork until a session is in its private view.

Python offers no way to list or remove one, so its lists are found through the garbage collector.
It runs in the caller, in a session server that is a fork of that, and in its sessions.
"""

import gc
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import BuiltinFunctionType
from typing import Any, NamedTuple

Hook = Callable[[], object]


class _HookLists(NamedTuple):
    """Python's own lists, by the keywords of os.register_at_fork."""

    before: list[Hook]
    after_in_parent: list[Hook]
    after_in_child: list[Hook]


_as_registered: list[_HookLists] = []
not_run: list[Hook] = []
"""In the child, the hooks that are still to be run."""


@cache
def _hook_lists() -> _HookLists:
    marks: dict[str, Any] = {keyword: lambda: None for keyword in _HookLists._fields}
    os.register_at_fork(**marks)
    holders = [holder for holder in gc.get_referrers(*marks.values()) if type(holder) is list]
    # gc.freeze would hide these lists, so `fork_caller` undoes that first.
    return _HookLists(
        *(next((one for one in holders if one[-1] is mark), []) for mark in marks.values())
    )


def fork_without(is_held_back: Callable[[Hook], bool], fork: Callable[[], int]) -> int:
    """Fork, and run no hook that is held back in the child, nor in that child's own forks."""
    lists = _hook_lists()
    registered = _HookLists(*map(list, lists))
    lists.after_in_child[:] = [hook for hook in lists.after_in_child if not is_held_back(hook)]
    try:
        pid = fork()
    finally:
        lists.after_in_child[:] = registered.after_in_child
    if pid == 0:
        _as_registered.append(registered)
        not_run.extend(filter(is_held_back, registered.after_in_child))
        for hooks in lists:  # A built-in takes or frees a lock, which such a hook may hold.
            hooks[:] = [
                hook
                for hook in hooks
                if not is_held_back(hook) and type(hook) is not BuiltinFunctionType
            ]
    return pid


def hooks_before_the_fork() -> list[Hook]:
    """In the child, the hooks that its parent ran before `fork_without` forked it."""
    return _as_registered[-1].before


def run_held_back() -> None:
    """Put the hooks back, and run those that were left out. It runs in a session."""
    if _as_registered:
        for hooks, registered in zip(_hook_lists(), _as_registered.pop(), strict=True):
            hooks[:] = registered + [hook for hook in hooks if hook not in registered]
        for hook in not_run:
            with suppress(Exception):  # Python, too, goes on after one fails.
                hook()
