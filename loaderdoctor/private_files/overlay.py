"""Mounts a copy-on-write overlay over the machine's folders, for this process and its children.

That gives shell scripts and native code the session's private view too. It needs a mount namespace,
which default Docker and some distributions forbid.

It runs in a session's first process, apart from `works_in`, which runs in the session server.
"""

import ctypes
import os
import re
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from loaderdoctor.private_files import landlock, system
from loaderdoctor.private_files.areas import (
    SEMAPHORE_OR_TENSOR,
    SHARED_MEMORY,
    Area,
    Areas,
    mount_namespace,
)

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_NO_CAPABILITIES = bytes(24)
_CAPABILITY_VERSION = 0x20080522
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
"""Any other may be on a server that does not answer, so Landlock guards it if it can."""
_ANSWER_SECONDS = 2.0
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/run")
_BOOT_PARTITIONS = {"/boot", "/boot/efi", "/efi"}
_REMOVABLE_DISKS = ("/run/media", "/run/mount")
_MPS_FOLDER = "/tmp/nvidia-mps"
_MOST_FOLDERS_IN_ONE = 100
_MOST_MOUNTED_BACK = 500


class _Mount(NamedTuple):
    """One line of the kernel's table of mounts."""

    file_system: str
    is_read_only: bool


def _raise_if_failed(result: int) -> None:
    """Raise the OSError for errno, unless the C function returned 0."""
    if result:
        raise system.error(ctypes.get_errno())


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    library = ctypes.CDLL(None, use_errno=True)
    _raise_if_failed(library.mount(*texts, ctypes.c_ulong(flags), options.encode()))


def _enter_namespace() -> bool:
    """Enter a new mount namespace, and return whether that took a user namespace too.

    In a user namespace, only our own user and group exist.
    """
    library = ctypes.CDLL(None, use_errno=True)
    user, group = os.geteuid(), os.getegid()
    is_privileged = library.unshare(_CLONE_NEWNS) == 0
    if not is_privileged:
        if user == 0:  # Root would lose the right to read other users' files.
            raise system.error(ctypes.get_errno())
        _raise_if_failed(library.unshare(_CLONE_NEWNS | _CLONE_NEWUSER))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("", "/", "", _MS_REC | _MS_SLAVE)  # Or our mounts would appear outside.
    return not is_privileged


def _drop_capabilities() -> None:
    """Give up all of this process's capabilities.

    A user namespace grants them all, so a read-only file would be writable.
    """
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    _raise_if_failed(ctypes.CDLL(None, use_errno=True).capset(header, _NO_CAPABILITIES))


def _mounts() -> dict[str, _Mount]:
    """This process's mounts, by the folder that each is mounted on."""
    mounts = {}
    with open("/proc/self/mounts", errors="surrogateescape") as table:
        for line in table:
            _, escaped, file_system, options, *_ = line.split(" ")
            folder = re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), escaped)
            mounts[folder] = _Mount(file_system, options.split(",")[0] == "ro")
    return mounts


def _folders_without_mounts(folder: str, mounts: dict[str, _Mount]) -> Iterator[str]:
    """The largest folders at or under `folder` that have no mount below them.

    An overlay would hide a mount below it, so such a folder's children are taken instead. Of
    too many, as in a shared /home, only those are taken that lead to the folders in use.
    """
    if not any(other != folder and system.is_inside(other, folder) for other in mounts):
        yield folder
        return
    with suppress(OSError), os.scandir(folder) as entries:
        unmounted = (entry for entry in entries if entry.path not in mounts)
        children = [entry.path for entry in unmounted if entry.is_dir(follow_symlinks=False)]
        if len(children) > _MOST_FOLDERS_IN_ONE:
            in_use = [os.getcwd(), os.path.realpath(os.path.expanduser("~"))]
            children = [
                child for child in children if any(system.is_inside(one, child) for one in in_use)
            ]
        for child in children:
            yield from _folders_without_mounts(child, mounts)


def _callers_shared_memory(areas: Areas) -> list[str]:
    """The semaphores and tensors in /dev/shm, which a live object's workers may open by name."""
    if not (areas.has_callers_objects and system.is_folder(SHARED_MEMORY)):
        return []
    paths = (os.path.join(SHARED_MEMORY, name) for name in os.listdir(SHARED_MEMORY))
    return list(filter(SEMAPHORE_OR_TENSOR.match, paths))


