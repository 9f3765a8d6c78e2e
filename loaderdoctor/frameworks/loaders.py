"""The hooks into loaders of the framework in use.

pytorch/loaders.py has them all. Another adapter leaves out those that `defaults` serves it for.
"""

from typing import Any

from loaderdoctor import frameworks
from loaderdoctor.frameworks import defaults


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(frameworks.adapter("loaders"), name, None) or getattr(defaults, name)


def is_loader(obj: object) -> bool:
    """Of any framework."""
    return frameworks.of_loader(obj) is not None


def dataset_of(loader: Any) -> Any:
    """None for a subclass that never called its base's __init__."""
    find = getattr(frameworks.adapter("loaders", frameworks.of_loader(loader)), "dataset_of", None)
    return (find or defaults.dataset_of)(loader)
