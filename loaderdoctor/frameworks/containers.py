"""Finds the loaders and datasets inside whatever a project's builder returns.

It runs in a session, and in the supervisor only for a live object that cannot be copied to one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from loaderdoctor.frameworks.adapters import dataset_of, is_loader
from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.objects.kinds import derives_from
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.walk import attributes, defines, is_a, items, length, walk

MOST_MEMBERS = 64
_DEEPEST = 4


class Labelled(NamedTuple):
    """A loader or dataset that was found, its name, and the wrapper around it."""

    label: str
    obj: Any
    wrapper: Any = None
    """What the user iterates, if `obj` is a loader inside it."""


def _is_real_loader(obj: object) -> bool:
    """Whether it is a loader that has a dataset.

    Some subclasses never call DataLoader.__init__, and only hold the real one.
    """
    return is_loader(obj) and dataset_of(obj) is not None


def _is_data_module(obj: object) -> bool:
    """Whether it has the methods of a Lightning DataModule."""
    return defines(obj, "train_dataloader") and defines(obj, "setup")


def loaders_of_hook(module: Any, name: str) -> Iterator[Labelled]:
    """Call a Lightning module's `train_dataloader` or `val_dataloader`, and yield its loaders.

    Lightning's own default for those only raises, and is not called.
    """
    definer = next((cls for cls in type(module).__mro__ if name in vars(cls)), None)
    if name in vars(module) or (definer and definer.__name__ != "DataHooks"):
        yield from _loaders_in(getattr(module, name)(), name, depth=1)


def evaluation_loaders(trainer: Any) -> Iterator[Labelled]:
    """Make and yield the evaluation loaders of a Hugging Face Trainer.

    The trainer itself makes them only when it first evaluates.
    """
    datasets = attributes(trainer).get("eval_dataset")
    if type(datasets) is dict:
        for name, dataset in datasets.items():
            loader = trainer.get_eval_dataloader(dataset)
            yield from _loaders_in(loader, f"eval_dataloader[{name!r}]", depth=1)
    elif datasets is not None:
        yield from _loaders_in(trainer.get_eval_dataloader(), "eval_dataloader", depth=1)


def _from_data_module(module: Any) -> Iterator[Labelled]:
    """Set up a Lightning DataModule, and yield its training and validation loaders."""
    if defines(module, "prepare_data"):
        module.prepare_data()
    module.setup("fit")
    for name in ("train_dataloader", "val_dataloader"):
        yield from loaders_of_hook(module, name)


def _wrapped_loaders(obj: object) -> Iterator[Any]:
    """The loaders nearest to a wrapper. A map-style dataset that holds one is still a dataset."""
    if defines(obj, "__getitem__") and not derives_from(obj, "IterableDataset", *FRAMEWORKS):
        return
    nearest_depth = _DEEPEST
    yielded_ids = set()
    for link in walk([Link(obj, "")]):
        if link.depth > nearest_depth:
            return
        if _is_real_loader(link.obj) and id(link.obj) not in yielded_ids:
            nearest_depth = link.depth
            yielded_ids.add(id(link.obj))
            yield link.obj


def _members(obj: Any, label: str) -> list[tuple[str, Any]]:
    """The label and value of each member of a short dict, list or tuple. Anything else has none."""
    if not is_a(obj, (dict, list, tuple)) or (length(obj) or 0) > MOST_MEMBERS:
        return []
    if is_a(obj, dict):
        return [(f"{label} {key}".strip(), value) for key, value in obj.items()]
    return [(f"{label}{edge}", value) for edge, value in items(obj)]


def makes_its_loaders(obj: object, depth: int = 0) -> bool:
    """Whether it is or holds a data module or a trainer, whose methods `unpacked` would call."""
    if _is_data_module(obj) or defines(obj, "get_train_dataloader"):
        return True
    members = _members(obj, "") if depth < _DEEPEST else []
    return any(makes_its_loaders(member, depth + 1) for _, member in members)


def _loaders_in(obj: object, label: str, depth: int) -> Iterator[Labelled]:
    """Yield the loaders in a loader, a data module, a trainer, a container or a wrapper."""
    if _is_real_loader(obj):
        yield Labelled(label, obj)
    elif _is_data_module(obj):
        yield from _from_data_module(obj)
    elif defines(obj, "get_train_dataloader"):  # Hugging Face's Trainer.
        training = obj.get_train_dataloader()  # type: ignore[attr-defined]
        yield from _loaders_in(training, f"{label} train_dataloader".strip(), depth + 1)
        yield from evaluation_loaders(obj)
    elif depth < _DEEPEST and (members := _members(obj, label)):
        for inner_label, member in members:
            yield from _loaders_in(member, inner_label, depth + 1)
    elif not callable(obj) or defines(obj, "__iter__"):
        inner = list(_wrapped_loaders(obj))
        for number, loader in enumerate(inner):
            yield Labelled(f"{label}[{number}]" if len(inner) > 1 else label, loader, obj)


def _is_dataset(obj: object) -> bool:
    """Whether a container's member is a dataset, by its base class or its class's name.

    This is stricter than for a lone target, since an array or a string in a list is a sample.
    """
    named = any("Dataset" in cls.__name__ for cls in type(obj).__mro__)
    return derives_from(obj, "Dataset", *FRAMEWORKS) or (
        named and (defines(obj, "__getitem__") or defines(obj, "__iter__"))
    )


def unpacked(obj: object) -> list[Labelled]:
    """The loaders in the object if there are any, or else its datasets, or else the object.

    A lone result has no label.
    """
    members = _members(obj, "")
    may_hold_splits = type(obj) in (dict, tuple)
    datasets = [
        Labelled(label, member)
        for label, member in members
        if _is_dataset(member) or (may_hold_splits and _is_duck_typed_dataset(member))
    ]
    found = list(_loaders_in(obj, "", depth=0)) or datasets or [Labelled("", obj)]
    return found if len(found) > 1 else [found[0]._replace(label="")]


def _is_duck_typed_dataset(obj: object) -> bool:
    """Whether it has __getitem__ and __len__, and is not plain data such as a list or an array."""
    is_plain_data = type(obj).__module__.partition(".")[0] in ("builtins", "numpy", *FRAMEWORKS)
    return not is_plain_data and defines(obj, "__getitem__") and defines(obj, "__len__")
