"""Ten checks of the same healthy and faulty loaders, on busy cores, must give the same findings."""

import argparse
import os
import subprocess
import sys
from collections import Counter

import loaderdoctor
from fixtures import decoys, faulty, healthy, silent

REPEATS = 10
MAKERS = (
    *(healthy.Noisy, decoys.ShuffleBuffer, decoys.CyclicGarbage),
    *(silent.rare_transform, silent.CachedFunction, faulty.global_behind_augmentation),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spinners", type=int, default=os.cpu_count(), help="busy loops to run")
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(parser.parse_args().spinners)]
    outcomes = Counter()
    try:
        for _ in range(REPEATS):
            report = loaderdoctor.check(
                lambda: {make.__name__: make() for make in MAKERS},
                start_methods=["fork", "forkserver"],
            )
            outcomes[
                tuple(sorted((f.loader, f.rule, f.path, f.start_methods) for f in report.findings))
            ] += 1
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    for findings, count in outcomes.items():
        print(f"{count} of {REPEATS} checks found:", *findings, sep="\n  ")
    return len(outcomes) != 1


if __name__ == "__main__":
    sys.exit(main())
