"""Tensor storage and CUDA state. These work whether or not torch has been imported."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from loaderdoctor.internals.patching import call_before


def is_tensor(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(obj), torch.Tensor)


def without_hooks() -> AbstractContextManager[None]:
    """A subclass's __torch_function__ runs for every attribute, and a lazy parameter's raises."""
    return sys.modules["torch"]._C.DisableTorchFunction()


def native_attribute(tensor: Any, name: str) -> Any:
    """As torch has it, whatever a subclass overrides. No data is read."""
    with without_hooks():
        return getattr(sys.modules["torch"].Tensor, name).__get__(tensor)


def is_dense(tensor: Any) -> bool:
    """Not sparse or nested, and not a subclass that keeps its data elsewhere, such as DTensor."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return native_attribute(tensor, "layout") is torch.strided and not native_attribute(
        tensor, "is_nested"
    )


def is_on_device(obj: object) -> bool:
    return is_tensor(obj) and not native_attribute(obj, "is_cpu")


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

    call_before(torch.cuda, "_lazy_init", action)
    call_before(torch.cuda, "is_available", action)


def use_gpu_when_cuda_starts(number: int) -> None:
    """torch.cuda.set_device would start CUDA now, and make it unusable in forked workers."""
    import torch

    torch.cuda._lazy_call(lambda: torch.cuda.set_device(number))
