"""Looks at torch's tensors, storages and CUDA state. Any process may use it.

These functions work whether or not torch has been imported.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from loaderdoctor.internals.patching import call_before


def _torch() -> Any:
    return sys.modules["torch"]


def is_tensor(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(obj), torch.Tensor)


def without_hooks() -> AbstractContextManager[None]:
    """A context in which no tensor's __torch_function__ runs.

    A subclass's __torch_function__ runs for every attribute, and a lazy parameter's raises.
    """
    return _torch()._C.DisableTorchFunction()


def native_attribute(tensor: Any, name: str) -> Any:
    """A tensor's attribute as torch has it, whatever a subclass overrides. No data is read."""
    with without_hooks():
        return getattr(_torch().Tensor, name).__get__(tensor)


def version_of(tensor: Any) -> int:
    """The tensor's count of changes in place. One made in inference mode keeps none, and gets 0."""
    try:
        return int(native_attribute(tensor, "_version"))
    except RuntimeError:
        return 0


def is_dense(tensor: Any) -> bool:
    """Whether the tensor is one strided block of its own.

    It is not if it is sparse or nested, or of a subclass that keeps its data elsewhere, such as
    DTensor.
    """
    torch = _torch()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_strided = native_attribute(tensor, "layout") is torch.strided
    return is_strided and not native_attribute(tensor, "is_nested")


def is_on_device(obj: object) -> bool:
    """Whether the object is a tensor that is not on the CPU."""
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
    if "torch" in sys.modules:
        for name in ("_lazy_init", "is_available"):
            call_before(_torch().cuda, name, action)


def refuse_cuda_as_after_fork() -> None:
    """Make torch raise on any use of a GPU, as it does once the parent process has touched one."""
    for kind in ("cuda", "xpu"):
        if module := getattr(sys.modules.get("torch"), kind, None):
            module._is_in_bad_fork = lambda: True


def raw_bytes(tensor: Any) -> bytes:
    """A copy of the data of a dense tensor on the CPU."""
    # Not through .numpy(), which would forbid the user's code to resize the tensor afterwards.
    with without_hooks():
        dense = _torch().Tensor.detach(tensor).resolve_conj().contiguous()
        # Sharded training frees a parameter's storage, and leaves its shape.
        size = min(dense.numel() * dense.element_size(), dense.untyped_storage().nbytes())
        return ctypes.string_at(dense.data_ptr(), size)


def default_dtype() -> object:
    """torch's default dtype, or None if torch has not been imported."""
    return _torch().get_default_dtype() if "torch" in sys.modules else None


def is_dtype(obj: object) -> bool:
    return "torch" in sys.modules and type(obj) is _torch().dtype


def set_threads(count: int) -> int:
    """Set torch's number of threads, and return the number that there were."""
    if "torch" not in sys.modules:
        return count
    before = int(_torch().get_num_threads())
    _torch().set_num_threads(count)
    return before


def are_shared_by_descriptor() -> bool:
    """Whether torch sends tensors to other processes as file descriptors."""
    sharing = sys.modules.get("torch.multiprocessing")
    return sharing is not None and sharing.get_sharing_strategy() == "file_descriptor"


def plain_tensor_class() -> type | None:
    """torch.Tensor, or None if torch has not been imported."""
    return getattr(sys.modules.get("torch"), "Tensor", None)


def has_started_cuda() -> bool:
    return "torch" in sys.modules and bool(_torch().cuda.is_initialized())


def may_use_a_gpu() -> bool:
    """Whether torch may be a GPU build.

    An imported CPU build is not, whatever drivers there are.
    """
    if "torch" not in sys.modules:
        return True
    return any(getattr(_torch().version, name, None) for name in ("cuda", "hip", "xpu"))


def _typed_storage(storage: Any, dtype: Any) -> Any:
    """A storage of that dtype over the same memory. A pickle calls this as it loads."""
    untyped = getattr(storage, "_untyped_storage", storage)
    return _torch().storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


class SharedStorages:
    """Has one pickler write a storage once. Plain pickle writes it whole for each view of it."""

    def __init__(self) -> None:
        self._by_address: dict[int, Any] = {}

    def reduce(self, obj: Any) -> Any:
        """A reduce value that refers to a storage written before, or None for anything else."""
        if "torch" not in sys.modules or type(obj) is not _torch().storage.TypedStorage:
            return None
        first = self._by_address.setdefault(obj._untyped_storage._cdata, obj)
        return None if obj is first else (_typed_storage, (first, obj.dtype))
