"""Finds the object that breaks a PyTorch DataLoader's workers, and how many workers a GPU needs.

Docstrings say which process runs their code. The supervisor is the one that calls loaderdoctor. It
starts sessions, which build the user's loader, and these start workers. A reading process is
whichever reads samples. `watch` has a watcher and a job instead. docs/architecture.md has a map.

Any process may import this file. Names are imported on first use, since every spawned worker and
every pytest run imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loaderdoctor.internals import standard_library
from loaderdoctor.model.version import VERSION as __version__

if TYPE_CHECKING:
    from loaderdoctor.api import bench, check, diagnose, fix
    from loaderdoctor.model.code import Culprit
    from loaderdoctor.model.errors import UsageError
    from loaderdoctor.model.report import Finding
    from loaderdoctor.pickling.search import find_unpicklable
    from loaderdoctor.result import Report, load
    from loaderdoctor.targets.command import Command

__all__ = [
    "Command",
    "Culprit",
    "Finding",
    "Report",
    "UsageError",
    "__version__",
    "bench",
    "check",
    "diagnose",
    "find_unpicklable",
    "fix",
    "load",
]
_MODULE_BY_NAME = {
    "Command": "targets.command",
    "Culprit": "model.code",
    "Finding": "model.report",
    "Report": "result",
    "load": "result",
    "UsageError": "model.errors",
    "bench": "api",
    "check": "api",
    "diagnose": "api",
    "fix": "api",
    "find_unpicklable": "pickling.search",
}


def __getattr__(name: str) -> Any:
    """Import a public name from its module, on first use."""
    if name not in (*_MODULE_BY_NAME, "testing"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with standard_library.preferred():
        if name == "testing":
            return import_module(f"{__name__}.testing")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
