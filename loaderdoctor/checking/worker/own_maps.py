"""Sees a write to a map that the private view could not share. It runs in each reading process."""

import os

import psutil

from loaderdoctor.private_files.mapping import mapped_privately


def large_file_written() -> str | None:
    """The name of such a map's file. A page that has been written is anonymous."""
    if not mapped_privately:
        return None
    written = (one.path for one in psutil.Process().memory_maps() if one.anonymous)
    return min(mapped_privately.intersection(map(os.path.basename, written)), default=None)
