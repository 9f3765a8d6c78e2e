"""Copying a batch of any nesting to a device."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from loaderdoctor.objects.arrays import byte_count, is_array
from loaderdoctor.objects.fields import leaves
from loaderdoctor.objects.walk import SCALARS, defines

_FIELDS_DESCRIBED = 8


def to_device(batch: Any, device: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if type(batch) in SCALARS:
        return batch
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if defines(batch, "to"):  # PackedSequence, graph batches and the like know their own parts.
        return batch.to(device)
    if type(batch) in (list, tuple):
        return type(batch)(to_device(member, device) for member in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(to_device(member, device) for member in batch)
    if dataclasses.is_dataclass(batch):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, to_device(getattr(batch, field.name), device))
        return record
    return batch


def _arrays(batch: Any) -> list[tuple[str, Any]]:
    return [(f"batch{path}", value) for path, value in leaves(batch) if is_array(value)]


def left_behind(moved: Any, device: Any) -> tuple[str, ...]:
    """Tensors inside objects that we cannot rebuild, and NumPy arrays."""
    arrays = ((path, value) for path, value in _arrays(moved) if value.shape != ())
    stayed = [path for path, value in arrays if getattr(value, "device", None) != device]
    return tuple(stayed[:_FIELDS_DESCRIBED])


def shapes(batch: Any) -> str:
    described = [f"{path} {tuple(value.shape)}" for path, value in _arrays(batch)]
    return ", ".join(described[:_FIELDS_DESCRIBED]) or f"a {type(batch).__name__} with no tensors"


def size_in_bytes(batch: Any) -> int:
    """A tensor counts with its whole storage, which is what a worker sends."""
    arrays = [value for _, value in _arrays(batch)]
    storages = [one.untyped_storage() for one in arrays if isinstance(one, torch.Tensor)]
    others = sum(byte_count(one) for one in arrays if not isinstance(one, torch.Tensor))
    return others + sum({one.data_ptr(): int(one.nbytes()) for one in storages}.values())


def own_batch_size(batch: Any) -> int:
    """For a dataset that makes its own batches: the first dimension, if every array shares it."""
    sizes = {value.shape[0] if value.shape else 1 for _, value in _arrays(batch)}
    return int(sizes.pop()) if len(sizes) == 1 else 1
