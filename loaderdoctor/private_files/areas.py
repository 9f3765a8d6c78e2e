"""Which folders a session may really write to, and which the kernel keeps private for it.

It runs in a session and in every Python that the session starts. The session server chooses the
folders and saves them, and the supervisor reads them to explain a refused write.
"""

import json
import os
import re
import sys
from contextlib import suppress
from enum import Enum, auto
from hashlib import blake2s

from loaderdoctor.private_files import system

STORE_VARIABLE = "LOADERDOCTOR_FILES"
WRITABLE_VARIABLE = "LOADERDOCTOR_WRITABLE"
STORE_FOLDER = "files"
"""The store's name in a session's folder. It is removed when the session is ended."""
_FILE = "areas.json"
SHARED_MEMORY = "/dev/shm"
"""Unlike the rest of /dev, it holds files."""
SEMAPHORE_OR_TENSOR = re.compile(r"/dev/shm/(sem\.|torch_\d|paddle_\d)")
MOST_MOUNTED_BACK = 500
"""How many entries of one folder may get a mount of their own."""
_HUGGING_FACE_DOWNLOADS = ("hub", "xet")


class Area(Enum):
    """What happens to a change that a session makes in some folder."""

    PROTECTED = auto()
    """A change must be redirected into the store."""
    OVERLAID = auto()
    """The kernel redirects a change."""
    SHARED = auto()
    """A change is real: the store itself, devices, caches, and what the user has allowed."""


class Areas:
    """The folders that are shared or overlaid for one session, and the place of its store.

    The innermost of the listed folders decides. Whatever is under none of them is protected.
    """

    def __init__(self, store: str, shared: list[str]) -> None:
        self.store = store
        self.shared = shared
        self.caches: list[str] = []
        """The shared folders that may only be added to."""
        self.allowed: list[str] = []
        """The shared folders that the user has named."""
        self.overlays: dict[str, str] = {}
        """For each folder that has an overlay, the folder in which the kernel keeps its changes."""
        self.mount_namespace = ""
        self.has_user_namespace = False
        self.server_pid = os.getpid()
        self.has_callers_objects = False
        """Whether the target is a live object, which may share memory or queues with the caller."""

    @property
    def temporary_folder(self) -> str:
        """The session's own temporary folder, in the store."""
        return os.path.join(self.store, "tmp")

    @property
    def scratch_folder(self) -> str:
        """The supervisor's folder, which holds each session's folder, and so the store."""
        return os.path.dirname(os.path.dirname(self.store))

    @property
    def outer_temporary_folder(self) -> str:
        """The user's temporary folder, which holds the scratch folder."""
        return os.path.dirname(self.scratch_folder)

    def holds_scratch_folder(self, path: str) -> bool:
        """Whether it is the scratch folder or lies above it. The view would not outlast it."""
        return system.is_inside(self.scratch_folder, path)

    @property
    def is_all_overlaid(self) -> bool:
        """Whether the kernel keeps native code private, in /dev/shm too."""
        return SHARED_MEMORY in self.overlays

    def overlay_root(self, path: str) -> str | None:
        """The innermost overlaid folder that holds `path`, or None."""
        roots = (root for root in self.overlays if system.is_inside(path, root))
        return max(roots, key=len, default=None)

    def of(self, path: str) -> Area:
        """The area that `path` lies in."""
        if path.startswith("\\\\.\\"):  # A device or a pipe on Windows.
            return Area.SHARED
        listed = [
            *((folder, Area.OVERLAID) for folder in self.overlays),
            *((folder, Area.SHARED) for folder in self.shared),
            (SHARED_MEMORY, Area.PROTECTED),
        ]
        around = [(folder, area) for folder, area in listed if system.is_inside(path, folder)]
        if not around:
            return Area.PROTECTED
        _, innermost_area = max(around, key=lambda pair: len(pair[0]))
        return innermost_area

    def is_in_cache(self, path: str) -> bool:
        """Whether the innermost shared folder that holds `path` is a cache."""
        around = (folder for folder in self.shared if system.is_inside(path, folder))
        return max(around, key=len, default=None) in self.caches

    def is_allowed_by_user(self, path: str) -> bool:
        """Whether it lies in one of the folders that the user has named as writable."""
        if system.is_inside(path, self.scratch_folder) or self.of(path) is not Area.SHARED:
            return False
        return any(system.is_inside(path, folder) for folder in self.allowed)

    def _mark_of(self, path: str) -> str:
        """The file in the store whose presence says that the session added `path` to a cache."""
        return os.path.join(self.store, f"added-{blake2s(os.fsencode(path)).hexdigest()}")

    def note_added(self, path: str) -> None:
        """Record that the session is making `path`, if it lies in a cache."""
        if self.is_in_cache(path):
            system.append_bytes(self._mark_of(path), b"")

    def is_cached_by_others(self, path: str) -> bool:
        """Whether a cache holds `path`, or something in it, that the session did not add."""
        if not self.is_in_cache(path) or not system.exists(path):
            return False
        if not system.exists(self._mark_of(path)):
            return True
        names = system.listdir(path) if system.is_folder(path) else ()
        return any(self.is_cached_by_others(os.path.join(path, name)) for name in names)

    def save(self) -> None:
        """Write these areas into the store, for the session's other processes."""
        with open(os.path.join(self.store, _FILE), "w", encoding="utf-8") as file:
            json.dump(vars(self), file)

    @classmethod
    def saved_in(cls, store: str) -> "Areas":
        areas = cls(store, [])
        vars(areas).update(json.loads(system.read_bytes(os.path.join(store, _FILE))))
        return areas


def mount_namespace() -> str:
    """The name of this process's mount namespace, or "" if the system does not tell."""
    with suppress(OSError):
        return system.readlink("/proc/self/ns/mnt")
    return ""


def _folder_named_by(variable: str, default: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or default)


def _can_keep_as_it_is(cache: str) -> bool:
    """Whether the cache exists, and each entry can get a mount of its own, which a link cannot."""
    try:
        paths = [os.path.join(cache, name) for name in os.listdir(cache)]
    except OSError:
        return False
    return len(paths) <= MOST_MOUNTED_BACK and not any(map(os.path.islink, paths))


def cache_folders() -> list[str]:
    """The caches that a session may really add to. It runs in the session server.

    They hold Hugging Face's downloads, which are large, and which only its own library looks at.
    Any other cache may point to files that are thrown away, or make a script skip a step.
    """
    root = _folder_named_by("XDG_CACHE_HOME", "~/.cache")
    home = _folder_named_by("HF_HOME", os.path.join(root, "huggingface"))
    here = os.getcwd()
    folders = []
    for name in _HUGGING_FACE_DOWNLOADS:
        given = _folder_named_by(f"HF_{name.upper()}_CACHE", os.path.join(home, name))
        folder = os.path.realpath(given)
        is_in_project = system.is_inside(folder, here) and not system.is_inside(root, here)
        is_allowed = any(system.is_inside(folder, above) for above in writable_folders())
        if os.path.basename(given) != name or is_in_project or is_allowed:
            continue
        if _can_keep_as_it_is(folder) and not system.is_inside(here, folder):
            folders.append(folder)
    return folders


def writable_folders() -> list[str]:
    """The folders that the user has allowed a session to change for real."""
    named = os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep)
    return [os.path.realpath(os.path.expanduser(folder)) for folder in named if folder]


def shared_folders(scratch: str) -> list[str]:
    """The folders whose changes are real, apart from caches. It runs in the session server."""
    devices = [] if sys.platform == "win32" else ["/dev", "/proc", "/sys"]
    return [os.path.realpath(scratch), *devices, *writable_folders()]
