"""Gives torch's compilers folders in the store, as without an overlay they cannot see the view.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import os
from hashlib import blake2s
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Area
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.native_paths import NativePaths
from loaderdoctor.private_files.replacing import Original

_OUTPUT_PATH = "aot_inductor.output_path"
_BUILT_FILES = (".o", ".obj", ".so", ".pyd", ".ninja", ".ninja_log", ".ninja_deps")


class Compilers:
    """Replacements for the functions of torch that choose where a compiler writes."""

    def __init__(self, changes: Changes) -> None:
        self._areas = changes.areas
        self._paths = NativePaths(changes)

    def _folder_in_place_of(self, folder: str) -> str:
        """A folder in the store, or the same one if it may really be written."""
        path = os.path.realpath(folder)
        if self._areas.of(path) is Area.SHARED:
            return path
        key = blake2s(os.fsencode(path), digest_size=8).hexdigest()
        own = os.path.join(self._areas.temporary_folder, f"compiled-{key}")
        system.make_folders(own)
        return own

    def cache_folder(self, original: Original) -> str:
        """Replaces the functions that name torch.compile's caches."""
        return self._folder_in_place_of(original())

    def compile_ahead(self, original: Original, *given: Any, **keywords: Any) -> Any:
        """Replaces AOTInductor's compile, whose options may name a library or a folder to write."""
        options = keywords.get("config_patches") or {}
        if path := options.get(_OUTPUT_PATH):
            folder, name = os.path.split(path)
            own = os.path.join(self._folder_in_place_of(folder), name)
            keywords["config_patches"] = {**options, _OUTPUT_PATH: own}
        return original(*given, **keywords)

    def build_extension(self, original: Original, *given: Any, **keywords: Any) -> Any:
        """Replaces the build behind cpp_extension's `load` and `load_inline`."""
        import inspect
        import shutil

        call = inspect.signature(original).bind(*given, **keywords)
        folder = call.arguments["build_directory"]
        own = self._folder_in_place_of(folder)
        if not os.listdir(own):  # With the last build and its times, ninja compiles nothing again.
            for name in os.listdir(folder):
                if name.endswith(_BUILT_FILES):
                    shutil.copy2(os.path.join(folder, name), own)
        call.arguments["build_directory"] = own
        call.arguments["sources"] = list(map(self._paths.to_read, call.arguments["sources"]))
        return original(*call.args, **call.kwargs)
