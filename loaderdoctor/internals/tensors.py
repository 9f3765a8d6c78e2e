"""Tensor storage and CUDA state. These work whether or not torch has been imported."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def is_tensor(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(obj), torch.Tensor)


def is_storage(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(obj) is torch.UntypedStorage


def liveness_of(storage: object) -> Callable[[], bool]:
    """A function that tells whether the storage still exists, without keeping it alive."""
    from torch.multiprocessing.reductions import StorageWeakRef

    reference = StorageWeakRef(storage)
    return lambda: not reference.expired()


def on_cuda_use(action: Callable[[], None]) -> None:
    """Call `action` before the calls that make CUDA unusable in forked children."""
    import torch

    def announced(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*arguments: Any, **keywords: Any) -> Any:
            action()
            return original(*arguments, **keywords)

        return call

    torch.cuda._lazy_init = announced(torch.cuda._lazy_init)
    torch.cuda.is_available = announced(torch.cuda.is_available)