def _shared_memory_to_overlay(areas: Areas) -> list[str]:
    """All of /dev/shm, or only the folders in it, where datasets are staged.

    The files at its top stay real if too many would have to be mounted back, or if the server of
    NVIDIA's Multi-Process Service shares some.
    """
    if not system.is_folder(SHARED_MEMORY):
        return []
    uses_mps = "CUDA_MPS_PIPE_DIRECTORY" in os.environ or os.path.exists(_MPS_FOLDER)
    if len(_callers_shared_memory(areas)) <= _MOST_MOUNTED_BACK and not uses_mps:
        return [SHARED_MEMORY]
    with suppress(OSError), os.scandir(SHARED_MEMORY) as entries:
        return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def _keep_in_memory(layers: str) -> None:
    """Make `layers` a tmpfs of the size of /dev/shm, so that batches meet the same limit.

    It is freed when the session's last process ends.
    """
    usage = os.statvfs(SHARED_MEMORY)
    os.makedirs(layers)
    _mount("tmpfs", layers, "tmpfs", 0, f"size={usage.f_blocks * usage.f_frsize}")


def _is_in_system(folder: str) -> bool:
    is_a_disk = any(system.is_inside(folder, other) for other in _REMOVABLE_DISKS)
    return not is_a_disk and any(system.is_inside(folder, other) for other in _SYSTEM_FOLDERS)


def _those_that_answer(folders: list[str]) -> list[str]:
    """The folders whose server answers soon. Nothing can be written to the others anyway."""
    answered = []

    def ask(folder: str) -> None:
        with suppress(OSError):
            os.statvfs(folder)
            answered.append(folder)

    threads = [threading.Thread(target=ask, args=(one,), daemon=True) for one in folders]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _ANSWER_SECONDS
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return list(answered)


def _writable_network_mounts(mounts: dict[str, _Mount]) -> list[str]:
    return [
        top
        for top, mount in mounts.items()
        if mount.file_system not in _LOCAL_FILE_SYSTEMS
        if not (mount.is_read_only or _is_in_system(top))
    ]


def _network_mounts_to_overlay(mounts: dict[str, _Mount]) -> list[str]:
    """The one that we run in. Without Landlock, also each other that could be written to."""
    here = os.getcwd()
    mounts_around = (folder for folder in mounts if system.is_inside(here, folder))
    current = max(mounts_around, key=len, default="/")
    if landlock.is_available():
        return [current]
    others = [
        top for top in _writable_network_mounts(mounts) if mounts[top].file_system != "autofs"
    ]
    return [current, *_those_that_answer(others)]


def _folders_to_overlay(areas: Areas, mounts: dict[str, _Mount], network: list[str]) -> list[str]:
    """The protected folders of /dev/shm, and of writable mounts that are local or in `network`."""
    folders = [
        path for path in _shared_memory_to_overlay(areas) if areas.of(path) is Area.PROTECTED
    ]
    for top, mount in mounts.items():
        if mount.is_read_only or not (mount.file_system in _LOCAL_FILE_SYSTEMS or top in network):
            continue
        for folder in _folders_without_mounts(top, mounts):
            if folder == "/" or areas.of(folder) is not Area.PROTECTED:
                continue
            if system.is_folder(folder) and not _is_in_system(folder):
                folders.append(folder)
    return folders


def _listening_sockets() -> set[str]:
    """The paths of the machine's Unix sockets.

    A socket cannot be reached through an overlay, so each is mounted back over it.
    """
    with suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {line.rstrip("\n").split(None, 7)[-1] for line in table}
        return {os.path.realpath(path) for path in paths if os.path.isabs(path)}
    return set()


def _sockets_to_mount_back(areas: Areas) -> set[str]:
    """The caller's manager makes one more in its folder when it first hands out a tensor."""
    sockets = _listening_sockets()
    if not areas.has_callers_objects:
        return sockets
    folders = set(map(os.path.dirname, sockets))
    return sockets | {one for one in folders if os.path.basename(one).startswith("pymp-")}


