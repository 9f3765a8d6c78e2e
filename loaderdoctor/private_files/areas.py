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

from loaderdoctor.private_files import system

STORE_VARIABLE = "LOADERDOCTOR_FILES"
WRITABLE_VARIABLE = "LOADERDOCTOR_WRITABLE"
WAY_OUT = f"Set {WRITABLE_VARIABLE} to a folder that may really be written to"
STORE_FOLDER = "files"
"""The store's name in a session's folder. It is removed when the session is ended."""
_FILE = "areas.json"
GUARDED_FILE = "guarded"
"""It is in the store if the gatekeeper is asked about every write. A shell looks for it."""
SHARED_MEMORY = "/dev/shm"
"""Unlike the rest of /dev, it holds files."""
SEMAPHORE_OR_TENSOR = re.compile(r"/dev/shm/(sem\.|torch_\d|paddle_\d)")


class Area(Enum):
    """What happens to a change that a session makes in some folder."""

    PROTECTED = auto()
    """A change must be redirected into the store."""
    OVERLAID = auto()
    """The kernel redirects a change."""
    SHARED = auto()
    """A change is real: the store itself, devices, and what the user has allowed."""


class Areas:
    """The folders that are shared or overlaid for one session, and the place of its store.

    The innermost of the listed folders decides. Whatever is under none of them is protected.
    """

    def __init__(self, store: str, shared: list[str]) -> None:
        self.store = store
        self.shared = shared
        self.allowed: list[str] = []
        """The shared folders that the user has named."""
        self.overlays: dict[str, str] = {}
        """For each folder that has an overlay, the folder in which the kernel keeps its changes."""
        self.covers_every_mount = False
        """Whether each writable mount has an overlay, and so has the current folder."""
        self.holds_every_write = False
        """Whether the gatekeeper is asked about each, and so about each tensor that is sent."""
        self.mount_namespace = ""
        self.has_user_namespace = False
        self.short_temporary_folder = self.temporary_folder
        """A path to the temporary folder that leaves native code room for the name of a socket."""
        self.server_pid = os.getpid()
        self.has_callers_objects = False
        """Whether it has live objects, which may share memory or queues with the caller."""

    @property
    def temporary_folder(self) -> str:
        """The session's own temporary folder, in the store."""
        return os.path.join(self.store, "tmp")

    @property
    def saved_file(self) -> str:
        """The file that `save` writes as the session starts."""
        return os.path.join(self.store, _FILE)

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

    def location_in_overlay(self, path: str) -> str | None:
        """Where the kernel keeps its copy of `path` once it has one. None without an overlay."""
        if root := self.overlay_root(path):
            return os.path.join(self.overlays[root], os.path.relpath(path, root))
        return None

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

    def is_allowed_by_user(self, path: str) -> bool:
        """Whether it lies in one of the folders that the user has named as writable."""
        if system.is_inside(path, self.scratch_folder) or self.of(path) is not Area.SHARED:
            return False
        return any(system.is_inside(path, folder) for folder in self.allowed)

    def save(self) -> None:
        """Write these areas into the store, for the session's other processes."""
        with open(self.saved_file, "w", encoding="utf-8") as file:
            json.dump(vars(self), file)

    @classmethod
    def saved_in(cls, store: str) -> "Areas":
        areas = cls(store, [])
        vars(areas).update(json.loads(system.read_bytes(areas.saved_file)))
        return areas


def mount_namespace() -> str:
    """The name of this process's mount namespace, or "" if the system does not tell."""
    with suppress(OSError):
        return system.readlink("/proc/self/ns/mnt")
    return ""


def writable_folders() -> list[str]:
    """The folders that the user has allowed a session to change for real."""
    named = os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep)
    return [os.path.realpath(os.path.expanduser(folder)) for folder in named if folder]


def shared_folders(scratch: str) -> list[str]:
    """The folders whose changes are real. It runs in the session server."""
    devices = [] if sys.platform == "win32" else ["/dev", "/proc", "/sys"]
    return [os.path.realpath(scratch), *devices, *writable_folders()]
