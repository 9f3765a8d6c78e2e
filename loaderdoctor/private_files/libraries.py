"""Hands libraries that open files in native code the place where the file really is.

Under an overlay, this only spares large files a copy. Without one, it is how these libraries can
work at all. One that is missing here is refused by Landlock where Linux has that.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import errno
import os
import re
import sys
from functools import partial
from typing import Any

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files import hdf5_locks, replacing, system
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.compilers import Compilers
from loaderdoctor.private_files.databases import Databases
from loaderdoctor.private_files.hdf5 import Hdf5
from loaderdoctor.private_files.native_paths import (
    READ,
    REPLACE,
    UPDATE,
    NativePaths,
    as_plain_path,
    is_path,
)
from loaderdoctor.private_files.path_parameters import PATH_PARAMETERS, PathParameter
from loaderdoctor.private_files.replacing import Original
from loaderdoctor.private_files.shared_arrays import SharedArrays

_LONGEST_SOCKET_PATH = 108
# The flags of cv2.FileStorage.
_STORAGE_MODES = {0: READ, 1: REPLACE}
_STORAGE_MODE_MASK = 3
_STORAGE_IN_MEMORY = 4
_CLASSES = ("OSFile", "Connection", "Environment")
"""Classes that are asked about with isinstance, so that a function cannot stand for them."""
_FFMPEG_PROTOCOL = re.compile(r"\w\w+:")
_TORCHVISION = "torchvision.io.image"
"""TorchScript compiles the functions of this module."""


def _names_a_file(address: Any) -> bool:
    """Whether a socket's address is a path on disk.

    An abstract socket's name is empty, or starts with a null byte.
    """
    return is_path(address) and os.fsdecode(address)[:1] not in ("", "\0")


def _call_with_socket_path(method: Original, socket: Any, path: Any) -> Any:
    """Call a socket's `bind` or `connect` with `path`.

    A path in the store may be too long for an address, and is then reached through a descriptor.
    """
    if len(os.fsencode(path)) < _LONGEST_SOCKET_PATH or sys.platform != "linux":
        return method(socket, path)
    folder, name = os.path.split(os.fsdecode(path))
    descriptor = system.open(folder, os.O_PATH)
    try:
        return method(socket, f"/proc/self/fd/{descriptor}/{name}")
    finally:
        system.close(descriptor)


def _empty_folder(folder: str) -> None:
    for above, folders, files in os.walk(folder, topdown=False):
        for name in files:
            os.remove(os.path.join(above, name))
        for name in folders:
            os.rmdir(os.path.join(above, name))


class Libraries:
    """Replacements for the functions of libraries that open files in native code."""

    def __init__(self, changes: Changes) -> None:
        self._paths = NativePaths(changes)
        self._databases = Databases(changes)
        self._hdf5 = Hdf5(changes)
        self._changes = changes

    def call(
        self, parameter: PathParameter, original: Original, *given: Any, **keywords: Any
    ) -> Any:
        """Call `original`, with each path in `parameter` replaced by its location in the view."""

        def redirected(path: Any) -> Any:
            if type(path) in (list, tuple):
                return type(path)(map(redirected, path))
            if not is_path(path):
                return path
            if parameter.expands:
                path = as_plain_path(path)
            if keywords.get("mkdir") and parameter.flags == REPLACE and "://" not in str(path):
                os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)  # For polars.
            location, is_read_only = self._paths.opening(path, parameter.flags)
            if is_read_only:
                raise system.error(errno.EROFS)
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
        """Replaces torch's from_file, which writes through to the file if the map is shared."""
        opening = self._paths.opening(filename, UPDATE if shared else READ)
        is_shared = bool(shared) and not opening.is_read_only
        return original(os.fsdecode(opening.location), is_shared, *more, **keywords)

    def open_storage(self, original: Original, storage: Any, *given: Any, **keywords: Any) -> Any:
        """Replaces opening a cv2.FileStorage, whose flags say what is done to the file, if any."""
        flags = given[1] if len(given) > 1 else keywords.get("flags", 0)
        if flags & _STORAGE_IN_MEMORY:
            return original(storage, *given, **keywords)
        parameter = PathParameter(
            "", 1, "filename", _STORAGE_MODES.get(flags & _STORAGE_MODE_MASK, UPDATE)
        )
        return self.call(parameter, original, storage, *given, **keywords)

    def open_arrow_file(self, original: Original, path: Any, mode: str = "r", **more: Any) -> Any:
        """Replaces pyarrow.OSFile, whose mode says what is done to the file."""
        flags = {"r": READ, "w": REPLACE}.get(mode.rstrip("b"), UPDATE)
        return self.call(PathParameter("", 0, "path", flags), original, path, mode, **more)

    def map_arrow_file(self, original: Original, path: Any, mode: str = "r") -> Any:
        """Replaces pyarrow.memory_map, which writes to the file in place in any other mode."""
        flags = READ if mode in ("r", "rb") else UPDATE
        return self.call(PathParameter("", 0, "path", flags, expands=True), original, path, mode)

    def write_dataset(
        self, original: Original, data: Any, base_dir: Any, *more: Any, **keywords: Any
    ) -> Any:
        """Replaces pyarrow's write_dataset, which chooses its files and their folders itself.

        They are moved into the view one by one, as a whole new folder would hide the original.
        """
        folder = as_plain_path(base_dir) if is_path(base_dir) else None
        is_local = type(keywords.get("filesystem")).__name__ in ("NoneType", "LocalFileSystem")
        if folder is None or "://" in os.fsdecode(folder) or not is_local:
            return original(data, base_dir, *more, **keywords)
        staging = os.path.join(self._changes.areas.temporary_folder, os.urandom(8).hex())
        original(data, staging, *more, **keywords)
        os.makedirs(folder, exist_ok=True)
        for above, _, names in os.walk(staging):
            target = os.path.normpath(os.path.join(folder, os.path.relpath(above, staging)))
            os.makedirs(target, exist_ok=True)
            if names and keywords.get("existing_data_behavior") == "delete_matching":
                _empty_folder(target)
            for name in names:
                os.replace(os.path.join(above, name), os.path.join(target, name))
        return None

    def open_tables(
        self,
        original: Original,
        file: Any,
        filename: Any,
        mode: str = "r",
        *more: Any,
        **keywords: Any,
    ) -> None:
        """Replaces tables.File.__init__, through which pandas reads and writes HDF5."""
        opening = self._paths.opening(filename, {"r": READ, "w": REPLACE}.get(mode, UPDATE))
        hdf5_locks.before_opening(opening.location, self._changes)
        original(file, opening.location, "r" if opening.is_read_only else mode, *more, **keywords)

    def open_sound(
        self,
        original: Original,
        sound: Any,
        file: Any,
        mode: Any = "r",
        *more: Any,
        **keywords: Any,
    ) -> None:
        """Replaces soundfile.SoundFile.__init__, through which librosa goes too."""
        if mode == "x" and is_path(file) and os.path.exists(file):
            raise system.error(errno.EEXIST)
        flags = {"r": READ, "w": REPLACE, "w+": REPLACE}.get(str(mode).replace("b", ""), UPDATE)
        parameter = PathParameter("", 1, "file", flags)
        self.call(parameter, original, sound, file, "w" if mode == "x" else mode, *more, **keywords)

    def open_container(
        self, original: Original, file: Any, mode: Any = "r", *more: Any, **keywords: Any
    ) -> Any:
        """Replaces av.open. FFmpeg takes a name such as "pipe:1" for no file."""
        if isinstance(file, str) and _FFMPEG_PROTOCOL.match(file):
            return original(file, mode, *more, **keywords)
        parameter = PathParameter("", 0, "file", REPLACE if mode == "w" else READ)
        return self.call(parameter, original, file, mode, *more, **keywords)

    def bind(self, original: Original, socket: Any, address: Any) -> Any:
        """Replaces socket.bind, and makes a Unix socket in the view.

        A Unix socket is a file too, and one that is left would refuse the next real run.
        """
        if not _names_a_file(address):
            return original(socket, address)
        return _call_with_socket_path(original, socket, self._paths.location_to_create(address))

    def connect(self, original: Original, socket: Any, address: Any) -> Any:
        """Replaces socket.connect, and finds a Unix socket in the view."""
        if not _names_a_file(address):
            return original(socket, address)
        return _call_with_socket_path(original, socket, self._paths.to_read(address))

    def save_vocabulary(
        self, original: Original, model: Any, folder: Any, *more: Any, **keywords: Any
    ) -> Any:
        """Replaces Model.save of tokenizers, which chooses the names of its files itself."""
        return original(model, self._paths.folder_for_new_files(folder), *more, **keywords)

    def _replacements_for(
        self, module: str, parameters: list[PathParameter]
    ) -> dict[str, Original]:
        expands = module.startswith(("polars", "pyarrow"))
        return {
            parameter.function: partial(self.call, parameter._replace(expands=expands))
            for parameter in parameters
        }

    def replacements(self) -> dict[str, dict[str, Original]]:
        """For each module, what to call in place of each of its functions."""
        by_module = {
            module: self._replacements_for(module, parameters)
            for module, parameters in PATH_PARAMETERS.items()
        }
        by_module["torch"] |= dict.fromkeys(
            ("from_file", "UntypedStorage.from_file"), self.map_tensor
        )
        by_module["h5py"]["File.__init__"] = self._hdf5.open
        by_module["h5py"]["File.filename"] = self._hdf5.filename
        by_module["h5py"]["Group.__setitem__"] = self._hdf5.add_name
        by_module["h5py"]["h5f.open"] = self._hdf5.open_by_id
        by_module["h5py"]["h5f.create"] = self._hdf5.create_by_id
        areas = self._changes.areas
        if areas.has_callers_objects:
            from loaderdoctor.private_files.callers_managers import PACKAGES, CallersManagers

            managers = CallersManagers(self._changes)
            by_module["logging.handlers"] = {"QueueHandler.enqueue": managers.drop_record}
            for package in PACKAGES:
                by_module[f"{package}.managers"] = {
                    "dispatch": managers.dispatch,
                    "BaseManager.start": managers.start_manager,
                    "BaseManager._create": managers.create,
                    "BaseProxy._callmethod": managers.call,
                }
        if not (areas.is_all_overlaid and areas.covers_every_mount):
            uses = ("__getitem__", "__setitem__", "read_direct", "write_direct")
            by_module["h5py"] |= {f"Dataset.{name}": self._hdf5.use_dataset for name in uses}
            by_module["h5py"]["Group.copy"] = self._hdf5.copy
            for name in ("__delitem__", "move"):
                by_module["h5py"][f"Group.{name}"] = self._hdf5.change_names
            for name in ("create_group", "create_dataset", "create_virtual_dataset"):
                by_module["h5py"][f"Group.{name}"] = self._hdf5.add_name
            by_module["av"] = {"open": self.open_container}
            by_module["pyarrow"]["OSFile"] = self.open_arrow_file
            for name in ("__init__", "open"):
                by_module["cv2"][f"FileStorage.{name}"] = self.open_storage
        if not areas.overlays:
            compilers = Compilers(self._changes)
            by_module["torch.utils.cpp_extension"] = {"_jit_compile": compilers.build_extension}
            by_module["torch._inductor.compile_fx"] = {"compile_fx_aot": compilers.compile_ahead}
            by_module["torch._inductor.runtime.cache_dir_utils"] = dict.fromkeys(
                ("cache_dir", "default_cache_dir"), compilers.cache_folder
            )
        if sys.platform == "linux":
            arrays = SharedArrays(self._changes)
            by_module["SharedArray"] = {
                "create": arrays.create,
                "attach": arrays.attach,
                "delete": arrays.delete,
            }
        by_module["sqlite3"] = by_module["pysqlite3"] = dict.fromkeys(
            ("connect", "Connection"), self._databases.connect_sqlite
        )
        by_module["socket"] = {"socket.bind": self.bind, "socket.connect": self.connect}
        by_module["tokenizers"]["models.Model.save"] = self.save_vocabulary
        by_module["pyarrow"]["memory_map"] = self.map_arrow_file
        by_module["pyarrow.dataset"]["write_dataset"] = self.write_dataset
        by_module["soundfile"] = {"SoundFile.__init__": self.open_sound}
        by_module["tables"] = {"File.__init__": self.open_tables}
        by_module["lmdb"] = dict.fromkeys(("open", "Environment"), self._databases.open_lmdb)
        by_module["dbm.gnu"] = by_module["dbm.ndbm"] = {"open": self._databases.open_dbm}
        return by_module


