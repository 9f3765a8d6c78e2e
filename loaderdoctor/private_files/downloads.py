"""Keeps a session's downloads from the Hugging Face Hub, so that they are paid for once.

The cache is as private as any other folder. It names each file by a hash of its contents, which
tells a whole download from one that was cut short or that the script has changed. Only whole ones
are copied to the real cache, and nothing there is replaced.

It runs in the supervisor.
"""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.view import View

_BLOB = re.compile(r"\w+--[^/]+/blobs/([0-9a-f]{40}|[0-9a-f]{64})")
_SNAPSHOT_FILE = re.compile(r"\w+--[^/]+/snapshots/[0-9a-f]{40}/.+")
_REVISION = re.compile(r"\w+--[^/]+/refs/.+")
_COMMIT = re.compile(rb"[0-9a-f]{40}")
_SHA1_DIGITS = 40
_CHUNK_BYTES = 1 << 20


def _folder_named_by(variable: str, default: Path) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or default))


def _cache_folder() -> Path | None:
    """The Hub's cache, unless a script may take it for a folder that it has to fill itself."""
    caches = _folder_named_by("XDG_CACHE_HOME", Path("~/.cache"))
    home = _folder_named_by("HF_HOME", caches / "huggingface")
    hub = _folder_named_by("HF_HUB_CACHE", home / "hub").resolve()
    is_in_project = hub.is_relative_to(Path.cwd()) and not caches.is_relative_to(Path.cwd())
    return hub if hub.is_dir() and not is_in_project else None


def _new_files(areas: Areas, hub: Path) -> dict[Path, Path]:
    """For each file or link that the session added to the cache, its place in the store."""
    view = View(areas.store)
    folders = view.changed_folders_under(str(hub))
    private_folders = [(folder, view.own_location(folder, "")) for folder in folders]
    if upper := areas.location_in_overlay(str(hub)):
        private_folders.append((str(hub), upper))
    files = {
        Path(folder) / Path(above, name).relative_to(private): Path(above, name)
        for folder, private in private_folders
        for above, _, names in os.walk(private)
        for name in names
    }
    return {path: location for path, location in files.items() if not os.path.lexists(path)}


def _is_named_by_its_hash(blob: Path) -> bool:
    """A small file has the hash that Git gives it, and a large one has its SHA-256."""
    if len(blob.name) == _SHA1_DIGITS:
        digest = hashlib.sha1(b"blob %d\0" % blob.stat().st_size, usedforsecurity=False)
    else:
        digest = hashlib.sha256()
    with blob.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest() == blob.name


def _copy_whole(location: Path, path: Path) -> None:
    """Copy a file so that a job which reads the cache meanwhile finds all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.incomplete")
    try:
        shutil.copyfile(location, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _keep_blob(location: Path, path: Path, repository: Path) -> None:
    if location.is_file() and _is_named_by_its_hash(location):
        _copy_whole(location, path)


def _keep_link(location: Path, path: Path, repository: Path) -> None:
    """Keep a snapshot's name for a file, if the real cache has that file."""
    if location.is_symlink():
        blob = Path(os.path.normpath(path.parent / location.readlink()))
        if blob.parent == repository / "blobs" and blob.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(location.readlink())


def _keep_revision(location: Path, path: Path, repository: Path) -> None:
    """Keep the file that names a branch's commit, if the real cache has its snapshot."""
    commit = location.read_bytes() if location.is_file() else b""
    if _COMMIT.fullmatch(commit) and (repository / "snapshots" / commit.decode()).is_dir():
        _copy_whole(location, path)


def keep_finished(store: Path) -> None:
    """Copy the whole downloads in the store of a session that has ended to the real cache."""
    # A download that cannot be kept is only made again.
    with suppress(OSError, ValueError):
        if not (hub := _cache_folder()):
            return
        files = _new_files(Areas.saved_in(str(store)), hub)
        steps = ((_BLOB, _keep_blob), (_SNAPSHOT_FILE, _keep_link), (_REVISION, _keep_revision))
        for pattern, keep in steps:
            for path, location in files.items():
                within = path.relative_to(hub)
                if pattern.fullmatch(within.as_posix()):
                    keep(location, path, hub / within.parts[0])
