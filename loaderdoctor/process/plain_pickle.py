"""Pickles a value so that loading it imports none of the user's modules.

The supervisor and the watcher are outside the private view, and a module may write files as it is
imported. Sessions, workers and watched jobs use this for what they send to those two.
"""

import io
import pickle
import sys
from numbers import Integral, Real
from typing import Any

_CONTAINERS = (dict, list, tuple, set, frozenset)


def _is_ours_or_pythons(obj: object) -> bool:
    """Whether its class, or it if it is a class or a function, comes from us or from Python."""
    package = str(type(obj).__module__).partition(".")[0]
    if isinstance(obj, type) or (package == "builtins" and callable(obj)):
        package = str(getattr(obj, "__module__", None) or "builtins").partition(".")[0]
    return package == "loaderdoctor" or package in sys.stdlib_module_names


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Send a foreign object as the built-in value that it extends, or as its class's name."""
        if _is_ours_or_pythons(obj):
            return NotImplemented
        if isinstance(obj, str):
            return str, (str.__str__(obj),)
        if (numpy := sys.modules.get("numpy")) and isinstance(obj, numpy.bool_):
            return bool, (bool(obj),)
        if isinstance(obj, Integral):
            return int, (int(obj),)
        if isinstance(obj, Real):
            return float, (float(obj),)
        for container in _CONTAINERS:
            if isinstance(obj, container):
                return container, (container(obj),)
        return str, (type(obj).__name__,)


def dumps(value: object) -> bytes:
    _PlainPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
