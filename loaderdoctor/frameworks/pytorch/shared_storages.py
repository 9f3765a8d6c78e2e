"""Tells workers where a shared storage's copy is. It runs in a forked session."""

import sys
from typing import Any


def rename_blocks(new_names: dict[bytes, bytes]) -> None:
    """Under the file_system strategy, have workers open other blocks in place of these."""
    storage_class = sys.modules["torch"].UntypedStorage
    share = storage_class._share_filename_cpu_

    def share_by_new_name(*arguments: Any, **keywords: Any) -> tuple[bytes, bytes, int]:
        manager, name, size = share(*arguments, **keywords)
        return manager, new_names.get(name, name), size

    storage_class._share_filename_cpu_ = share_by_new_name
