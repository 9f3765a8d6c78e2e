"""The command line and environment of a session that is not forked from the session server."""

import os
from pathlib import Path

import psutil

from loaderdoctor.model.version import VERSION
from loaderdoctor.process.reaping import UNREADABLE

FOREIGN_PYTHON_FILE = "foreign-python"
HOOK_LOST = (
    "The command overwrites PYTHONPATH, which loaderdoctor needs to catch its loaders, so it was "
    "stopped. Extend the variable instead: PYTHONPATH=src:$PYTHONPATH"
)
_BOOTSTRAP = Path(__file__).with_name("bootstrap")


def environment_with_hook(**variables: str) -> dict[str, str]:
    """For a command whose Pythons should import our sitecustomize."""
    path = os.pathsep.join(filter(None, (str(_BOOTSTRAP), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "LOADERDOCTOR_VERSION": VERSION, "PYTHONPATH": path, **variables}


def hooked_environment(folder: Path) -> dict[str, str]:
    # torchrun would leave a folder in the temporary directory.
    logs = os.environ.get("PET_LOG_DIR", str(folder))
    return environment_with_hook(LOADERDOCTOR_SESSION=str(folder), PET_LOG_DIR=logs)


def _is_python(process: psutil.Process) -> bool:
    return Path(process.exe()).name.lower().startswith("python")


def has_lost_the_hook(process: psutil.Process) -> bool:
    """Whether a launcher started this Python with another PYTHONPATH, so that it would train."""
    try:
        if not _is_python(process):
            return False
        variables, parent = process.environ(), process.parent()
        hooked = str(_BOOTSTRAP) in variables.get("PYTHONPATH", "")
        # A hooked script may start helpers as it likes. The session server is not hooked.
        above = parent.environ() if parent and _is_python(parent) else {}
        is_helper = "LOADERDOCTOR_SESSION" in above
        return "LOADERDOCTOR_SESSION" in variables and not hooked and not is_helper
    except UNREADABLE:
        return False
