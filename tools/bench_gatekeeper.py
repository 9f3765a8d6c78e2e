"""What the gatekeeper costs a worker whose batches take almost no time to make. Linux only.

python -m tools.bench_gatekeeper
"""

import json
import statistics
import subprocess
import sys

from fixtures.restricted import forbid

PAIRS = 7
MACHINES = {
    "with an overlay and Landlock": (),
    "with neither": ("namespaces", "landlock"),
}
BENCH = [
    *(sys.executable, "-m", "loaderdoctor", "bench", "fixtures.basic:Vectors(100_000)"),
    *("--workers", "1", "--budget", "5", "--output-format", "json"),
]


def rate_without(*lacks):
    printed = subprocess.check_output(BENCH, preexec_fn=lambda: forbid(*lacks))
    points = json.loads(printed)["points"]
    return next(one["samples_per_second"] for one in points if one["workers"] == 1)


def main():
    for name, lacks in MACHINES.items():
        ratios = [rate_without(*lacks) / rate_without(*lacks, "seccomp") for _ in range(PAIRS)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:30}{statistics.median(ratios):.2f}x the rate without it ({spread})")


if __name__ == "__main__":
    main()
