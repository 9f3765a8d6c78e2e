"""The command line and environment of a session that is not simply forked from the keeper."""

import os
import socket
import sys
from pathlib import Path

import psutil

from loaderdoctor.model.version import VERSION
from loaderdoctor.probe.runtime.reaping import UNREADABLE

FOREIGN_PYTHON_FILE = "foreign-python"
HOOK_LOST = (
    "The command overwrites PYTHONPATH, which loaderdoctor needs to catch its loaders, so it was "
    "stopped. Extend the variable instead: PYTHONPATH=src:$PYTHONPATH"
)
_BOOTSTRAP = Path(__file__).with_name("bootstrap")


def hooked_environment(folder: Path) -> dict[str, str]:
    folders = str(_BOOTSTRAP), os.environ.get("PYTHONPATH")
    return {
        **os.environ,
        "LOADERDOCTOR_SESSION": str(folder),
        "LOADERDOCTOR_VERSION": VERSION,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        # torchrun would leave a folder in the temporary directory.
        "PET_LOG_DIR": os.environ.get("PET_LOG_DIR", str(folder)),
    }


def _is_python(process: psutil.Process) -> bool:
    return Path(process.exe()).name.lower().startswith("python")


def has_lost_the_hook(process: psutil.Process) -> bool:
    """Whether a launcher started this Python with another PYTHONPATH, so that it would train."""
    try:
        if not _is_python(process):
            return False
        variables, parent = process.environ(), process.parent()
        hooked = str(_BOOTSTRAP) in variables.get("PYTHONPATH", "")
        # A hooked script may start helpers as it likes. The keeper is a Python too, but unhooked.
        above = parent.environ() if parent and _is_python(parent) else {}
        is_helper = "LOADERDOCTOR_SESSION" in above
        return "LOADERDOCTOR_SESSION" in variables and not hooked and not is_helper
    except UNREADABLE:
        return False


def under_torchrun(command: list[str], ranks: int, folder: Path) -> list[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", f"--log-dir={folder}"),
        *("--no-python", *command),
    ]
