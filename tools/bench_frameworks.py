"""`bench` against a known rate: python -m tools.bench_frameworks paddle|mindspore"""

import sys

import loaderdoctor
from integration.frameworks.sources import SAMPLE_SECONDS

COUNTS = {"paddle": [0, 1, 2, 4], "mindspore": [1, 2]}


def main(framework):
    target = f"integration.frameworks.{framework}_loaders:steady"
    errors = []
    for point in loaderdoctor.bench(target, workers=COUNTS[framework]).points:
        errors.append(point.samples_per_second * SAMPLE_SECONDS / max(1, point.workers) - 1)
        print(
            f"{point.workers} workers: {point.samples_per_second:.1f} samples/s, {errors[-1]:+.1%}"
        )
    return max(map(abs, errors)) > 0.03


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
