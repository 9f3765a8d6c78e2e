"""Keeps the twins that unpickling makes from acting on the files of their originals.

It runs in a process that loads a pickle of its own objects.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType

from loaderdoctor.internals.patching import replaced
from loaderdoctor.pickling.tracer import Tracer

_RUN_BY_LOADING = ("__reduce__", "__reduce_ex__", "__new__", "__setstate__")
_KNOWN_TO_WRITE_NOTHING = {"numpy", "pandas", "PIL", "torch", *sys.stdlib_module_names}


def _classes_in(tracer: Tracer) -> set[type]:
    """The classes of the objects that loading would make, with their bases."""
    with_hooks = (type(obj) for obj in tracer.tokens if id(obj) in tracer.reduced)
    return {base for cls in {*tracer.plain_types, *with_hooks} for base in cls.__mro__}


def loading_may_write(tracer: Tracer) -> bool:
    """Whether loading runs code that may change a file, such as a __setstate__ that opens a log."""
    hooked = [cls for cls in _classes_in(tracer) if vars(cls).keys() & _RUN_BY_LOADING]
    functions = [reduced.function for reduced in tracer.reduced.values()]
    modules = {str(getattr(code, "__module__", None)) for code in (*hooked, *functions)}
    return any(module.partition(".")[0] not in _KNOWN_TO_WRITE_NOTHING for module in modules)


def _only_in_other_threads(finalizer: Callable[[object], None]) -> Callable[[object], None]:
    loading_thread = threading.get_ident()

    def finalize(obj: object) -> None:
        if threading.get_ident() != loading_thread:
            finalizer(obj)

    return finalize


@contextmanager
def finalizers_skipped(tracer: Tracer) -> Iterator[None]:
    """Free the twins that the block makes without their __del__, which may remove a folder."""
    owners = [cls for cls in _classes_in(tracer) if type(vars(cls).get("__del__")) is FunctionType]
    if not owners:
        yield
        return
    gc.collect()  # The program's own garbage must still be finalized.
    with ExitStack() as stack:
        for cls in owners:
            finalizer = _only_in_other_threads(vars(cls)["__del__"])
            stack.enter_context(replaced(cls, "__del__", finalizer))
        stack.callback(gc.collect)
        yield
