"""Making a session's store, and putting a process into its view.

It runs in a session and in every Python that the session starts, except where a docstring names
another process.
"""

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files import (
    audit,
    children,
    downloads,
    landlock,
    libraries,
    main_script,
    os_functions,
    other_processes,
    overlay,
    replacing,
    shared_blocks,
    signals,
)
from loaderdoctor.private_files.areas import (
    STORE_VARIABLE,
    Area,
    Areas,
    mount_namespace,
    writable_folders,
)
from loaderdoctor.private_files.changes import Changes
from loaderdoctor.private_files.children import TEMPORARY_VARIABLE, USERS_TEMPORARY_VARIABLE

if sys.platform == "linux":
    import resource

_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SHORT_FOLDER = Path("/tmp")
_LONGEST_SOCKET_FOLDER = 69
"""A socket's path has at most 103 bytes on macOS, and torch adds 34."""
_installed: list[Areas] = []


def make_store(store: str, shared: list[str], is_live: bool) -> Areas:
    """Make a session's store, and save its areas there. It runs in the session server.

    `is_live` says whether the target, its collate_fn or its step is an object of the caller's.
    """
    areas = Areas(os.path.realpath(store), shared)
    areas.allowed = writable_folders()
    areas.has_callers_objects = is_live
    os.makedirs(areas.temporary_folder)
    if os.name == "posix" and len(os.fsencode(areas.temporary_folder)) > _LONGEST_SOCKET_FOLDER:
        # torch's file_system strategy, which is the default on macOS, makes a socket there.
        link = _SHORT_FOLDER / f"{Path(areas.scratch_folder).name}-{Path(store).parent.name}"
        with suppress(OSError):
            link.symlink_to(areas.temporary_folder)
            areas.short_temporary_folder = str(link)
    areas.save()
    return areas


def remove_short_links(scratch: Path) -> None:
    """Remove the links that `make_store` has made for the sessions in `scratch`."""
    for session in scratch.glob("*"):
        with suppress(OSError):
            (_SHORT_FOLDER / f"{scratch.name}-{session.name}").unlink()


def variables_for(areas: Areas, with_overlay: bool) -> dict[str, str]:
    """Write the shell's scripts, and return the variables with which a Python enters the view.

    It runs in the session server, or in a session that was forked from that.
    """
    return {
        STORE_VARIABLE: areas.store,
        USERS_TEMPORARY_VARIABLE: os.environ.get(TEMPORARY_VARIABLE, ""),
        "PYTHONPATH": children.with_bootstrap(os.environ.get("PYTHONPATH")),
        children.BOOTSTRAP_VARIABLE: children.BOOTSTRAP_FOLDER,
        **_variables_for_other_programs(areas, with_overlay),
    }


def _variables_for_other_programs(areas: Areas, with_overlay: bool) -> dict[str, str]:
    """Write the shell's scripts, and return the variables for shells and compilers.

    They see only what the kernel does, and so need help.
    """
    from loaderdoctor.private_files import shell_scripts

    variables = {}
    if not with_overlay:
        variables = {name: os.path.join(areas.temporary_folder, name) for name in _COMPILER_CACHES}
        if not landlock.is_available():
            variables[children.NO_KERNEL_HELP_VARIABLE] = "1"
    if os.name == "posix":
        folder = os.path.join(areas.store, children.SCRIPTS_FOLDER)
        os.mkdir(folder)
        # A tmux that is run by its whole path then finds no server to hand a job to.
        variables |= {"TMUX": "", "TMUX_TMPDIR": areas.temporary_folder}
        variables |= shell_scripts.write_scripts(folder, areas, with_overlay)
    return variables


