"""Keeps a script of the user's, such as statistics.py, from being imported as a standard module.

The supervisor and the session server are outside the private view, so what it wrote would be real.
They use this, and a session undoes it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder

_FOLDER = os.path.dirname(os.__file__)


class _StandardLibraryFirst:
    """An import finder that passes over the current folder and PYTHONPATH for a standard module."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in sys.stdlib_module_names or _FOLDER not in sys.path:
            return None
        return PathFinder.find_spec(name, sys.path[sys.path.index(_FOLDER) :])


def prefer() -> None:
    if _StandardLibraryFirst not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _StandardLibraryFirst)


def stop_preferring() -> None:
    if _StandardLibraryFirst in sys.meta_path:
        sys.meta_path.remove(_StandardLibraryFirst)


@contextmanager
def preferred() -> Iterator[None]:
    """Prefer standard modules inside the block, in a caller whose own imports go on afterwards."""
    was_preferred = _StandardLibraryFirst in sys.meta_path
    prefer()
    try:
        yield
    finally:
        if not was_preferred:
            stop_preferring()
