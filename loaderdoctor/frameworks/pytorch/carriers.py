"""Datasets of ours that carry a user's object to real workers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset


class Stream(IterableDataset):
    """A duck-typed iterable, which a DataLoader would otherwise try to index."""

    def __init__(self, carried: Any) -> None:
        self.carried = carried

    def __iter__(self) -> Iterator[Any]:
        return iter(self.carried)


class TransformCarrier(Dataset):
    """Takes a lone transform to the workers. It is not called, since its input is unknown."""

    def __init__(self, carried: Any) -> None:
        self.carried = carried

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> int:
        return index


def root_of(dataset: Any) -> tuple[str, Any]:
    """The name that paths start with, and the user's object."""
    if type(dataset) is TransformCarrier:
        return "transform", dataset.carried
    return "dataset", dataset.carried if type(dataset) is Stream else dataset