def _replace_in(module: str, functions: dict[str, Original]) -> None:
    """Put our functions in place of a module's, given by their dotted names within it."""
    for path, function in functions.items():
        *above, name = path.split(".")
        holder: Any = sys.modules[module]
        for part in above:
            holder = getattr(holder, part, None)  # A release may lack any of these.
        if isinstance(holder, type):
            replacing.replace_method(holder, name, function)
        elif holder and path in _CLASSES:
            replacing.replace_constructor(holder, name, function)
        elif module == _TORCHVISION:
            replacing.replace_scriptable(holder, name, function)
        elif holder:
            replacing.replace_function(holder, name, function)
    package = module.partition(".")[0]
    replacing.rebind(name for name in list(sys.modules) if name.startswith(package))


def _redirect_scripted_writes() -> None:
    from loaderdoctor.frameworks.pytorch import scripted_saves  # It would slow each Python's start.

    scripted_saves.redirect_save()
    _replace_in("torch", {"jit.load": scripted_saves.load})
    when_imported(_TORCHVISION, scripted_saves.redirect_image_writes)


def install(changes: Changes) -> None:
    """Have each library's functions replaced, now or when it is imported."""
    if not changes.areas.covers_every_mount:
        hdf5_locks.switch_off()
    for module, functions in Libraries(changes).replacements().items():
        when_imported(module, partial(_replace_in, module, functions))
    if not changes.areas.covers_every_mount:
        when_imported("torch", _redirect_scripted_writes)
