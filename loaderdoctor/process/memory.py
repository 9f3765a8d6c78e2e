"""How much memory a process has taken for itself. Any process may use it."""

import ctypes
import sys
from typing import Any


def own_bytes(memory: Any) -> int | None:
    """The resident bytes in psutil's memory_info(), without the pages of mapped files.

    It is None on macOS, which does not tell.
    """
    if hasattr(memory, "shared"):  # Linux
        return int(memory.rss - memory.shared)
    if hasattr(memory, "private"):  # Windows
        return int(memory.private)
    return None


def give_back_freed_memory() -> None:
    """Have glibc return its free pages. A leak would fill those first, and the process not grow."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
