"""What os.scandir gives for a folder in which the session has changed something.

It runs in a session and in every Python that the session starts.
"""

import functools
import os
import stat
from collections.abc import Callable, Iterable
from typing import NoReturn


class ListedEntry:
    """A stand-in for os.DirEntry, which Python code cannot make."""

    def __init__(
        self, name: str | bytes, path: str | bytes, status: Callable[[bool], os.stat_result]
    ) -> None:
        """`status` returns the entry's stat. Its argument says whether to follow a link."""
        self.name = name
        self.path = path
        self._status = functools.cache(status)  # As a DirEntry keeps it.

    def __fspath__(self) -> str | bytes:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle '{os.name}.DirEntry' object")

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._status(follow_symlinks)

    def _mode_passes(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._mode_passes(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._mode_passes(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._mode_passes(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class Listing:
    """A stand-in for the iterator of os.scandir. It can be closed, also by a `with` block."""

    def __init__(self, entries: Iterable[ListedEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Listing":
        return self

    def __next__(self) -> ListedEntry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
