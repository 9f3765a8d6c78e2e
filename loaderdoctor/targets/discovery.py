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

from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.words import with_article
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.walk import defines, is_a
from loaderdoctor.targets.adapters import Courier, Stream, root_of
from loaderdoctor.targets.containers import unpacked
from loaderdoctor.targets.importing import blaming_user_code
from loaderdoctor.targets.recipe import Recipe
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


def _bare(obj: Any) -> Recipe:
    if _is_transform(obj):
        recipe = Recipe.of(DataLoader(Courier(obj), batch_size=1))
        return recipe.remarking("A lone transform is sent to workers, but not called.")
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
    recipe = Recipe.of(DataLoader(dataset, BARE_BATCH_SIZE, sampler=sampler, collate_fn=collate))
    if sampler is not None:
        recipe = recipe.remarking("Using a DistributedSampler. Name your loader to check its own.")
    return recipe if collate is None else recipe.remarking(f"Using {type_name(obj)}.collate_fn.")


def _recipes(obj: Any) -> list[Recipe]:
    return [
        Recipe.of(one, label, wrapper)
        if is_a(one, DataLoader)
        else replace(_bare(one), label=label, for_training=role_in(label) != EVALUATION)
        for label, one, wrapper in unpacked(obj)
    ]


def adjusted(recipe: Recipe, batch_size: int | None, collate_fn: Any) -> Recipe:
    """With --batch-size and --collate-fn applied."""
    if batch_size:
        sampler = getattr(recipe.indices, "sampler", None) if recipe.batched else recipe.indices
        if sampler is None or (recipe.batched and not is_a(recipe.indices, BatchSampler)):
            raise UsageError("--batch-size cannot change a loader that has its own batch sampler.")
        custom = "collate_fn" in recipe.parts
        recipe = replace(
            recipe,
            indices=BatchSampler(sampler, batch_size, recipe.drop_last),
            batched=True,
            own_length=None,
            batch_size=batch_size,
            collate_fn=recipe.collate_fn if custom else default_collate,
        )
    kept = tuple(remark for remark in recipe.remarks if not remark.endswith(".collate_fn."))
    return recipe if collate_fn is None else replace(recipe, collate_fn=collate_fn, remarks=kept)


def _require_samples(recipe: Recipe) -> None:
    dataset = root_of(recipe.dataset)[1]
    if recipe.is_stream or type(recipe.dataset) is Courier or not defines(dataset, "__len__"):
        return
    name = type_name(dataset)
    with blaming_user_code(f"len({name})"):
        samples = len(dataset)
    if samples == 0:
        raise UsageError(
            f"{name} is empty: its length is 0. Check the path or filter it was given."
        )
    if recipe.batches == 0:
        raise UsageError(f"The loader over {name} has no batches. Is drop_last dropping them all?")


def with_usability(recipe: Recipe) -> Recipe:
    """One empty loader among several is left out with its reason, and the others are checked."""
    try:
        _require_samples(recipe)
    except UsageError as error:
        return replace(recipe, unusable=str(error))
    return recipe


def recipes_in(obj: Any, batch_size: int | None = None, collate_fn: Any = None) -> list[Recipe]:
    with blaming_user_code("Inspecting the target"):
        recipes = [adjusted(recipe, batch_size, collate_fn) for recipe in _recipes(obj)]
    recipes = [with_usability(recipe) for recipe in recipes]
    if all(recipe.unusable for recipe in recipes):
        raise UsageError(recipes[0].unusable)
    return recipes