def confine(areas: Areas, with_overlay: bool) -> None:
    """Have the kernel overlay the user's folders, and refuse writes elsewhere.

    It runs in a session's first process, and holds for all its children.
    """
    if sys.platform == "linux":  # A crash would replace the file `core` in the current folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    if with_overlay:
        overlay.cover(areas)
        areas.save()
    # Workers need files in /dev/shm. A new folder there would be a dataset that a shell stages.
    folders = [folder for folder in (*areas.shared, *areas.overlays) if folder != "/dev"]
    landlock.allow_writes_only_in(folders, only_files_in="/dev")


def _use_own_temporary_folder(areas: Areas) -> None:
    """Give new temporary files real paths in the store, so that native code can use them.

    The program still sees its usual temporary folder, where its data may have been staged.
    """

    def choose_folder(original: replacing.Original, prefix: Any, suffix: Any, folder: Any) -> Any:
        prefix, suffix, chosen, kind = original(prefix, suffix, folder)
        if folder is None:
            chosen = areas.temporary_folder if kind is str else os.fsencode(areas.temporary_folder)
        return prefix, suffix, chosen, kind

    when_imported(
        "tempfile",
        lambda: replacing.replace_function(
            sys.modules["tempfile"], "_sanitize_params", choose_folder
        ),
    )
    if os.environ.get(TEMPORARY_VARIABLE) == areas.short_temporary_folder:
        os.environ[TEMPORARY_VARIABLE] = os.environ[USERS_TEMPORARY_VARIABLE]
        if not os.environ[TEMPORARY_VARIABLE]:
            del os.environ[TEMPORARY_VARIABLE]
    os.putenv(TEMPORARY_VARIABLE, areas.short_temporary_folder)


def install() -> Areas:
    """Route the file operations of this Python and its forks through the view.

    The environment names the store. A second call changes nothing.
    """
    if _installed:
        return _installed[0]
    areas = Areas.saved_in(os.environ[STORE_VARIABLE])
    _installed.append(areas)
    if areas.mount_namespace != mount_namespace():
        areas.overlays = {}  # A scheduler's daemon started this process, outside our mounts.
        areas.covers_every_mount = False
    changes = Changes(areas)
    temporary_folder = areas.outer_temporary_folder
    is_overlaid = areas.of(temporary_folder) is Area.OVERLAID
    if not is_overlaid:  # Landlock has to leave /dev/shm open.
        audit.install(changes)
    is_writable = is_overlaid and changes.originals.can_change(temporary_folder)
    os_functions.install(changes)
    folder_for_programs = None if is_writable else areas.short_temporary_folder
    children.install(changes.view, folder_for_programs, bool(areas.overlays))
    main_script.install(changes.view)
    other_processes.install(areas)
    libraries.install(changes)
    downloads.install(areas)
    shared_blocks.install(changes)
    if sys.platform == "linux":
        signals.install()
    if not is_writable:
        _use_own_temporary_folder(areas)
    replacing.rebind(sys.modules)
    return areas


def installed_areas() -> Areas:
    """The areas of the view that this process is in."""
    return _installed[0]


def remove_tree(folder: str | os.PathLike[str]) -> None:
    """Remove a folder and all in it, including folders that even their owner cannot enter.

    A store may hold those. It runs in the supervisor or the session server.
    """
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):
        for above, folders, files in os.walk(folder):
            # Windows does not remove a file that is read-only.
            names = folders + files if sys.platform == "win32" else folders
            for name in names:
                path = os.path.join(above, name)
                if not os.path.islink(path):
                    with suppress(OSError):
                        os.chmod(path, stat.S_IRWXU)
        shutil.rmtree(folder, ignore_errors=True)


def remove_tree_except(folder: Path, kept: list[Path]) -> None:
    """As `remove_tree`, but the folders in `kept` stay, with the way to them."""
    if not any(path.is_relative_to(folder) for path in kept):
        remove_tree(folder)
    elif folder not in kept:
        for member in folder.iterdir():
            if member.is_dir() and not member.is_symlink():
                remove_tree_except(member, kept)
            else:
                member.unlink(missing_ok=True)
