"""A default check of a small healthy dataset, against importing torch."""

import subprocess
import sys
from functools import partial

from tools.timing import median_seconds, print_ratios

COMMANDS = {
    "import torch": ["-c", "import torch"],
    "check": ["-m", "loaderdoctor", "check", "fixtures.basic:Vectors(64)"],
    "--help": ["-m", "loaderdoctor", "--help"],
    "explain": ["-m", "loaderdoctor", "explain", "unloadable"],
}


def main():
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    actions = {name: partial(run, [sys.executable, *words]) for name, words in COMMANDS.items()}
    return not print_ratios(median_seconds(actions, repeats=5), {"check": 4})


if __name__ == "__main__":
    sys.exit(main())
