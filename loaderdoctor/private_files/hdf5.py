"""Opening HDF5 files in a session's view.

One may link to others, which HDF5 opens by itself.

It runs in a session and in every Python that the session starts. A method that takes `original` is
called in place of that function.
"""

import errno
import os
import re
import sys
from contextlib import suppress
from itertools import count, takewhile
from typing import Any, NamedTuple

from loaderdoctor.private_files import hdf5_locks, system
from loaderdoctor.private_files.changes import Changes, Opening
from loaderdoctor.private_files.native_paths import READ, REPLACE, UPDATE, NativePaths, is_path
from loaderdoctor.private_files.replacing import Original

_MODES = {"r": READ, "r+": os.O_RDWR, "w": REPLACE}
_ACC_RDONLY = 0
_ACC_RDWR = 1
_MEMBER_NUMBER = re.compile(r"%\d*d")
_SEARCH_PATHS = ("HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX")
_LINKED_FILE = "a file that HDF5 links to cannot be copied, so it was only read"


class _LinkedFiles(NamedTuple):
    external: list[str]
    """The targets of a file's external links."""
    virtual: list[str]
    """The sources of its virtual datasets."""


def _files_linked_from(file: Any, folder: str) -> _LinkedFiles:
    """`folder` is where the open `file` seems to be."""
    h5py = sys.modules["h5py"]
    linked = _LinkedFiles([], [])

    def note(name: bytes) -> None:
        link = file.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            linked.external.append(os.path.join(folder, link.filename))
        elif isinstance(link, h5py.HardLink) and getattr(file[name], "is_virtual", False):
            sources = file[name].virtual_sources()
            linked.virtual.extend(os.path.join(folder, source.file_name) for source in sources)

    with suppress(OSError):
        file.id.links.visit(note)
    return linked


def _is_for_a_family(file_access: Any) -> bool:
    return file_access is not None and file_access.get_driver() == sys.modules["h5py"].h5fd.FAMILY


