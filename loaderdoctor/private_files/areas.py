"""Which folders a session may really write to, and which the kernel keeps private for it."""

import json
import os
import sys
from contextlib import suppress
from enum import Enum, auto

from loaderdoctor.private_files import system

STORE_VARIABLE = "LOADERDOCTOR_FILES"
WRITABLE_VARIABLE = "LOADERDOCTOR_WRITABLE"
_FILE = "areas.json"
_DOWNLOAD_CACHES = ("huggingface", "torch", "torch_extensions", "triton", "pip", "uv")
"""Other folders that exist in the user's cache folder may hold checkpoints, and are protected."""
_CACHE_VARIABLES = {
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "TORCH_HOME": ("hub",),
    "HF_HUB_CACHE": ("",),
    "HF_DATASETS_CACHE": ("",),
}


class Area(Enum):
    PROTECTED = auto()
    """A change must be redirected into the store."""
    OVERLAID = auto()
    """The kernel redirects a change."""
    SHARED = auto()
    """A change is real: the store itself, devices, caches, and what the user has allowed."""


class Areas:
    """The innermost of the listed folders decides. Whatever is under none of them is protected."""

    def __init__(self, store: str, shared: list[str], protected: list[str]) -> None:
        self.store = store
        self.shared = shared
        self.protected = protected
        self.overlays: dict[str, str] = {}
        """For each folder that has an overlay, the folder in which the kernel keeps its changes."""
        self.mount_namespace = ""
        self.has_user_namespace = False

    @property
    def temporary_folder(self) -> str:
        return os.path.join(self.store, "tmp")

    def overlay_root(self, path: str) -> str | None:
        roots = (root for root in self.overlays if system.is_inside(path, root))
        return max(roots, key=len, default=None)

    def of(self, path: str) -> Area:
        if path.startswith("\\\\.\\"):  # A device or a pipe on Windows.
            return Area.SHARED
        listed = [
            *((folder, Area.OVERLAID) for folder in self.overlays),
            *((folder, Area.SHARED) for folder in self.shared),
            *((folder, Area.PROTECTED) for folder in self.protected),
        ]
        around = [pair for pair in listed if system.is_inside(path, pair[0])]
        return max(around, key=lambda pair: len(pair[0]), default=("", Area.PROTECTED))[1]

    def save(self) -> None:
        with open(os.path.join(self.store, _FILE), "w", encoding="utf-8") as file:
            json.dump(vars(self), file)

    @classmethod
    def saved_in(cls, store: str) -> "Areas":
        areas = cls(store, [], [])
        vars(areas).update(json.loads(system.read_bytes(os.path.join(store, _FILE))))
        return areas


def mount_namespace() -> str:
    with suppress(OSError):
        return system.readlink("/proc/self/ns/mnt")
    return ""


def _holds_more_than_a_cache(folder: str) -> bool:
    """A variable such as XDG_CACHE_HOME may name the project, or a folder above it."""
    here, home = os.getcwd(), os.path.realpath(os.path.expanduser("~"))
    return system.is_inside(here, folder) or system.is_inside(home, folder)


def _cache_folders() -> tuple[list[str], list[str]]:
    """Those that are shared, and what is protected inside them."""
    root = os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    shared, protected = [], []
    if not _holds_more_than_a_cache(root):
        with suppress(OSError):
            os.makedirs(root, exist_ok=True)
            names = set(os.listdir(root)).difference(_DOWNLOAD_CACHES)
            protected = [os.path.join(root, name) for name in sorted(names)]
            shared = [root, *(os.path.join(root, name) for name in _DOWNLOAD_CACHES)]
    for variable, parts in _CACHE_VARIABLES.items():
        if folder := os.environ.get(variable):
            shared += [os.path.join(os.path.expanduser(folder), part) for part in parts]
    shared = [os.path.realpath(folder) for folder in shared if os.path.isdir(folder)]
    return [folder for folder in shared if not _holds_more_than_a_cache(folder)], protected


def writable_folders() -> list[str]:
    """Those that the user has allowed."""
    named = os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep)
    return [os.path.realpath(os.path.expanduser(folder)) for folder in named if folder]


def shared_and_protected(scratch: str) -> tuple[list[str], list[str]]:
    """Settled once, so that what one session downloads is still shared with the next."""
    shared, protected = _cache_folders()
    shared += [os.path.realpath(scratch), *writable_folders()]
    if sys.platform != "win32":
        shared += ["/dev", "/proc", "/sys"]
        protected.append("/dev/shm")
    return list(dict.fromkeys(shared)), [folder for folder in protected if folder not in shared]
