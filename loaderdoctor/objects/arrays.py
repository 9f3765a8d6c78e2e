"""Tensors and NumPy arrays, seen the same way. Any process may use it.

Neither library is imported for this. No method of a subclass is called, and data is read only on
the CPU: a forked worker that touched a model's weights on a GPU would fail, through no fault of the
loader.
"""

import ctypes
import math
import mmap
import sys
from typing import Any

from loaderdoctor.frameworks.pytorch import tensors
from loaderdoctor.frameworks.pytorch.tensors import is_tensor, native_attribute
from loaderdoctor.model.frameworks import MINDSPORE, PADDLE
from loaderdoctor.objects.kinds import derives_from
from loaderdoctor.objects.walk import is_a


def is_numpy(obj: object) -> bool:
    """Whether the object is a NumPy array or scalar."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(obj, (numpy.ndarray, numpy.generic))


def is_other_tensor(obj: object) -> bool:
    """Whether the object is a tensor of Paddle's or MindSpore's."""
    return type(obj).__name__ == "Tensor" and derives_from(obj, "Tensor", PADDLE, MINDSPORE)


def plain_numpy(obj: Any) -> Any:
    """The object as a plain ndarray: a view without its subclass."""
    return sys.modules["numpy"].asarray(obj)


def is_array(obj: Any) -> bool:
    """Whether the object is a dense block of numbers with a shape, on any device."""
    if is_tensor(obj):
        return tensors.is_dense(obj)
    return is_other_tensor(obj) or (is_numpy(obj) and not plain_numpy(obj).dtype.hasobject)


def is_readable(obj: Any) -> bool:
    """Whether the object is an array on the CPU, whose data may be read."""
    if is_other_tensor(obj):
        return "cpu" in str(getattr(obj, "place", None) or obj.device).lower()
    return is_array(obj) and not tensors.is_on_device(obj)


def shape_of(array: Any) -> tuple[int, ...]:
    if is_other_tensor(array):
        return tuple(array.shape)
    return tuple(native_attribute(array, "shape") if is_tensor(array) else plain_numpy(array).shape)


def byte_count(array: Any) -> int:
    """The bytes of the array's own elements, whatever the size of its storage."""
    if is_other_tensor(array):
        return math.prod(array.shape) * int(getattr(array, "itemsize", 0) or array.element_size())
    if not is_tensor(array):
        return int(plain_numpy(array).nbytes)
    return math.prod(shape_of(array)) * int(native_attribute(array, "dtype").itemsize)


def raw_bytes(array: Any) -> bytes:
    """A copy of the data of an array that `is_readable`."""
    return tensors.raw_bytes(array) if is_tensor(array) else bytes(plain_numpy(array).tobytes())


def storage_of(tensor: Any) -> Any:
    """The untyped storage of a torch tensor."""
    return native_attribute(tensor, "data").untyped_storage()


def memory_span(array: Any) -> tuple[int, int]:
    """The address of its first element, and where its last would end if it were contiguous."""
    if is_tensor(array):
        start = native_attribute(array, "data").data_ptr()
    elif is_other_tensor(array):  # Its data can be had only as a copy.
        return id(array), id(array) + 1
    else:
        start = plain_numpy(array).__array_interface__["data"][0]
    return start, start + byte_count(array)


def owner_of_memory(array: Any) -> Any:
    """The NumPy array itself, or else the array, tensor or buffer that it is a view of."""
    ndarray = sys.modules["numpy"].ndarray
    while is_a(array, ndarray) and (base := ndarray.base.__get__(array)) is not None:
        array = base
    return array


def is_shared(obj: Any) -> bool:
    """Whether the object is an array or buffer in which a write may reach other processes."""
    if is_numpy(obj):
        obj = owner_of_memory(obj)
    if is_tensor(obj):
        return not is_readable(obj) or bool(storage_of(obj).is_shared())
    return is_a(obj, (mmap.mmap, memoryview, ctypes.Array))
