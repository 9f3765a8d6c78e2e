"""A default check of a dataset against importing torch, and of a script against starting it."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial

from tools.timing import median_seconds, print_ratios

IMPORT = ["-c", "import torch"]
BARE_IMPORT = ["-c", "import gc, os; gc.disable(); import torch; os._exit(0)"]
TOOL = ["-m", "loaderdoctor"]


def run_together(*commands):
    started = [
        subprocess.Popen(
            [sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for words in commands
    ]
    assert all(process.wait() in (0, 1) for process in started)


def unavoidable_imports():
    """One to build the dataset, and then those of two spawned workers."""
    run_together(BARE_IMPORT)
    run_together(*[BARE_IMPORT] * 2)


def script_is_within_limits(folder):
    """Time a script with three loaders, whose imports are padded to three seconds."""
    unpadded = median_seconds({"import": partial(run_together, BARE_IMPORT)}, repeats=3)["import"]
    os.environ["IMPORT_SECONDS"] = str(max(0, 3 - unpadded))
    # Apart from this project's other files, which `fix` would search for uses of the tracker.
    script = [shutil.copy("fixtures/three_loaders.py", folder)]
    command = ["--", sys.executable, *script]
    actions = {
        "a plain start of the script": partial(run_together, script),
        "check": partial(run_together, [*TOOL, "check", *command]),
        "check, with a fault": partial(run_together, [*TOOL, "check", *command, "--tracker"]),
        "fix": partial(run_together, [*TOOL, "fix", *command, "--tracker"]),
    }
    limits = {"check": 4.5, "check, with a fault": 4.5}
    return print_ratios(median_seconds(actions, repeats=3), limits)


def dataset_is_within_limits():
    commands = {
        "check": ["check", "fixtures.basic:Vectors(64)"],
        "--help": ["--help"],
        "show": ["show", "tests/samples/report-v1.json"],
        "explain": ["explain", "unloadable"],
    }
    actions = {
        "import torch": partial(run_together, IMPORT),
        "the three imports that a check needs": unavoidable_imports,
        **{name: partial(run_together, TOOL + words) for name, words in commands.items()},
    }
    return print_ratios(median_seconds(actions, repeats=5), {"check": 2.5})


def main():
    compileall.compile_dir("loaderdoctor", quiet=1)  # As an installation would.
    with tempfile.TemporaryDirectory() as folder:
        return not all([dataset_is_within_limits(), script_is_within_limits(folder)])


if __name__ == "__main__":
    sys.exit(main())
