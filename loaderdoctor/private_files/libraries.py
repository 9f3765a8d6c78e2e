"""Hands libraries that open files in native code the place where the file really is.

Under an overlay, this only spares large files a copy. Without one, it is how these libraries can
work at all. One that is missing here is refused by Landlock where Linux has that.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files import replacing, system
from loaderdoctor.private_files.changes import Changes, Opening
from loaderdoctor.private_files.view import Entry

READ = os.O_RDONLY
REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATE = os.O_RDWR | os.O_CREAT
Original = Callable[..., Any]


class PathParameter(NamedTuple):
    """The parameter of a native function that names a file, and what is done to that file."""

    function: str
    """Its path below the module."""
    position: int
    """For a method, the instance counts too."""
    keyword: str
    flags: int


_PATH_PARAMETERS = {
    "torch": [
        PathParameter("_C.PyTorchFileWriter.__init__", 1, "", REPLACE),
        PathParameter("_C.PyTorchFileReader.__init__", 1, "", READ),
        PathParameter("_C.ScriptModule.save", 1, "filename", REPLACE),
        PathParameter("_C.ScriptModule._save_for_mobile", 1, "filename", REPLACE),
        PathParameter("_C.ScriptFunction.save", 1, "filename", REPLACE),
        PathParameter("_C.import_ir_module", 1, "", READ),
        PathParameter("_C._autograd._ProfilerResult.save", 1, "", REPLACE),
        PathParameter("_C._distributed_c10d.FileStore.__init__", 1, "file_name", UPDATE),
    ],
    "safetensors": [
        PathParameter("serialize_file", 1, "filename", REPLACE),
        PathParameter("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        PathParameter("Tokenizer.save", 1, "path", REPLACE),
        PathParameter("Tokenizer.from_file", 0, "path", READ),
    ],
    "cv2": [
        PathParameter("imread", 0, "filename", READ),
        PathParameter("imwrite", 0, "filename", REPLACE),
        PathParameter("VideoCapture.__init__", 1, "filename", READ),
        PathParameter("VideoWriter.__init__", 1, "filename", REPLACE),
    ],
    "pyarrow": [PathParameter("memory_map", 0, "path", READ)],
    "pyarrow.parquet": [
        PathParameter("ParquetWriter.__init__", 1, "where", REPLACE),
        PathParameter("ParquetFile.__init__", 1, "source", READ),
        PathParameter("ParquetDataset.__init__", 1, "path_or_paths", READ),
    ],
    "h5py": [PathParameter("h5f.is_hdf5", 0, "name", READ)],
}
_H5PY_MODES = {"r": READ, "r+": os.O_RDWR, "w": REPLACE}
_SQLITE_JOURNALS = ("-wal", "-journal")
_DBM_SUFFIXES = ("", ".db", ".dir", ".pag")


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


class Libraries:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._view = changes.view

    def _find(self, path: Any) -> Entry:
        return self._view.find(os.fsdecode(path), to_change=True)

    def _to_read(self, path: Any) -> Any:
        if not self._view.change_count():
            return path
        try:
            entry = self._view.find(os.fsdecode(path))
        except OSError:  # It may be a URL. If not, the library has its own words for this.
            return path
        if not entry.is_redirected:
            return path
        return entry.location or self._view.own_location(entry.folder, entry.name)

    def _opening(self, path: Any, flags: int) -> Opening:
        """A path that the library would fail on leads to a folder that does not exist."""
        if flags == READ:
            return Opening(self._to_read(path))
        try:
            entry = self._find(path)
            opening = self._changes.open(entry, flags)
        except OSError:
            if "://" in os.fsdecode(path):
                return Opening(path)
            return Opening(
                os.path.join(self._changes.areas.store, "absent", os.fsdecode(path).lstrip("/.\\"))
            )
        is_unchanged = opening.location == entry.plain_location and not entry.is_redirected
        return opening._replace(location=path) if is_unchanged else opening

    def call(
        self, parameter: PathParameter, original: Original, *given: Any, **keywords: Any
    ) -> Any:
        def redirected(path: Any) -> Any:
            if not _is_path(path):
                return path
            location = self._opening(path, parameter.flags).location
            return os.fsencode(location) if isinstance(path, bytes) else location

        arguments = list(given)
        if len(arguments) > parameter.position:
            arguments[parameter.position] = redirected(arguments[parameter.position])
        elif parameter.keyword in keywords:
            keywords[parameter.keyword] = redirected(keywords[parameter.keyword])
        return original(*arguments, **keywords)

    def map_tensor(
        self, original: Original, filename: Any, shared: Any = False, *more: Any, **keywords: Any
    ) -> Any:
        """For torch's from_file, which writes through to the file if the map is shared."""
        opening = self._opening(filename, UPDATE if shared else READ)
        is_shared = bool(shared) and not opening.is_read_only
        return original(os.fsdecode(opening.location), is_shared, *more, **keywords)

    def open_hdf5(
        self, original: Original, file: Any, name: Any, mode: str = "r", *more: Any, **keywords: Any
    ) -> None:
        if _is_path(name) and keywords.get("driver") != "ros3":
            name, is_read_only = self._opening(name, _H5PY_MODES.get(mode, UPDATE))
            mode = "r" if is_read_only and mode in ("r+", "a") else mode
        original(file, name, mode, *more, **keywords)

    def _copy_beside(self, path: str, location: str, suffixes: tuple[str, ...]) -> None:
        """Bring the files that belong to a database to the side of its private copy."""
        for suffix in suffixes:
            companion = self._find(path + suffix).location
            if companion and not system.exists(location + suffix):
                system.copy_file(companion, location + suffix)

    def _sqlite_address(self, path: str, query: str) -> str:
        from urllib.parse import quote

        try:
            entry = self._find(path)
        except OSError:
            return f"file:{quote(self._opening(path, UPDATE).location)}?{query}"
        location = entry.location
        only_reads = "mode=ro" in query.split("&") or "immutable=1" in query
        is_large = bool(location and self._changes.is_too_large_to_copy(location))
        if location and (is_large or only_reads or not system.access(location, os.W_OK)):
            if is_large:
                self._changes.note_read_only(location)
            kept = [part for part in query.split("&") if part and not part.startswith("mode=")]
            # Even a reader of a database in WAL mode would make two files beside it.
            has_log = system.exists(f"{location}-wal")
            if not has_log and not self._changes.can_change(location):
                kept.append("immutable=1")
            elif not self._changes.can_change(location):
                kept.append("readonly_shm=1")
            query = "&".join([*kept, "mode=ro"])
        else:
            original, location = location, os.path.abspath(self._opening(path, UPDATE).location)
            if original and self._find(path).location != original:
                self._copy_beside(entry.plain_location, location, _SQLITE_JOURNALS)
        return f"file:{quote(location)}?{query}"

    def connect_sqlite(self, original: Original, database: Any, *more: Any, **keywords: Any) -> Any:
        from urllib.parse import unquote, urlsplit

        path, query = os.fsdecode(database), ""
        if keywords.get("uri") and path.startswith("file:"):
            address = urlsplit(path)
            path, query = unquote(address.path), address.query
        if path in ("", ":memory:") or "mode=memory" in query:
            return original(database, *more, **keywords)
        return original(self._sqlite_address(path, query), *more, **keywords | {"uri": True})

    def open_dbm(self, original: Original, filename: Any, flags: str = "r", *more: Any) -> Any:
        """Each kind of dbm adds suffixes of its own, so all the possible files are made private."""
        path = os.fsdecode(filename)
        present = [suffix for suffix in _DBM_SUFFIXES if os.path.exists(path + suffix)]
        wanted = {"r": READ, "n": REPLACE}.get(flags[:1], UPDATE)
        for suffix in present or [""]:
            location, is_read_only = self._opening(path + suffix, wanted)
            flags = "r" if is_read_only else flags
        return original(location.removesuffix(suffix), flags, *more)

    def _private_lmdb(self, path: str, has_folder: bool) -> Opening:
        data = os.path.join(path, "data.mdb") if has_folder else path
        if has_folder:
            with suppress(OSError):
                os.mkdir(path)
        location, is_read_only = self._opening(data, UPDATE)
        return Opening(os.path.dirname(location) if has_folder else location, is_read_only)

    def open_lmdb(self, original: Original, path: Any, *more: Any, **keywords: Any) -> Any:
        path, has_folder = os.fsdecode(path), keywords.get("subdir", True)
        if keywords.get("readonly"):
            data = os.fsdecode(
                self._to_read(os.path.join(path, "data.mdb") if has_folder else path)
            )
            opening = Opening(os.path.dirname(data) if has_folder else data, is_read_only=True)
        else:
            opening = self._private_lmdb(path, has_folder)
        if opening.is_read_only:
            keywords |= {"readonly": True, "writemap": False}
            location = os.path.realpath(opening.location)
            if not (system.exists(location) and self._changes.can_change(location)):
                keywords["lock"] = False  # Even a reader would write to the lock file.
        return original(opening.location, *more, **keywords)

    def replacements(self) -> dict[str, dict[str, Original]]:
        """For each module, what to call in place of each of its functions."""
        found: dict[str, dict[str, Original]] = {
            module: {one.function: partial(self.call, one) for one in parameters}
            for module, parameters in _PATH_PARAMETERS.items()
        }
        found["torch"] |= dict.fromkeys(("from_file", "UntypedStorage.from_file"), self.map_tensor)
        found["h5py"]["File.__init__"] = self.open_hdf5
        found["sqlite3"] = {"connect": self.connect_sqlite}
        found["lmdb"] = {"open": self.open_lmdb}
        found["dbm.gnu"] = found["dbm.ndbm"] = {"open": self.open_dbm}
        return found


def _replace_in(module: str, functions: dict[str, Original]) -> None:
    for path, function in functions.items():
        *above, name = path.split(".")
        holder: Any = sys.modules[module]
        for part in above:
            holder = getattr(holder, part, None)  # A release may lack any of these.
        if isinstance(holder, type):
            replacing.replace_method(holder, name, function)
        elif holder:
            replacing.replace_function(holder, name, function)
    package = module.partition(".")[0]
    replacing.rebind(name for name in list(sys.modules) if name.startswith(package))


def install(changes: Changes) -> None:
    for module, functions in Libraries(changes).replacements().items():
        when_imported(module, partial(_replace_in, module, functions))
