"""The parts of a torch DataLoader.

It runs in a session or a copy of one, and in the supervisor only for a live object that cannot be
copied.
"""

import multiprocessing
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from loaderdoctor.frameworks import carriers
from loaderdoctor.frameworks.parts import (
    BARE_BATCH_SIZE,
    DEFAULT_PREFETCH,
    LoaderParts,
    optional_length,
)
from loaderdoctor.internals.processes import default_start_method
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.errors import UsageError
from loaderdoctor.objects.walk import defines, is_a
from loaderdoctor.targets.roles import EVALUATION, role_in

_ITERATION_METHODS = ("__iter__", "__len__", "_get_iterator", "_index_sampler")


class Stream(carriers.Stream, data.IterableDataset):
    """Any iterable, as a dataset that torch takes for a stream."""


class Parts(LoaderParts):
    """The parts of a torch DataLoader."""

    @classmethod
    def of(cls, loader: Any, label: str = "", wrapper: object = None) -> LoaderParts:
        """The parts of a loader. `wrapper` is what the user iterates, if not the loader."""
        outer = loader if wrapper is None else wrapper
        has_own_length = type(loader).__len__ is not data.DataLoader.__len__
        batched = loader.batch_sampler is not None
        context = loader.multiprocessing_context
        inner_sampler = getattr(loader.batch_sampler, "sampler", None)
        batchers = (loader, loader.batch_sampler, inner_sampler)
        sizes = (getattr(batcher, "batch_size", None) for batcher in batchers)
        return cls(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            indices=loader.batch_sampler if batched else loader.sampler,
            batched=batched,
            batch_size=next((size for size in sizes if type(size) is int), None),
            drop_last=bool(loader.drop_last),
            workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor or DEFAULT_PREFETCH,
            persistent_workers=bool(loader.persistent_workers),
            pin_memory=bool(loader.pin_memory),
            in_order=bool(getattr(loader, "in_order", True)),
            generator=loader.generator,
            context_method=context.get_start_method() if context else None,
            timeout=loader.timeout,
            own_length=optional_length(loader) if has_own_length else None,
            label=label,
            outer=outer if defines(outer, "__iter__") else loader,
            for_training=role_in(label) != EVALUATION,
            is_dispatched=defines(outer, "_fetch_batches"),  # accelerate's DataLoaderDispatcher.
        )

    @classmethod
    def of_dataset(cls, dataset: Any, is_stream: bool, collate_fn: Any) -> LoaderParts:
        """The parts of a default loader for a dataset, split among the ranks if there are any."""
        if type(dataset) is carriers.TransformCarrier:
            return cls.of(data.DataLoader(dataset, batch_size=1))
        if is_stream and not is_a(dataset, data.IterableDataset):
            dataset = Stream(dataset)
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        sampler = data.DistributedSampler(dataset) if has_ranks and not is_stream else None
        parts = cls.of(
            data.DataLoader(dataset, BARE_BATCH_SIZE, sampler=sampler, collate_fn=collate_fn)
        )
        if sampler is None:
            return parts
        return parts.remarking("Using a DistributedSampler. Name your loader to check its own.")

    def adjusted(self, batch_size: int | None, collate_fn: Any) -> LoaderParts:
        """These parts, with --batch-size and --collate-fn applied.

        A plain DataLoader in `outer` is made again with them. A subclass or wrapper cannot be given
        them, so the parts are marked `is_adjusted`.
        """
        parts: LoaderParts = self
        if batch_size:
            sampler = getattr(self.indices, "sampler", None) if self.batched else self.indices
            if sampler is None or (self.batched and not is_a(self.indices, data.BatchSampler)):
                raise UsageError(
                    f"{Argument.BATCH_SIZE} cannot change a loader that has its own batch sampler."
                )
            parts = replace(
                self,
                indices=data.BatchSampler(sampler, batch_size, self.drop_last),
                batched=True,
                own_length=None,
                batch_size=batch_size,
                collate_fn=self.collate_fn if "collate_fn" in self.sent else data.default_collate,
            )
        parts = parts.with_collate_fn(collate_fn)
        if parts is self:
            return parts
        if type(parts.outer) is not data.DataLoader:
            return replace(parts, is_adjusted=True)
        method = parts.context_method or default_start_method()
        rebuilt = parts.loader(parts.workers, method, parts.indices)
        rebuilt.multiprocessing_context = parts.outer.multiprocessing_context
        return replace(parts, outer=rebuilt)

    @property
    def has_stock_batches(self) -> bool:
        """Whether torch's own BatchSampler makes the batches."""
        return type(self.indices) is data.BatchSampler

    @property
    def has_own_iteration(self) -> bool:
        """Whether a subclass or wrapper defines any of the methods that iterate a loader."""
        own_classes = (cls for cls in type(self.outer).__mro__ if cls is not data.DataLoader)
        return any(name in vars(cls) for cls in own_classes for name in _ITERATION_METHODS)

    @property
    def is_sequential(self) -> bool:
        """Whether torch's own samplers batch the indices in order."""
        return (
            type(self.indices) is data.BatchSampler
            and type(self.indices.sampler) is data.SequentialSampler
        )

    def loader(self, workers: int, method: str, indices: Iterable[Any], **changes: Any) -> Any:
        """Make a stock DataLoader from these parts, which reads `indices` unless it is a stream.

        `changes` are DataLoader arguments. Without workers, only `pin_memory` among them is used.
        """
        settings: dict[str, Any] = {"batch_size": None, "sampler": indices}
        if self.is_stream:
            settings = {"batch_size": self.batch_size, "drop_last": self.drop_last}
        elif self.batched:
            settings = {"batch_sampler": indices}
        settings["pin_memory"] = changes.pop("pin_memory", False)  # Pinning would start CUDA.
        if workers:
            settings |= {
                "multiprocessing_context": multiprocessing.get_context(method),
                "prefetch_factor": self.prefetch_factor,
                "persistent_workers": self.persistent_workers,
                "worker_init_fn": self.worker_init_fn,
                **changes,
            }
        warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores.
        return data.DataLoader(
            self.dataset,
            num_workers=workers,
            collate_fn=self.collate_fn,
            generator=self.generator,
            **settings,
        )
