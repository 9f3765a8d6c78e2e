"""Whether a write to an object is seen by other processes. Any process may use it."""

from loaderdoctor.frameworks.pytorch.tensors import is_on_device
from loaderdoctor.objects.arrays import is_shared

# By name: importing multiprocessing.managers would make views of a dict picklable for the user.
_PROXY = ("multiprocessing.managers", "BaseProxy")
_BLOCK = ("multiprocessing.shared_memory", "SharedMemory")
_SEMAPHORE = ("multiprocessing.synchronize", "SemLock")


def _classes_of(obj: object) -> set[tuple[str, str]]:
    return {(cls.__module__, cls.__name__) for cls in type(obj).__mro__}


def is_proxy(obj: object) -> bool:
    """Whether it stands for an object in a manager's process."""
    return _PROXY in _classes_of(obj)


def is_semaphore(obj: object) -> bool:
    """Whether it is a lock or a semaphore of multiprocessing."""
    return _SEMAPHORE in _classes_of(obj)


def reaches_other_processes(obj: object) -> bool:
    """Whether it is a shared array, a ctypes value, shared memory or a manager's proxy."""
    classes = _classes_of(obj)
    is_raw_value = any(module == "_ctypes" for module, _ in classes)
    is_shared_array = is_shared(obj) and not is_on_device(obj)
    return is_shared_array or is_raw_value or _BLOCK in classes or _PROXY in classes
