"""Memory maps of a large file that the program opened for update, and that was not copied.

It runs in a session and in every Python that the session starts.
"""

import functools
import mmap
import os
import sys
from typing import Any

from loaderdoctor.private_files.unseen_writes import mapped_privately
from loaderdoctor.private_files.view import path_of_descriptor


@functools.cache
def map_read_only_files_privately() -> None:
    """Replace mmap.mmap with one that maps copy-on-write where a writable map is refused.

    np.memmap asks for a writable map by default, even if the program only reads it.
    """
    real: Any = mmap.mmap

    class AnyMap(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, real)

    class Map(real, metaclass=AnyMap):
        def __new__(cls, fileno: int, length: int, *arguments: Any, **keywords: Any) -> Any:
            try:
                return real(fileno, length, *arguments, **keywords)
            except PermissionError:
                if sys.platform == "linux":
                    mapped_privately.add(os.path.basename(path_of_descriptor(fileno)))
                offset = keywords.get("offset", 0)
                return real(fileno, length, access=mmap.ACCESS_COPY, offset=offset)

    vars(mmap)["mmap"] = Map
