"""Tensors and NumPy arrays, seen the same way. Neither library is imported for this."""

import ctypes
import mmap
import sys
from typing import Any

from loaderdoctor.internals.tensors import is_tensor
from loaderdoctor.objects.walk import is_a


def is_numpy(obj: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(obj, (numpy.ndarray, numpy.generic))


def is_array(obj: Any) -> bool:
    """A dense block of numbers with a shape."""
    if is_tensor(obj):
        return obj.layout is sys.modules["torch"].strided and not (obj.is_nested or obj.is_meta)
    return is_numpy(obj) and not obj.dtype.hasobject


def byte_count(array: Any) -> int:
    return int(array.numel() * array.element_size() if is_tensor(array) else array.nbytes)


def raw_bytes(array: Any) -> bytes:
    if not is_tensor(array):
        return bytes(array.tobytes())
    # Not through .numpy(), which would forbid the user's code to resize the tensor afterwards.
    dense = array.detach().cpu().resolve_conj().contiguous()
    return ctypes.string_at(dense.data_ptr(), byte_count(dense))


def memory_span(array: Any) -> tuple[int, int]:
    """Where its first element is, and where its last one would end if it were contiguous."""
    start = array.data_ptr() if is_tensor(array) else array.__array_interface__["data"][0]
    return start, start + byte_count(array)


def is_shared(obj: Any) -> bool:
    """Whether a write to it reaches other processes."""
    if is_tensor(obj):
        return bool(obj.is_shared())
    while is_numpy(obj) and obj.base is not None:
        obj = obj.base
    return is_tensor(obj) and obj.is_shared() or is_a(obj, (mmap.mmap, memoryview, ctypes.Array))
