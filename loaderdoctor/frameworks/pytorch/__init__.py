"""The adapter for PyTorch, with every use of its private names.

Importing this package, `loaders`, `tensors`, `training` or `distributed` does not import torch,
because the supervisor never does, and a worker must not before the user's script has.
"""

from collections.abc import Callable
from importlib import import_module

from loaderdoctor.internals.patching import when_imported


def load() -> None:
    import_module("torch")


def when_loaded(action: Callable[[], None]) -> None:
    when_imported("torch", action)
