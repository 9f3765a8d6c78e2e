"""Tensors and NumPy arrays, seen the same way. Neither library is imported for this."""

import ctypes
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
