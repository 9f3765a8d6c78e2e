"""Imports torch ahead of the sessions, unless that would run the user's code or write a file.

It runs in the session server, which is outside the private view. torch tries optional packages by
name, so it may meet a project's own cuda.py.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

from loaderdoctor.objects.ownership import is_user_file


class _MetUsersModule(BaseException):
    """It is no Exception, since a library would take that for a package that is missing."""


class _StopsAtUsersModules:
    """An import finder that raises for a module that is not installed."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if path is not None or name in sys.stdlib_module_names:
            return
        spec = PathFinder.find_spec(name)
        file = spec.origin if spec else None
        if file and is_user_file(file):
            raise _MetUsersModule


def preload(module: str) -> bool:
    """Import the module, and return whether that was done to its end."""
    if "TORCH_LOGS_OUT" in os.environ:  # Importing torch opens that file.
        return False
    sys.meta_path.insert(0, _StopsAtUsersModules)
    try:
        import_module(module)
    except _MetUsersModule:
        return False
    finally:
        sys.meta_path.remove(_StopsAtUsersModules)
    return True
