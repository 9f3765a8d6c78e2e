"""Makes the environment that gets our hook into a command, and notices a Python that lost it.

It runs outside the command: in the supervisor, the session server or the watcher.
"""

import os
import re
from itertools import takewhile
from pathlib import Path

import psutil

from loaderdoctor.model.version import VERSION
from loaderdoctor.objects.frames import START_FOLDER_VARIABLE
from loaderdoctor.private_files.children import BOOTSTRAP_FOLDER, BOOTSTRAP_VARIABLE, with_bootstrap
from loaderdoctor.process.reaping import UNREADABLE

FOREIGN_PYTHON_FILE = "foreign-python"
HOOK_LOST = (
    "The command runs a Python that loaderdoctor cannot enter, so it was stopped. loaderdoctor is "
    "not installed in that Python, and the command overwrites PYTHONPATH or passes -I or -E."
)
_START_UP_CPU_SECONDS = 0.2
_FRAMEWORK_LIBRARIES = ("libtorch", "libpaddle", "libmindspore")


def environment_with_hook(**variables: str) -> dict[str, str]:
    """Our environment with `variables`, set so that each Python imports our sitecustomize."""
    path = with_bootstrap(os.environ.get("PYTHONPATH"))
    ours = {"LOADERDOCTOR_VERSION": VERSION, START_FOLDER_VARIABLE: os.getcwd(), "PYTHONPATH": path}
    return {**os.environ, **ours, BOOTSTRAP_VARIABLE: BOOTSTRAP_FOLDER, **variables}


def hooked_environment(folder: Path) -> dict[str, str]:
    """The environment of a command that is the session in `folder`.

    It runs in the session server.
    """
    # torchrun would leave a folder in the temporary directory.
    logs = os.environ.get("PET_LOG_DIR", str(folder))
    return environment_with_hook(LOADERDOCTOR_SESSION=str(folder), PET_LOG_DIR=logs)


def _is_python(process: psutil.Process) -> bool:
    return Path(process.exe()).name.lower().startswith("python")


def _ignores_the_environment(process: psutil.Process) -> bool:
    """Whether this Python was started with -I or -E."""
    options = takewhile(lambda word: word.startswith("-"), process.cmdline()[1:])
    return any(re.fullmatch(r"-[a-zA-Z]*[IE][a-zA-Z]*", option) for option in options)


def _has_loaded_a_framework(process: psutil.Process) -> bool:
    maps = process.memory_maps() if hasattr(process, "memory_maps") else ()
    return any(Path(mapping.path).name.startswith(_FRAMEWORK_LIBRARIES) for mapping in maps)


def _came_in_by_pth_file(process: psutil.Process, folder: Path) -> bool:
    """Whether loaderdoctor.pth has brought our sitecustomize into this Python, or still may.

    Our sitecustomize leaves a mark then. A fork has its parent's.
    """
    if sum(process.cpu_times()[:2]) < _START_UP_CPU_SECONDS:
        return True  # It may be about to.
    same_program = takewhile(
        lambda ancestor: ancestor.exe() == process.exe(), [process, *process.parents()]
    )
    return any((folder / f"{marked.pid}.hooked").exists() for marked in same_program)


def has_lost_the_hook(process: psutil.Process, folder: Path) -> bool:
    """Whether a launcher started this Python without our sitecustomize, so that it would train.

    It runs in the supervisor.
    """
    try:
        if not _is_python(process):
            return False
        variables = process.environ()
        parent = process.parent()
        is_in_session = "LOADERDOCTOR_SESSION" in variables
        has_path = BOOTSTRAP_FOLDER in variables.get("PYTHONPATH", "")
        came_in_by_path = has_path and not _ignores_the_environment(process)
        if came_in_by_path or (is_in_session and _came_in_by_pth_file(process, folder)):
            return False
        # A hooked script may start helpers as it likes. The session server is not hooked.
        parent_variables = parent.environ() if parent and _is_python(parent) else {}
        is_launched = (
            is_in_session and not has_path and "LOADERDOCTOR_SESSION" not in parent_variables
        )
        return is_launched or _has_loaded_a_framework(process)
    except UNREADABLE:
        return False