class Hdf5:
    """Replacements for the functions of h5py that open or change a file."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._paths = NativePaths(changes)
        self._written_files = os.path.join(changes.areas.store, "hdf5")
        self._folders: dict[str, str] = {}
        """By location, the folder in which each opened file seems to be."""
        self._given_names: dict[str, str] = {}
        """By location, the names of the files that were opened elsewhere."""
        self._links: dict[str, _LinkedFiles] = {}

    def _among_written_files(self, path: str) -> str:
        """The path's place in a tree of links to the HDF5 files that the session has written."""
        return os.path.join(self._written_files, os.path.splitdrive(path)[1].lstrip("/\\"))

    def _note_written(self, path: str, location: str) -> None:
        link = self._among_written_files(path)
        system.make_folders(os.path.dirname(link))
        with suppress(OSError):  # It is there already, or Windows allows no links.
            system.symlink(location, link)

    def _search_beside(self, obj: Any) -> None:
        """Have HDF5 look for linked files in the folder where the object's file seems to be.

        What the session has written comes before the original of the same name.
        """
        location = os.path.abspath(os.fsdecode(sys.modules["h5py"].h5f.get_name(obj.id)))
        folder = self._folders.get(location)
        folders = [self._among_written_files(folder), folder] if folder else []
        for name in _SEARCH_PATHS:
            os.putenv(name, os.pathsep.join(filter(None, (os.environ.get(name), *folders))))

    def _keep_links_read_only(self) -> None:
        """Have h5py follow each link read-only, and into the view."""
        h5py = sys.modules["h5py"]
        link_access = h5py.h5p.create(h5py.h5p.LINK_ACCESS)
        link_access.set_elink_acc_flags(h5py.h5f.ACC_RDONLY)

        def link_access_of(obj: Any) -> Any:
            self._search_beside(obj)
            return link_access

        h5py._hl.base.HLObject._lapl = property(link_access_of)
        # Group.get makes its own with this, if it is told how to open a linked file.
        h5py._hl.group.make_lapl = lambda file, *options: link_access_of(file)

    def _linked_files(self, path: str) -> _LinkedFiles:
        if path not in self._links:
            self._links[path] = _LinkedFiles([], [])
            with suppress(OSError), sys.modules["h5py"].File(path, "r") as file:
                self._links[path] = _files_linked_from(file, os.path.dirname(path))
        return self._links[path]

    def _cannot_be_written(self, path: str) -> bool:
        """Whether HDF5 would reach an original, or cost a large copy, if it opened it to write."""
        with suppress(OSError):
            if location := self._paths.find(path).location:
                is_too_large = self._changes.originals.is_too_large_to_copy(location)
                return is_too_large or not self._changes.originals.can_change(location)
        return False

    def _opening(self, name: Any, flags: int, is_family: bool) -> Opening:
        """How to open a file. A family is split into members, whose numbers fill in its name."""
        pattern = os.fsdecode(name)
        if not (is_family and _MEMBER_NUMBER.search(os.path.basename(pattern))):
            return self._paths.opening(name, flags)
        members = list(takewhile(os.path.exists, (pattern % number for number in count())))
        openings = [self._paths.opening(member, flags) for member in members or [pattern % 0]]
        if any(opening.is_read_only for opening in openings):
            return Opening(pattern, is_read_only=True)
        folder = os.path.dirname(openings[0].location)
        return Opening(os.path.join(folder, os.path.basename(pattern)))

    def guard_open_files(self) -> None:
        """Guard the links of the files that were opened to write before the session was forked."""
        h5py = sys.modules["h5py"]
        for file in map(h5py.File, h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)):
            if file.mode == "r":
                continue
            folder = os.path.dirname(os.path.abspath(file.filename))
            leads_to_originals = any(
                map(self._cannot_be_written, _files_linked_from(file, folder).external)
            )
            if leads_to_originals:
                self._changes.note_refusal(_LINKED_FILE)
            if leads_to_originals or not self._changes.areas.covers_every_mount:
                self._keep_links_read_only()

    def open(
        self, original: Original, file: Any, name: Any, mode: str = "r", *more: Any, **keywords: Any
    ) -> None:
        """Replaces h5py.File.__init__. It opens the file in the view, and guards linked files."""
        if not is_path(name) or keywords.get("driver") == "ros3":
            original(file, name, mode, *more, **keywords)
            return
        path = os.path.abspath(os.fsdecode(name))
        if mode in ("x", "w-") and os.path.exists(path):  # HDF5 would first open it to write.
            raise FileExistsError(errno.EEXIST, "Unable to create file (File exists)", name)
        is_family = keywords.get("driver") == "family"
        # The copy comes first, as a search of the original for links would lock a real job out.
        location, is_read_only = self._opening(name, _MODES.get(mode, UPDATE), is_family)
        external: list[str] = []
        if mode in ("r+", "a") and not is_read_only:
            all_external, all_virtual = self._linked_files(path)
            external = list(filter(self._cannot_be_written, all_external))
            virtual = list(filter(self._cannot_be_written, all_virtual))
            if external or virtual:
                self._changes.note_refusal(_LINKED_FILE)
            if virtual:  # HDF5 opens their sources in the mode of the file itself.
                mode = "r"
        # A link that is yet to be made may lead to an original too.
        may_write_to_originals = mode != "r" and not self._changes.areas.covers_every_mount
        self._folders[os.path.abspath(os.fsdecode(location))] = os.path.dirname(path)
        if location != name and mode != "r":
            self._note_written(path, os.fsdecode(location))
        may_link_to_written_files = location != name or system.exists(self._written_files)
        if may_link_to_written_files or external or may_write_to_originals:
            self._keep_links_read_only()
        if is_read_only and mode in ("r+", "a"):
            mode = "r"
        if location != name:
            self._given_names[os.fsdecode(location)] = os.fsdecode(name)
        hdf5_locks.before_opening(location, self._changes)
        original(file, location, mode, *more, **keywords)

    def filename(self, original: Original, file: Any) -> Any:
        """Replaces File.filename, and gives the name that it was opened by.

        h5py itself gets the real location, which it passes on to HDF5.
        """
        location = original(file)
        caller = sys._getframe(2).f_globals.get("__name__", "")  # Past the property's function.
        return location if caller.startswith("h5py.") else self._given_names.get(location, location)

    def use_dataset(self, original: Original, dataset: Any, *more: Any, **keywords: Any) -> Any:
        """Replaces a dataset's reads and writes, and refuses those that could change other files.

        These are any use of a virtual dataset that has just been made, in a file that is still open
        to write, and a write to external storage.
        """
        if not getattr(dataset, "_readonly", False) and dataset.is_virtual:
            self._changes.note_refusal(_LINKED_FILE)
            raise OSError("The sources of a virtual dataset are read-only in a check.")
        if original.__name__ in ("__setitem__", "write_direct") and dataset.external:
            self._refuse_external_storage()
        return original(dataset, *more, **keywords)

    def _refuse_external_storage(self) -> None:
        self._changes.note_refusal(_LINKED_FILE)
        raise OSError("The external storage of a dataset is read-only in a check.")

    def _refuse_linked_file(self) -> None:
        self._changes.note_refusal(_LINKED_FILE)
        raise OSError("A file that HDF5 links to is read-only in a check.")

    def _refuse_if_in_linked_file(self, group: Any, name: str) -> None:
        """Raise OSError if `name` leads through a link into a file that is open in another mode."""
        above = name.rstrip("/").rpartition("/")[0]
        while above and above not in group:
            above = above.rpartition("/")[0]
        if above and group[above].file.mode != group.file.mode:
            self._refuse_linked_file()

    def change_names(self, original: Original, group: Any, *names: Any, **keywords: Any) -> Any:
        """Replaces deleting and moving in a group, and refuses to change a linked file.

        In these, h5py follows links with the right to write.
        """
        for name in (*names, *keywords.values()):
            if isinstance(name, str):
                self._refuse_if_in_linked_file(group, name)
        return original(group, *names, **keywords)

    def copy(
        self, original: Original, group: Any, source: Any, dest: Any, *more: Any, **keywords: Any
    ) -> Any:
        """Replaces Group.copy, which would open a linked source to write, and so mark its file."""
        if isinstance(source, (str, bytes)):
            source = group.get(source, source)
        is_writable = hasattr(source, "file") and source.file.mode != "r"
        if is_writable and keywords.get("expand_external"):
            self._refuse_linked_file()
        for name in (dest, *more[:1], keywords.get("name")):
            if isinstance(name, str):
                self._refuse_if_in_linked_file(group, name)
        return original(group, source, dest, *more, **keywords)

    def add_name(
        self, original: Original, group: Any, name: Any, *more: Any, **keywords: Any
    ) -> Any:
        """Replaces making a group, a dataset or a link, and refuses to make it in a linked file."""
        if isinstance(name, (str, bytes)):
            self._refuse_if_in_linked_file(group, os.fsdecode(name))
        if more and isinstance(more[0], sys.modules["h5py"].ExternalLink):
            target = os.path.join(os.path.dirname(group.file.filename), more[0].filename)
            if self._changes.areas.overlays and self._cannot_be_written(target):
                self._changes.note_refusal(_LINKED_FILE)
                self._keep_links_read_only()
        data = more[2] if len(more) > 2 else keywords.get("data")  # After the shape and the dtype.
        if keywords.get("external") and data is not None:
            self._refuse_external_storage()
        return original(group, name, *more, **keywords)

    def open_by_id(
        self, original: Original, name: Any, flags: int = _ACC_RDWR, fapl: Any = None
    ) -> Any:
        """Replaces h5f.open, and opens the file in the view."""
        wanted = os.O_RDWR if flags & _ACC_RDWR else READ
        location, is_read_only = self._opening(name, wanted, _is_for_a_family(fapl))
        return original(os.fsencode(location), _ACC_RDONLY if is_read_only else flags, fapl=fapl)

    def create_by_id(self, original: Original, name: Any, *more: Any, **keywords: Any) -> Any:
        """Replaces h5f.create, and makes the file in the view."""
        opening = self._opening(name, REPLACE, _is_for_a_family(keywords.get("fapl")))
        return original(os.fsencode(opening.location), *more, **keywords)
