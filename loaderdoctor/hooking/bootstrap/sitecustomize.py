"""Installs our hooks as a Python starts, since Python imports any module of this name.

It runs in each Python of the user's command or the watched job, and in any that a session starts,
such as a spawned worker. That may be any Python, with or without loaderdoctor. When `fix` tries a
repair, it runs in the session server too.
"""

import contextlib
import os
import sys

OLDEST_PYTHON = (3, 10)
TOO_OLD = "loaderdoctor stopped a Python older than 3.10, as it cannot keep its files private.\n"
NO_STORE = (
    "loaderdoctor stopped this Python, as the check that started it is over or is on another "
    "machine.\nTo check a job of several nodes, run loaderdoctor on each.\n"
)


def stop(message: str) -> None:
    """Print `message`, and end this Python before it runs the user's program."""
    sys.stderr.write(message)
    sys.stderr.flush()
    os._exit(2)


class ForeignPython:
    """An import finder for a Python that we cannot hook.

    Such a Python does no harm until it imports a framework. The finder then leaves a note in
    `folder`, and ends the process if `must_stop`.
    """

    def __init__(self, folder: str, must_stop: bool) -> None:
        self.folder = folder
        self.must_stop = must_stop

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in ("torch", "paddle", "mindspore"):
            return
        note_file = os.path.join(self.folder, "foreign-python")
        with contextlib.suppress(OSError), open(note_file, "w") as note:
            note.write(sys.executable)
        if self.must_stop:  # It would go on to train.
            stop("")


def has_our_version() -> bool:
    """Whether this Python can import the same version of loaderdoctor as started it."""
    if sys.version_info < OLDEST_PYTHON:
        return False
    try:
        from loaderdoctor.model.version import VERSION
    except (ImportError, SyntaxError):
        return False
    return os.environ.get("LOADERDOCTOR_VERSION") == VERSION


def forget_our_package() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "loaderdoctor"]:
        del sys.modules[name]


def keep_files_private(is_installed: bool) -> None:
    """Enter the session's private view of the files, with the loaderdoctor that holds this file.

    A launcher's own Python may lack loaderdoctor, and may remove files all the same.
    """
    if not is_installed:
        forget_our_package()
    package_parent = os.path.join(os.path.dirname(__file__), os.pardir, os.pardir, os.pardir)
    sys.path.insert(0, os.path.abspath(package_parent))
    try:
        __import__("loaderdoctor")
    finally:
        del sys.path[0]
    from loaderdoctor.private_files import entering

    entering.install()


def enter_store(is_installed: bool) -> None:
    """Keep this Python's files private, if the environment names a store."""
    store = os.environ.get("LOADERDOCTOR_FILES")
    if store:
        if not os.path.isdir(store):
            stop(NO_STORE)
        if sys.version_info < OLDEST_PYTHON:
            if "LOADERDOCTOR_NO_KERNEL_HELP" in os.environ:
                stop(TOO_OLD)
            return
        try:
            keep_files_private(is_installed)
        except Exception as error:  # Python would only print it, and run the program unprotected.
            stop(f"loaderdoctor could not keep this Python's files private: {error!r}\n")


def has_been_put_on_the_path() -> bool:
    """Whether the user's own sitecustomize has made loaderdoctor importable, as Nix's does."""
    from importlib.machinery import PathFinder

    return PathFinder.find_spec("loaderdoctor") is not None and has_our_version()


def hook_loaders(is_installed: bool) -> None:
    """Hook this Python's loaders, if the environment asks for that."""
    session_folder = os.environ.get("LOADERDOCTOR_SESSION")
    folder = session_folder or os.environ.get("LOADERDOCTOR_WATCH")
    if not folder:
        return
    if is_installed:
        with contextlib.suppress(ImportError):
            if session_folder:
                __import__("loaderdoctor.probe.command.entry")
            else:
                __import__("loaderdoctor.watching.inside.entry")
            return
    sys.meta_path.insert(0, ForeignPython(folder, must_stop=bool(session_folder)))


def run_the_one_we_hide() -> None:
    """Take this folder off sys.path, and import the user's own sitecustomize if there is one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def note_lost_path() -> None:
    """Leave a mark if this Python came here by loaderdoctor.pth, and not by PYTHONPATH.

    Without the mark, it would be taken for one that has lost its hook.
    """
    folder = os.environ.get("LOADERDOCTOR_SESSION")
    python_path = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    if folder and os.path.dirname(__file__) not in python_path:
        with contextlib.suppress(OSError):
            open(os.path.join(folder, f"{os.getpid()}.hooked"), "w").close()


if __name__ == "sitecustomize":
    note_lost_path()
    if "LOADERDOCTOR_PATCHES" in os.environ:
        __import__("loaderdoctor_patches").install(os.environ["LOADERDOCTOR_PATCHES"])
    was_installed = has_our_version()
    enter_store(was_installed)
    try:
        run_the_one_we_hide()
    finally:
        hook_loaders(was_installed or has_been_put_on_the_path())
