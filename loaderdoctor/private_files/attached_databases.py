"""Guards the databases that SQL names, whose paths cannot be redirected.

It runs in a session and in every Python that the session starts.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from loaderdoctor.private_files import system
from loaderdoctor.private_files.areas import Area
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.native_paths import READ

SQLITE_JOURNALS = ("-wal", "-journal")
_SQLITE_OK = 0
_SQLITE_DENY = 1
_SQLITE_IGNORE = 2
_PRAGMAS_TO_SKIP = {
    *("journal_mode", "locking_mode", "optimize", "wal_checkpoint", "incremental_vacuum")
}
"""Each reaches every attached database, or writes though it is given no value."""
_SQLITE_PRAGMA = 19
_SQLITE_READ = 20
_SQLITE_ATTACH = 24
_SQLITE_ALTER_TABLE = 26
_WAL_HEADER_BYTES = 20
_WAL_VERSIONS = b"\2\2"
_LARGE_ATTACHMENT = "a database that SQL names is too large to be copied, so it was not opened"
_STALE_ATTACHMENT = "a database that SQL names has been changed privately, so it was not opened"
_ATTACHED = "a database that SQL names cannot be copied, so it was only read"


def file_in_address(address: str) -> str:
    """The path in an SQLite address, which is a plain path or a `file:` URI."""
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(address).path) if address.startswith("file:") else address


def is_in_wal_mode(location: str) -> bool:
    with suppress(OSError), open(system.open(location, READ), "rb") as file:
        return file.read(_WAL_HEADER_BYTES).endswith(_WAL_VERSIONS)
    return False


def _version_of(location: str | None) -> tuple[int, int] | None:
    """The file's size and time, which a private copy keeps, or None if there is no file."""
    if not (location and system.exists(location)):
        return None
    status = system.stat(location)
    return status.st_size, status.st_mtime_ns


def _is_changed_by_opening(path: str) -> bool:
    """Whether merely opening the database would write to disk.

    SQLite plays a journal back, and makes two files beside a database in WAL mode.
    """
    has_journal = any(system.exists(path + suffix) for suffix in SQLITE_JOURNALS)
    return has_journal or is_in_wal_mode(path)


class AttachedDatabases:
    """An SQLite authorizer that denies writes to an attached database of the user's.

    A path inside SQL cannot be redirected, so its file is only read.
    """

    def __init__(self, changes: Changes, inherited: Mapping[str, str] | None = None) -> None:
        """`inherited` has the file of each database that the connection has open already."""
        self._changes = changes
        of_user = {name for name, path in (inherited or {}).items() if self._is_users_file(path)}
        self._has_a_users_file = bool(of_user)
        self._writable = {None, "main", "temp"} - of_user

    def _is_users_file(self, path: str | None) -> bool:
        """Whether an attached database may be a file that the session must not change.

        `path` is None if it is a parameter of the statement, and so unknown. The current folder
        then stands for it.
        """
        if path in ("", ":memory:"):
            return False
        if path is None and not self._changes.areas.overlays:
            return True
        file = os.path.realpath(path or os.curdir)
        return not self._changes.originals.can_change(
            file if system.exists(file) else os.path.dirname(file)
        )

    def _attaching_writes(self, address: str | None) -> bool:
        """Whether attaching the database may, by itself, create or change a file."""
        if address is None:
            return True
        if "immutable=1" in address:
            return False
        path = file_in_address(address)
        creates = "mode=ro" not in address and not system.exists(path)
        return creates or _is_changed_by_opening(path)

    def _has_been_changed(self, path: str) -> bool:
        """Whether the view has another file at this path than the one that SQLite would find."""
        with suppress(OSError):
            entry = self._changes.view.find(path)
            return _version_of(entry.location) != _version_of(entry.plain_location)
        return False

    def _leads_elsewhere(self, path: str) -> bool:
        """Whether SQLite would take another way than the view, as through a replaced link."""
        with suppress(OSError):
            return self._changes.view.find(path, to_change=True).is_redirected
        return False

    def _is_too_large(self, address: str) -> bool:
        """Whether an overlay would make a large copy, as it does once a file is opened to write."""
        path = os.path.realpath(file_in_address(address))
        if "mode=ro" in address or self._changes.areas.of(path) is not Area.OVERLAID:
            return False
        return system.exists(path) and self._changes.originals.is_too_large_to_copy(path)

    def _may_attach(self, address: str | None) -> bool:
        """Whether the database may be attached. If not, or only to be read, the reason is noted."""
        if address and self._is_too_large(address):
            self._changes.note_refusal(_LARGE_ATTACHMENT)
            return False
        if not self._is_users_file(address and file_in_address(address)):
            if address and self._leads_elsewhere(file_in_address(address)):
                self._changes.note_refusal(_STALE_ATTACHMENT)
                return False
            return True
        self._has_a_users_file = True
        if address and self._has_been_changed(file_in_address(address)):
            self._changes.note_refusal(_STALE_ATTACHMENT)
            return False
        self._changes.note_refusal(_ATTACHED)
        return not self._attaching_writes(address)

    def __call__(
        self, action: int, first: Any, second: str | None, database: str | None, trigger: object
    ) -> int:
        """Allow, deny or ignore one action of a statement.

        `first` and `second` depend on the action: a pragma's name and value, the file to attach, or
        the database of a table to alter.
        """
        may_write = action == _SQLITE_PRAGMA and first.lower() in _PRAGMAS_TO_SKIP
        if may_write and self._has_a_users_file and database not in self._writable - {None}:
            return _SQLITE_IGNORE
        if action == _SQLITE_ATTACH:
            return _SQLITE_OK if self._may_attach(first) else _SQLITE_DENY
        database = first if action == _SQLITE_ALTER_TABLE else database
        only_reads = action == _SQLITE_READ or (action == _SQLITE_PRAGMA and not second)
        is_attached = self._has_a_users_file and database not in self._writable
        return _SQLITE_DENY if is_attached and not only_reads else _SQLITE_OK
