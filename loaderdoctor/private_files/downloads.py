"""Lets the sessions of one run share their downloads from the Hugging Face Hub.

The Hub's cache is as private as any other folder, since a script may take any name in it for a
finished download. So each file is also kept in the scratch folder, for later sessions.

It runs in a session and in every Python that the session starts.
"""

import os
import shutil
import sys
from functools import partial
from typing import Any

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.replacing import Original, replace_function

_SETTINGS_MODULE = "huggingface_hub.constants"
_DOWNLOADING_MODULE = "huggingface_hub.file_download"


def _switch_off_native_downloaders() -> None:
    """Have the library download in Python, where each write can be redirected."""
    settings = vars(sys.modules[_SETTINGS_MODULE])
    settings.update(HF_HUB_DISABLE_XET=True, HF_HUB_ENABLE_HF_TRANSFER=False)


def _download_once(scratch: str, original: Original, *arguments: Any, **keywords: Any) -> None:
    """Replaces the download of one file. In the cache, its name is a hash of its contents."""
    blob = keywords.get("destination_path")
    if not blob or blob.parent.name != "blobs" or blob.exists():
        original(*arguments, **keywords)
        return
    kept = os.path.join(scratch, f"download-{blob.name}")
    if os.path.exists(kept):
        shutil.copyfile(kept, blob)
        return
    original(*arguments, **keywords)
    partial_copy = f"{kept}.{os.urandom(4).hex()}"  # The session may be ended at any moment.
    shutil.copyfile(blob, partial_copy)
    os.replace(partial_copy, kept)


def install(areas: Areas) -> None:
    """Have the library's downloads replaced, now or when it is imported."""

    def replace_download() -> None:
        download = partial(_download_once, areas.scratch_folder)
        replace_function(sys.modules[_DOWNLOADING_MODULE], "_download_to_tmp_and_move", download)

    when_imported(_SETTINGS_MODULE, _switch_off_native_downloaders)
    when_imported(_DOWNLOADING_MODULE, replace_download)
