"""The parts of a loader, from which stock loaders with other settings can be made."""

import multiprocessing
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from types import FunctionType
from typing import Any

from torch.utils import data

from loaderdoctor.frameworks.pytorch.carriers import TransformCarrier, root_of
from loaderdoctor.internals.processes import start_method_chosen_by_user
from loaderdoctor.model.code import Frame
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.objects.kinds import type_name
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.source import definition
from loaderdoctor.objects.walk import defines, is_a, walk
from loaderdoctor.targets.roles import EVALUATION, role_in

DEFAULT_PREFETCH = 2
_WRAPPERS_SEARCHED = 200
_ITERATION = ("__iter__", "__len__", "_get_iterator", "_index_sampler")


def sent_to_workers(dataset: Any, collate_fn: Any, worker_init_fn: Any = None) -> dict[str, Any]:
    """What is sent to a worker, by the names that paths start with."""
    parts = dict([root_of(dataset)])
    if all(collate_fn is not stock for stock in (data.default_collate, data.default_convert, None)):
        parts["collate_fn"] = collate_fn
    if worker_init_fn is not None:
        parts["worker_init_fn"] = worker_init_fn
    return parts


def root_links(parts: dict[str, Any]) -> list[Link]:
    return [Link(obj, name) for name, obj in parts.items()]


def _having_set_epoch(parts: dict[str, Any]) -> list[Any]:
    objects = {id(link.obj): link.obj for link in walk(root_links(parts))}
    return [obj for obj in objects.values() if defines(obj, "set_epoch")]


def optional_length(obj: Any) -> int | None:
    try:
        return len(obj)
    except Exception:
        return None


