"""Keeps a session's downloads from the Hugging Face Hub, so that they are paid for once.

The cache is as private as any other folder. It holds each file's contents in a blob that is named
by their hash, which tells a whole download from one that was cut short or that the script changed.
Only whole blobs are copied to the real cache. The links that lead to them are not, or a script
could take a part of a repository for all of it. The library makes those again without a download.

It runs in the supervisor.
"""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.view import View

_BLOB = re.compile(r"\w+--[^/]+/blobs/([0-9a-f]{40}|[0-9a-f]{64})")
_SHA1_DIGITS = 40
_CHUNK_BYTES = 1 << 20
_READ_AND_WRITE = 0o666


def _folder_named_by(variable: str, default: Path) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or default))


def _cache_folder() -> Path | None:
    """The Hub's cache, unless a script may take it for a folder that it has to fill itself."""
    caches = _folder_named_by("XDG_CACHE_HOME", Path("~/.cache"))
    home = _folder_named_by("HF_HOME", caches / "huggingface")
    hub = _folder_named_by("HF_HUB_CACHE", home / "hub").resolve()
    is_in_project = hub.is_relative_to(Path.cwd()) and not caches.is_relative_to(Path.cwd())
    return hub if hub.is_dir() and not is_in_project else None


def _files_written(areas: Areas, hub: Path) -> Iterator[tuple[Path, Path]]:
    """Each file that the session wrote in the cache, with its location in the store."""
    view = View(areas.store)
    folders = view.changed_folders_under(str(hub))
    private_folders = [(folder, view.own_location(folder, "")) for folder in folders]
    if upper := areas.location_in_overlay(str(hub)):
        private_folders.append((str(hub), upper))
    for folder, private in private_folders:
        for above, _, names in os.walk(private):
            for location in (Path(above, name) for name in names):
                yield folder / location.relative_to(private), location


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


def _add_blob(location: Path, blob: Path, hub: Path) -> None:
    """Copy it so that a job which reads the cache meanwhile finds all of it or none.

    What is new gets the cache's own mode, since a group may share that.
    """
    mode = stat.S_IMODE(hub.stat().st_mode)
    repository = blob.parent.parent
    # The library calls a repository without the last of these corrupt.
    for folder in (repository, blob.parent, repository / "snapshots"):
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(mode)
    partial = blob.with_name(f"{blob.name}.{os.urandom(4).hex()}.incomplete")
    try:
        shutil.copyfile(location, partial)
        partial.chmod(mode & _READ_AND_WRITE)
        partial.replace(blob)
    finally:
        partial.unlink(missing_ok=True)


def keep_finished(store: Path) -> None:
    """Copy the whole downloads in the store of a session that has ended to the real cache."""
    # A download that cannot be kept is only made again.
    with suppress(OSError, ValueError):
        if not (hub := _cache_folder()):
            return
        for path, location in _files_written(Areas.saved_in(str(store)), hub):
            is_new = _BLOB.fullmatch(path.relative_to(hub).as_posix()) and not os.path.lexists(path)
            if is_new and location.is_file() and _is_named_by_its_hash(location):
                _add_blob(location, path, hub)
