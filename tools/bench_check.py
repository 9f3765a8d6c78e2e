"""A default check of a small healthy dataset, against importing torch."""

import compileall
import subprocess
import sys
from functools import partial

from tools.timing import median_seconds, print_ratios

IMPORT = ["-c", "import torch"]
BARE_IMPORT = ["-c", "import gc, os; gc.disable(); import torch; os._exit(0)"]
TOOL = ["-m", "loaderdoctor"]


def run_together(*commands):
    started = [
        subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL) for words in commands
    ]
    assert all(process.wait() in (0, 1) for process in started)


def unavoidable_imports():
    """One to build the dataset, and then those of two spawned workers and the forkserver."""
    run_together(BARE_IMPORT)
    run_together(*[BARE_IMPORT] * 3)


def main():
    compileall.compile_dir("loaderdoctor", quiet=1)  # As an installation would.
    commands = {
        "check": ["check", "fixtures.basic:Vectors(64)"],
        "--help": ["--help"],
        "show": ["show", "tests/samples/report-v1.json"],
        "explain": ["explain", "unloadable"],
    }
    actions = {
        "import torch": partial(run_together, IMPORT),
        "the four imports that a check needs": unavoidable_imports,
        **{name: partial(run_together, TOOL + words) for name, words in commands.items()},
    }
    return not print_ratios(median_seconds(actions, repeats=5), {"check": 2.5})


if __name__ == "__main__":
    sys.exit(main())
