"""Opening SQLite, dbm and lmdb in a session's view.

Each may use more files than it names.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import gc
import os
import sys
from contextlib import closing, suppress
from functools import cache
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.attached_databases import (
    SQLITE_JOURNALS,
    AttachedDatabases,
    file_in_address,
    is_in_wal_mode,
)
from loaderdoctor.private_files.changes import Changes, Opening
from loaderdoctor.private_files.native_paths import READ, REPLACE, UPDATE, NativePaths
from loaderdoctor.private_files.replacing import Original

_DBM_SUFFIXES = ("", ".db", ".dir", ".pag")


@cache
def _always_takes_uris() -> bool:
    """Whether SQLite was built to, as Debian's is."""
    import sqlite3

    with closing(sqlite3.connect(":memory:")) as connection:
        return ("USE_URI",) in connection.execute("PRAGMA compile_options").fetchall()


class Databases:
    """Replacements for the functions that open SQLite, dbm and lmdb."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._paths = NativePaths(changes)

    def _copy_beside(self, path: str, location: str, suffixes: tuple[str, ...]) -> None:
        """Bring the files that belong to a database to the side of its private copy."""
        for suffix in suffixes:
            companion = self._paths.find(path + suffix).location
            if companion and not system.exists(location + suffix):
                system.copy_file(companion, location + suffix)

    def _note_another_writer(self, location: str) -> None:
        """Under an overlay, a reader misses a real job's lock, and takes its journal for stale."""
        areas = self._changes.areas
        copy = areas.location_in_overlay(location)
        if not copy or system.exists(copy):
            return
        is_newer = system.stat(location).st_mtime > system.stat(areas.saved_file).st_mtime
        if is_newer or system.exists(f"{location}-journal"):
            name = os.path.basename(location)
            self._changes.note_refusal(f"another job is writing {name}, so its journal was left")

    def _sqlite_address(self, path: str, query: str) -> str:
        """The URI that opens the database in the view: a private copy, or else read-only."""
        from urllib.parse import quote

        try:
            entry = self._paths.find(path)
        except OSError:
            return f"file:{quote(self._paths.opening(path, UPDATE).location)}?{query}"
        location = entry.location
        only_reads = "mode=ro" in query.split("&") or "immutable=1" in query
        if location and system.exists(f"{location}-wal") and not system.exists(f"{location}-shm"):
            only_reads = "immutable=1" in query  # Any other reader has to make the log's index.
        is_large = bool(location and self._changes.originals.is_too_large_to_copy(location))
        if location and (is_large or only_reads or not system.access(location, os.W_OK)):
            if is_large:
                self._changes.note_too_large(location)
            self._note_another_writer(location)
            kept = [part for part in query.split("&") if part and not part.startswith("mode=")]
            # Even a reader of a database in WAL mode would make or change two files beside it.
            if not self._changes.originals.can_change(location) and is_in_wal_mode(location):
                has_log = system.exists(f"{location}-wal")
                kept.append("readonly_shm=1" if has_log else "immutable=1")
            query = "&".join([*kept, "mode=ro"])
        else:
            original = location
            location = os.path.abspath(self._paths.opening(path, UPDATE).location)
            if original and self._paths.find(path).location != original:
                self._copy_beside(entry.plain_location, location, SQLITE_JOURNALS)
        return f"file:{quote(location)}?{query}"

    def connect_sqlite(self, original: Original, database: Any, *more: Any, **keywords: Any) -> Any:
        """Replaces sqlite3.connect and Connection. An authorizer guards what SQL attaches."""
        path = os.fsdecode(database)
        query = ""
        if path.startswith("file:") and (keywords.get("uri") or _always_takes_uris()):
            path, query = file_in_address(path), path.partition("?")[2]
        if path not in ("", ":memory:") and "mode=memory" not in query:
            database = self._sqlite_address(path, query)
            keywords["uri"] = True
        connection = original(database, *more, **keywords)
        connection.set_authorizer(AttachedDatabases(self._changes))
        return connection

    def guard_open_connections(self) -> None:
        """Guard what SQL attaches to the connections that the session has inherited."""
        sqlite3 = sys.modules["sqlite3"]
        was_frozen = gc.get_freeze_count()
        gc.unfreeze()  # Frozen objects are not listed.
        connections = [obj for obj in gc.get_objects() if issubclass(type(obj), sqlite3.Connection)]
        if was_frozen:
            gc.freeze()
        for connection in connections:
            with suppress(sqlite3.Error):  # It may be closed, or be another thread's.
                connection.set_authorizer(AttachedDatabases(self._changes))
                # Unlike the connection's own cursors, this one has no row factory of the user's.
                rows = sqlite3.Cursor(connection).execute("PRAGMA database_list")
                files = {os.fsdecode(name): os.fsdecode(path) for _, name, path in rows}
                connection.set_authorizer(AttachedDatabases(self._changes, files))

    def open_dbm(self, original: Original, filename: Any, flags: str = "r", *more: Any) -> Any:
        """Replaces `open` of dbm.gnu and dbm.ndbm.

        Each kind of dbm adds suffixes of its own, so all the possible files are made private.
        """
        path = os.fsdecode(filename)
        present = [suffix for suffix in _DBM_SUFFIXES if os.path.isfile(path + suffix)]
        if not present:  # A folder may have the bare name.
            present = [".db" if os.path.isdir(path) else ""]
        wanted = {"r": READ, "n": REPLACE}.get(flags[:1], UPDATE)
        for suffix in present:
            location, is_read_only = self._paths.opening(path + suffix, wanted)
            if is_read_only:
                flags = "r"
        return original(location.removesuffix(suffix), flags, *more)

    def _private_lmdb(self, path: str, has_folder: bool) -> Opening:
        """How to open an lmdb for writing.

        `has_folder` says whether `path` is a folder or a file.
        """
        data = os.path.join(path, "data.mdb") if has_folder else path
        if has_folder:
            with suppress(OSError):
                os.mkdir(path)
        location, is_read_only = self._paths.opening(data, UPDATE)
        return Opening(os.path.dirname(location) if has_folder else location, is_read_only)

    def open_lmdb(self, original: Original, path: Any, *more: Any, **keywords: Any) -> Any:
        """Replaces lmdb.open and Environment. It opens a private copy, or else only reads."""
        path = os.fsdecode(path)
        has_folder = keywords.get("subdir", True)
        if keywords.get("readonly"):
            data = os.fsdecode(
                self._paths.to_read(os.path.join(path, "data.mdb") if has_folder else path)
            )
            opening = Opening(os.path.dirname(data) if has_folder else data, is_read_only=True)
        else:
            opening = self._private_lmdb(path, has_folder)
        if opening.is_read_only:
            keywords |= {"readonly": True, "writemap": False}
            location = os.path.realpath(opening.location)
            if not (system.exists(location) and self._changes.originals.can_change(location)):
                keywords["lock"] = False  # Even a reader would write to the lock file.
        return original(opening.location, *more, **keywords)
