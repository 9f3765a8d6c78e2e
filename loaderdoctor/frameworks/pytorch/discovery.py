"""Recognising, by structure, the loaders that an object stands for."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from loaderdoctor.frameworks.pytorch.carriers import Stream, TransformCarrier, root_of
from loaderdoctor.frameworks.pytorch.containers import unpacked
from loaderdoctor.frameworks.pytorch.parts import LoaderParts
from loaderdoctor.internals.processes import default_start_method
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.words import with_article
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.walk import defines, is_a
from loaderdoctor.targets.importing import blaming_user_code
from loaderdoctor.targets.roles import EVALUATION, role_in

BARE_BATCH_SIZE = 4


def _is_indexable(obj: object) -> bool:
    return defines(obj, "__getitem__") and not is_a(obj, IterableDataset)


def _is_transform(obj: object) -> bool:
    """Some pipelines can be indexed too, so being callable decides."""
    return callable(obj) and not is_a(obj, Dataset)


def _own_collate(dataset: Any) -> Any:
    own = None
    with suppress(Exception):  # A broken __getattr__ is for the probe to report.
        own = dataset.collate_fn
    return own if callable(own) else None


def _bare(obj: Any) -> LoaderParts:
    if _is_transform(obj):
        parts = LoaderParts.of(DataLoader(TransformCarrier(obj), batch_size=1))
        return parts.remarking("A lone transform is sent to workers, but not called.")
    if is_a(obj, (str, bytes)) or (is_a(obj, Iterator) and not is_a(obj, IterableDataset)):
        dataset = None
    elif is_a(obj, IterableDataset) or (_is_indexable(obj) and defines(obj, "__len__")):
        dataset = obj
    elif defines(obj, "__iter__"):
        dataset = Stream(obj)
    elif _is_indexable(obj):
        raise UsageError(f"{type_name(obj)} has no __len__. Add one, or name a DataLoader.")
    else:
        dataset = None
    if dataset is None or (type(obj) is dict and obj and 0 not in obj):
        what = "None (is a `return` missing?)" if obj is None else with_article(type_name(obj))
        raise UsageError(
            f"The target is {what}, not a dataset, a DataLoader or a transform. "
            "A dataset has __getitem__ and __len__, or an __iter__ that starts a new pass."
        )
    collate = _own_collate(obj)
    split = torch.distributed.is_available() and torch.distributed.is_initialized()
    sampler = DistributedSampler(dataset) if split and not is_a(dataset, IterableDataset) else None
    parts = LoaderParts.of(
        DataLoader(dataset, BARE_BATCH_SIZE, sampler=sampler, collate_fn=collate)
    )
    if sampler is not None:
        parts = parts.remarking("Using a DistributedSampler. Name your loader to check its own.")
    return parts if collate is None else parts.remarking(f"Using {type_name(obj)}.collate_fn.")


def _parts_of_each(obj: Any) -> list[LoaderParts]:
    return [
        LoaderParts.of(one, label, wrapper)
        if is_a(one, DataLoader)
        else replace(_bare(one), label=label, for_training=role_in(label) != EVALUATION)
        for label, one, wrapper in unpacked(obj)
    ]


def adjusted(parts: LoaderParts, batch_size: int | None, collate_fn: Any) -> LoaderParts:
    """With --batch-size and --collate-fn applied. A subclass or wrapper cannot be given those."""
    if batch_size:
        sampler = getattr(parts.indices, "sampler", None) if parts.batched else parts.indices
        if sampler is None or (parts.batched and not is_a(parts.indices, BatchSampler)):
            raise UsageError("--batch-size cannot change a loader that has its own batch sampler.")
        custom = "collate_fn" in parts.sent
        parts = replace(
            parts,
            indices=BatchSampler(sampler, batch_size, parts.drop_last),
            batched=True,
            own_length=None,
            batch_size=batch_size,
            collate_fn=parts.collate_fn if custom else default_collate,
        )
    kept = tuple(remark for remark in parts.remarks if not remark.endswith(".collate_fn."))
    if collate_fn is not None:
        parts = replace(parts, collate_fn=collate_fn, remarks=kept)
    if not batch_size and collate_fn is None:
        return parts
    if type(parts.outer) is not DataLoader:
        return replace(parts, is_adjusted=True)
    method = parts.context_method or default_start_method()
    rebuilt = parts.loader(parts.workers, method, parts.indices)
    rebuilt.multiprocessing_context = parts.outer.multiprocessing_context
    return replace(parts, outer=rebuilt)


def _require_samples(parts: LoaderParts) -> None:
    dataset = root_of(parts.dataset)[1]
    if (
        parts.is_stream
        or type(parts.dataset) is TransformCarrier
        or not defines(dataset, "__len__")
    ):
        return
    name = type_name(dataset)
    with blaming_user_code(f"len({name})"):
        samples = len(dataset)
    if samples == 0:
        raise UsageError(
            f"{name} is empty: its length is 0. Check the path or filter it was given."
        )
    if parts.batches == 0:
        raise UsageError(f"The loader over {name} has no batches. Is drop_last dropping them all?")


def with_usability(parts: LoaderParts) -> LoaderParts:
    """One empty loader among several is left out with its reason, and the others are checked."""
    try:
        _require_samples(parts)
    except UsageError as error:
        return replace(parts, unusable=str(error))
    return parts


def loaders_in(
    obj: Any, batch_size: int | None = None, collate_fn: Any = None
) -> list[LoaderParts]:
    with blaming_user_code("Inspecting the target"):
        all_parts = [adjusted(parts, batch_size, collate_fn) for parts in _parts_of_each(obj)]
    all_parts = [with_usability(parts) for parts in all_parts]
    if all(parts.unusable for parts in all_parts):
        raise UsageError(all_parts[0].unusable)
    return all_parts
