"""The command line and environment of a session that is not simply forked from the keeper."""

import os
import socket
import sys
from pathlib import Path

from loaderdoctor.model.version import VERSION

FOREIGN_PYTHON_FILE = "foreign-python"
_BOOTSTRAP = Path(__file__).with_name("bootstrap")


def hooked_environment(folder: Path) -> dict[str, str]:
    def prepended(name: str, value: str, separator: str) -> str:
        return separator.join(filter(None, (value, os.environ.get(name))))

    hook = "default::loaderdoctor.probe.command.entry.Hook"
    return {
        **os.environ,
        "LOADERDOCTOR_SESSION": str(folder),
        "LOADERDOCTOR_VERSION": VERSION,
        "PYTHONPATH": prepended("PYTHONPATH", str(_BOOTSTRAP), os.pathsep),
        "PYTHONWARNINGS": prepended("PYTHONWARNINGS", hook, ","),
        # torchrun would leave a folder in the temporary directory.
        "PET_LOG_DIR": os.environ.get("PET_LOG_DIR", str(folder)),
    }


def under_torchrun(command: list[str], ranks: int, folder: Path) -> list[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", f"--log-dir={folder}"),
        *("--no-python", *command),
    ]
