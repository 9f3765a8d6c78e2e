"""Whether a write to an object is seen by other processes."""

import multiprocessing.managers
import multiprocessing.shared_memory

from loaderdoctor.frameworks.pytorch.tensors import is_on_device
from loaderdoctor.objects.arrays import is_shared
from loaderdoctor.objects.walk import is_a

_REACH_OTHER_PROCESSES = (
    multiprocessing.managers.BaseProxy,
    multiprocessing.shared_memory.SharedMemory,
)


def reaches_other_processes(obj: object) -> bool:
    is_raw_value = any(cls.__module__ == "_ctypes" for cls in type(obj).__mro__)
    is_shared_array = is_shared(obj) and not is_on_device(obj)
    return is_shared_array or is_raw_value or is_a(obj, _REACH_OTHER_PROCESSES)
