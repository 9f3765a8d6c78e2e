"""Finds the object that breaks a PyTorch DataLoader's workers, and how many workers a GPU needs.

Names are imported on first use: every spawned worker and every pytest run imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
_HOMES = {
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
    if name == "testing":
        return import_module(f"{__name__}.testing")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