@dataclass(frozen=True, eq=False)
class LoaderParts:
    """Copying a loader is not enough: subclasses keep their own iterator or an inner loader."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    indices: Any
    """The batch sampler, or the sampler if samples are not batched."""
    batched: bool
    batch_size: int | None
    drop_last: bool
    workers: int
    prefetch_factor: int
    persistent_workers: bool
    pin_memory: bool
    in_order: bool
    generator: Any
    context_method: str | None
    outer: Any
    """What the user iterates: the loader, or a wrapper around it."""
    timeout: float = 0
    own_length: int | None = None
    """The length that a subclass gives itself, which ends the epoch of an endless sampler."""
    label: str = ""
    remarks: tuple[str, ...] = ()
    for_training: bool = True
    compare_ranks: bool = True
    """False if what each rank reads here is not what it would train on."""
    is_adjusted: bool = False
    """Whether --batch-size or --collate-fn has changed it from `outer`."""
    unusable: str = ""
    """Why it cannot be read, if other loaders of the target can."""

    @classmethod
    def of(cls, loader: Any, label: str = "", wrapper: object = None) -> "LoaderParts":
        """`wrapper` is what the user iterates, if that is not the loader itself."""
        outer = loader if wrapper is None else wrapper
        has_length = type(loader).__len__ is not data.DataLoader.__len__
        batched = loader.batch_sampler is not None
        context = loader.multiprocessing_context
        inner_sampler = getattr(loader.batch_sampler, "sampler", None)
        batchers = (loader, loader.batch_sampler, inner_sampler)
        sizes = (getattr(one, "batch_size", None) for one in batchers)
        return cls(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            indices=loader.batch_sampler if batched else loader.sampler,
            batched=batched,
            batch_size=next((size for size in sizes if type(size) is int), None),
            drop_last=loader.drop_last,
            workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor or DEFAULT_PREFETCH,
            persistent_workers=loader.persistent_workers,
            pin_memory=loader.pin_memory,
            in_order=getattr(loader, "in_order", True),
            generator=loader.generator,
            context_method=context.get_start_method() if context else None,
            timeout=loader.timeout,
            own_length=optional_length(loader) if has_length else None,
            label=label,
            outer=outer if defines(outer, "__iter__") else loader,
            for_training=role_in(label) != EVALUATION,
            # accelerate has rank 0 read for all, and send each rank its part.
            compare_ranks=not defines(outer, "_fetch_batches"),
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def has_own_iteration(self) -> bool:
        """Whether it has code that a stock loader would not run."""
        own = (cls for cls in type(self.outer).__mro__ if cls is not data.DataLoader)
        return any(name in vars(cls) for cls in own for name in _ITERATION)

    @property
    def sent(self) -> dict[str, Any]:
        return sent_to_workers(self.dataset, self.collate_fn, self.worker_init_fn)

    @property
    def samples(self) -> int | None:
        """In an epoch. A sampler may cover only part of its dataset, as on one rank of several."""
        sampler = getattr(self.indices, "sampler", None) if self.batched else self.indices
        if self.batched and type(self.indices) is not data.BatchSampler:
            sampler = None  # Its `sampler` may be anything, such as another batch sampler.
        from_sampler = None if self.is_stream else optional_length(sampler)
        return from_sampler or optional_length(root_of(self.dataset)[1])

    @property
    def known_batches(self) -> int | None:
        if self.is_stream:
            return self.batches
        return self.own_length if (known := optional_length(self.indices)) is None else known

    @property
    def batches(self) -> int | None:
        """An estimate, if the sampler has no length."""
        if not self.is_stream and self.known_batches is not None:
            return self.known_batches
        if self.batched and not self.batch_size:
            return None
        return self.samples and -(-self.samples // (self.batch_size or 1))

    @property
    def is_sequential(self) -> bool:
        return (
            type(self.indices) is data.BatchSampler
            and type(self.indices.sampler) is data.SequentialSampler
        )

    def epoch(self) -> Iterator[Any]:
        """The indices of each batch. With no known length, it may be endless."""
        return islice(self.indices, self.known_batches)

    def remarking(self, remark: str) -> "LoaderParts":
        return replace(self, remarks=(*self.remarks, remark))

    @cached_property
    def with_set_epoch(self) -> list[Any]:
        """Of the parts that are sent to workers."""
        return _having_set_epoch(self.sent)

    @cached_property
    def all_with_set_epoch(self) -> list[Any]:
        """With samplers and the loader itself."""
        found = _having_set_epoch(self.sent | {"sampler": self.indices})
        return found + [self.outer] * defines(self.outer, "set_epoch")

    def epochs(self) -> list[int]:
        """The epoch of each part that has a set_epoch, taken as 0 where it does not say."""
        told = (getattr(part, "epoch", 0) for part in self.with_set_epoch)
        return [epoch if type(epoch) is int else 0 for epoch in told]

    def set_epochs(self, epochs: list[int]) -> None:
        for part, epoch in zip(self.with_set_epoch, epochs, strict=True):
            with suppress(Exception):  # It may want other arguments.
                part.set_epoch(epoch)

    @property
    def init_fn_at(self) -> Frame | None:
        function = getattr(self.worker_init_fn, "func", self.worker_init_fn)
        if function is None:
            return None
        function = getattr(function, "__func__", function)
        line = definition(function if type(function) is FunctionType else type(function))
        return line or Frame(type_name(function), 0, "", "", yours=False)

    @property
    def reads_at(self) -> Frame | None:
        """The nearest __getitem__ or __iter__ of the user's, past wrappers such as Subset."""
        name = "__iter__" if self.is_stream else "__getitem__"
        for link in islice(walk(root_links(self.sent)[:1]), _WRAPPERS_SEARCHED):
            method = getattr(type(link.obj), name, None)
            if type(method) is FunctionType and (line := definition(method)):
                return line
        return None

    def describe(self, number: int) -> LoaderFound:
        lone = is_a(self.dataset, TransformCarrier)
        return LoaderFound(
            number=number,
            label=self.label,
            name=type_name(root_of(self.dataset)[1]),
            shape="transform" if lone else "stream" if self.is_stream else "map",
            samples=None if lone else self.samples,
            batches=None if lone else self.batches,
            batch_size=None if lone else self.batch_size,
            workers=self.workers,
            prefetch_factor=self.prefetch_factor,
            persistent_workers=self.persistent_workers,
            pin_memory=self.pin_memory,
            pinned_method=self.context_method or start_method_chosen_by_user(),
            remarks=self.remarks,
            reads_at=self.reads_at,
            timeout=self.timeout,
            for_training=self.for_training,
            drop_last=self.drop_last,
            own_class=type_name(self.outer) if self.has_own_iteration else "",
        )

    def loader(self, workers: int, method: str, indices: Iterable[Any], **changes: Any) -> Any:
        """A stock loader. A stream ignores `indices`."""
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