def _mount_overlay(folder: str, layers: str, is_privileged: bool) -> None:
    """Mount an overlay on `folder`, which keeps its changes in `layers`.

    `layers` is reached through a descriptor, as it may lie under an earlier overlay.
    """
    upper, work = f"{layers}/upper", f"{layers}/work"
    os.makedirs(upper)
    os.makedirs(work)
    status = os.stat(folder)
    if is_privileged:
        os.chown(upper, status.st_uid, status.st_gid)
    os.chmod(upper, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    lower = os.open(folder, os.O_PATH)  # A path with a comma or a colon would need escaping.
    # With the first two, renaming a folder or a file copies nothing. They need privileges.
    features = "redirect_dir=on,metacopy=on" if is_privileged else "userxattr"
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},{features}"
    try:
        # Otherwise its end would wait until the whole disk that holds `layers` is synced.
        _mount("overlay", folder, "overlay", 0, f"{options},volatile")
    except OSError:  # That option needs Linux 5.10.
        _mount("overlay", folder, "overlay", 0, options)
    finally:
        os.close(lower)


def _mount_back(path: str, real: int) -> None:
    """Mount the real `path` over the overlay that hides it.

    `real` is a descriptor from before the overlays.
    """
    with suppress(FileNotFoundError):  # A socket may have been closed meanwhile.
        _mount(f"/proc/self/fd/{real}", path, "", _MS_BIND | _MS_REC)
    os.close(real)


def _forget_overlay_if_it_cannot_write(folder: str, areas: Areas) -> None:
    """Treat the folder as protected if a trial write through its overlay fails.

    Some network file systems cannot be copied from. Python's redirection then does the work.
    """
    if areas.of(folder) is Area.OVERLAID and os.access(folder, os.W_OK):
        try:
            trial = os.path.join(folder, f".loaderdoctor-{os.getpid()}")
            os.mkdir(trial)
            os.rmdir(trial)
        except OSError:
            del areas.overlays[str(areas.overlay_root(folder))]


def cover(areas: Areas) -> None:
    """Enter a mount namespace, overlay the protected folders, and note them in `areas`.

    A folder that cannot have an overlay stays protected.
    """
    here = os.getcwd()
    areas.has_user_namespace = _enter_namespace()
    mounts = _mounts()
    network = _network_mounts_to_overlay(mounts)
    folders = _folders_to_overlay(areas, mounts, network)
    mounted_back = {}
    for path in {*areas.shared, *_sockets_to_mount_back(areas), *_callers_shared_memory(areas)}:
        if any(system.is_inside(path, folder) for folder in folders):
            with suppress(OSError):
                mounted_back[path] = os.open(path, os.O_PATH)
    store = os.open(areas.store, os.O_PATH)
    for number, path in enumerate(sorted({*folders, *mounted_back}, key=len)):
        if path in mounted_back:
            _mount_back(path, mounted_back[path])
            continue
        with suppress(OSError):
            layers = f"/proc/self/fd/{store}/overlays/{number}"
            if path == SHARED_MEMORY:
                _keep_in_memory(layers)
            _mount_overlay(path, layers, is_privileged=not areas.has_user_namespace)
            areas.overlays[path] = f"{areas.store}/overlays/{number}/upper"
    os.close(store)
    areas.mount_namespace = mount_namespace()
    os.chdir(here)  # Until now it was the real folder.
    if areas.has_user_namespace:
        _drop_capabilities()
    for folder in (here, *network):
        _forget_overlay_if_it_cannot_write(folder, areas)
    needing_one = {here, *folders, *_writable_network_mounts(mounts)} - _BOOT_PARTITIONS
    areas.covers_every_mount = all(areas.of(path) is not Area.PROTECTED for path in needing_one)


def works_in(scratch: str) -> bool:
    """Whether overlays can keep their changes in `scratch`.

    It runs in the session server. They are tried in a fork, since a namespace in which mounting is
    forbidden cannot be left again.
    """
    if sys.platform != "linux" or not hasattr(os, "fork"):
        return False
    if (pid := os.fork()) == 0:
        try:
            original = f"{scratch}/trial/lower/folder"
            os.makedirs(original)
            is_privileged = not _enter_namespace()
            _mount_overlay(f"{scratch}/trial/lower", f"{scratch}/trial", is_privileged)
            os.rmdir(original)
            os.mkdir(original)  # This needs extended attributes, which not every /tmp has.
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
