"""Which folders a session may really write to, and which the kernel keeps private for it."""

import json
import os
import re
import stat
import sys
import time
from contextlib import suppress
from enum import Enum, auto
from importlib.util import find_spec

from loaderdoctor.private_files import system

STORE_VARIABLE = "LOADERDOCTOR_FILES"
WRITABLE_VARIABLE = "LOADERDOCTOR_WRITABLE"
_FILE = "areas.json"
SHARED_MEMORY = "/dev/shm"
"""Unlike the rest of /dev, it holds files."""
_HUGGING_FACE_DOWNLOADS = ("hub", "xet")
_NAME_OF_A_CACHE = re.compile(r"cache|huggingface|(?<![a-z])(hf|hub|xet)(?![a-z])", re.IGNORECASE)


class Area(Enum):
    PROTECTED = auto()
    """A change must be redirected into the store."""
    OVERLAID = auto()
    """The kernel redirects a change."""
    SHARED = auto()
    """A change is real: the store itself, devices, caches, and what the user has allowed."""


class Areas:
    """The innermost of the listed folders decides. Whatever is under none of them is protected."""

    def __init__(self, store: str, shared: list[str]) -> None:
        self.store = store
        self.shared = shared
        self.caches: list[str] = []
        """The shared folders that may only be added to."""
        self.began_at = time.time()
        self.overlays: dict[str, str] = {}
        """For each folder that has an overlay, the folder in which the kernel keeps its changes."""
        self.mount_namespace = ""
        self.has_user_namespace = False

    @property
    def temporary_folder(self) -> str:
        return os.path.join(self.store, "tmp")

    @property
    def outer_temporary_folder(self) -> str:
        """The user's own, which holds the scratch folder, the session's folder and the store."""
        return os.path.dirname(os.path.dirname(os.path.dirname(self.store)))

    def overlay_root(self, path: str) -> str | None:
        roots = (root for root in self.overlays if system.is_inside(path, root))
        return max(roots, key=len, default=None)

    def of(self, path: str) -> Area:
        if path.startswith("\\\\.\\"):  # A device or a pipe on Windows.
            return Area.SHARED
        listed = [
            *((folder, Area.OVERLAID) for folder in self.overlays),
            *((folder, Area.SHARED) for folder in self.shared),
            (SHARED_MEMORY, Area.PROTECTED),
        ]
        around = [pair for pair in listed if system.is_inside(path, pair[0])]
        return max(around, key=lambda pair: len(pair[0]), default=("", Area.PROTECTED))[1]

    def is_in_cache(self, path: str) -> bool:
        around = (folder for folder in self.shared if system.is_inside(path, folder))
        return max(around, key=len, default=None) in self.caches

    def was_cached_before(self, path: str) -> bool:
        """An empty file is left out: it is a lock, which a real job's download must share."""
        if not self.is_in_cache(path) or not system.exists(path):
            return False
        status = system.lstat(path)
        is_lock = stat.S_ISREG(status.st_mode) and not status.st_size
        if status.st_ctime < self.began_at and not is_lock:
            return True
        names = system.listdir(path) if stat.S_ISDIR(status.st_mode) else ()
        return any(self.was_cached_before(os.path.join(path, name)) for name in names)

    def save(self) -> None:
        with open(os.path.join(self.store, _FILE), "w", encoding="utf-8") as file:
            json.dump(vars(self), file)

    @classmethod
    def saved_in(cls, store: str) -> "Areas":
        areas = cls(store, [])
        vars(areas).update(json.loads(system.read_bytes(os.path.join(store, _FILE))))
        return areas


def mount_namespace() -> str:
    with suppress(OSError):
        return system.readlink("/proc/self/ns/mnt")
    return ""


def _may_hold_more_than_a_cache(folder: str) -> bool:
    """A variable such as HF_HUB_CACHE may name the project, or its own `models` folder."""
    here, home = os.getcwd(), os.path.realpath(os.path.expanduser("~"))
    is_above = system.is_inside(here, folder) or system.is_inside(home, folder)
    return is_above or os.path.dirname(folder) == here


def _is_named_like_a_cache(folder: str) -> bool:
    """With HF_HUB_CACHE=/workspace/models, that folder is likely to hold the user's own too."""
    above, name = os.path.split(os.path.abspath(folder))
    return bool(_NAME_OF_A_CACHE.search(f"{os.path.basename(above)}/{name}"))


def _folder_named_by(variable: str, default: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or default)


def _hugging_face_folders(root: str) -> list[str]:
    """They are made if their home exists, as the kernel can be told only of a folder that does."""
    home = _folder_named_by("HF_HOME", os.path.join(root, "huggingface"))
    folders = [
        _folder_named_by(f"HF_{name.upper()}_CACHE", os.path.join(home, name))
        for name in _HUGGING_FACE_DOWNLOADS
    ]
    here = os.getcwd()
    is_in_project = system.is_inside(os.path.realpath(home), here)
    if not is_in_project or system.is_inside(root, here):
        for folder in folders:
            if os.path.dirname(folder) == home:
                with suppress(OSError):
                    os.mkdir(folder)
    return folders


def cache_folders() -> list[str]:
    """Only those that hold nothing but downloads, which are the same whoever fetches them.

    What a program computes and caches may depend on files that are thrown away, so it is private.
    """
    root = _folder_named_by("XDG_CACHE_HOME", "~/.cache")
    torch_home = _folder_named_by("TORCH_HOME", os.path.join(root, "torch"))
    downloads = [os.path.join(torch_home, "hub", "checkpoints")]
    if find_spec("huggingface_hub"):
        downloads += _hugging_face_folders(root)
    folders = [
        os.path.realpath(folder)
        for folder in downloads
        if os.path.isdir(folder) and _is_named_like_a_cache(folder)
    ]
    allowed = writable_folders()
    return [
        folder
        for folder in folders
        if not _may_hold_more_than_a_cache(folder)
        if not any(system.is_inside(folder, above) for above in allowed)
    ]


def writable_folders() -> list[str]:
    """Those that the user has allowed."""
    named = os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep)
    return [os.path.realpath(os.path.expanduser(folder)) for folder in named if folder]


def shared_folders(scratch: str) -> list[str]:
    """Apart from the caches."""
    devices = [] if sys.platform == "win32" else ["/dev", "/proc", "/sys"]
    return [os.path.realpath(scratch), *devices, *writable_folders()]
