"""The files to which this process may have written what a later read does not see.

Samples that then fail or differ are no finding. It runs in a session and in every Python that the
session starts.
"""

import os
import sys

mapped_privately: set[str] = set()
"""On Linux, the names of the large files in whose maps this process keeps its changes to itself."""
not_appended_to: set[str] = set()
"""The names of the large files whose new lines were dropped."""
copied_while_mapped: set[str] = set()
"""On Linux, the names of the files that were copied, and whose earlier maps show the originals."""
named_to_a_shell: set[str] = set()
"""The names of the files that were replaced, and whose originals another program may have read."""
failed_programs: list[int] = []
"""Without an overlay, the exit status of each program that failed. It may have been refused."""


def note_copy(location: str) -> None:
    """Remember the file if this process has a map of it that can only be read."""
    if sys.platform == "linux":
        ending = b" " + os.fsencode(location) + b"\n"
        with open("/proc/self/maps", "rb") as maps:
            if any(line.endswith(ending) and b" r--s " in line for line in maps):
                copied_while_mapped.add(os.path.basename(location))
