"""`bench --own-step` against plain runs and against arithmetic, and advice on a busy machine.

python -m tools.bench_own_step [loop] [trainer] [lightning] [stand_in] [busy]

`resnet` is for a GPU, and runs only if it is named.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import loaderdoctor
from fixtures import workloads
from tools.bench_throughput import medians

SCRIPTS = Path(__file__).parents[1] / "integration" / "scripts"
LOOP = sys.executable, "-m", "fixtures.loop"
STEP_SECONDS, LOAD_SECONDS = 0.1, 0.16
"""For the stand-in. They are long beside the 2 ms or so that its Python takes for a batch."""


def plain_rate(*words, cwd=None):
    done = subprocess.run(words, check=True, capture_output=True, text=True, cwd=cwd)
    return float(done.stdout.split()[-1])


def flags_for(advice):
    flags = [f"--workers={advice.workers}"]
    if advice.workers:
        flags.append(f"--prefetch-factor={advice.prefetch_factor}")
    if advice.pin_memory:
        flags.append("--pin-memory")
    return flags


def gain_against_plain_runs(name, *words, budget=20, cwd=None):
    """`words` print their own rate. Returns whether the confirmed gain is within 10% of theirs."""
    report = loaderdoctor.bench(loaderdoctor.Command(*words), own_step=True, budget=budget)
    if not (report.confirmed and report.confirmed.holds):
        print(report, f"MISS {name}: no advice was confirmed.", sep="\n", flush=True)
        return False
    own = plain_rate(*words, cwd=cwd)
    advised = plain_rate(*words, *flags_for(report.recommended), cwd=cwd)
    error = report.confirmed.gain / (advised / own) - 1
    print(
        f"{name}: {report.recommended.arguments} gains {report.confirmed.gain:.2f}x, and "
        f"{advised / own:.2f}x in plain runs ({error:+.1%}). The table's rows show "
        f"{report.current_point.samples_per_second:.0f} and "
        f"{report.recommended.samples_per_second:.0f} samples/s on {report.benchmark.device}, and "
        f"the plain runs {own:.0f} and {advised:.0f}.",
        flush=True,
    )
    return abs(error) <= 0.1


def loop():
    return gain_against_plain_runs("loop", *LOOP)


def script(name):
    with tempfile.TemporaryDirectory() as folder:
        file = SCRIPTS / f"starved_{name}.py"
        return gain_against_plain_runs(name, sys.executable, str(file), cwd=folder)


def trainer():
    return script("trainer")


def lightning():
    return script("lightning")


def resnet():
    return gain_against_plain_runs("ResNet-50", sys.executable, "-m", "fixtures.resnet")


def seconds_by_arithmetic(device, workers):
    if workers:
        return max(STEP_SECONDS, LOAD_SECONDS / workers)
    return LOAD_SECONDS + STEP_SECONDS if device == "waits" else max(LOAD_SECONDS, STEP_SECONDS)


def stand_in():
    errors = []
    for device in ("waits", "runs-ahead"):
        times = f"--sample-ms={1000 * LOAD_SECONDS / 8}", f"--step-ms={1000 * STEP_SECONDS}"
        command = loaderdoctor.Command(*LOOP, f"--device={device}", *times)
        report = loaderdoctor.bench(command, own_step=True, workers=[0, 1, 4], budget=25)
        for point in report.points:
            errors.append(
                seconds_by_arithmetic(device, point.workers) / point.seconds_per_batch - 1
            )
            print(f"stand-in, {device}, {point.workers} workers: {errors[-1]:+.1%}", flush=True)
    return len(errors) == 6 and max(map(abs, errors)) <= 0.05


@contextmanager
def busy_processes(count):
    started = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def busy(runs=10):
    """The true rates are those of plain loops under the same load."""
    with busy_processes(4):
        advised = [
            loaderdoctor.bench("fixtures.workloads:steady", step_ms=50).recommended
            for _ in range(runs)
        ]
        chosen = [(advice.workers, advice.prefetch_factor) for advice in advised]
        true = medians(workloads.steady(), sorted({*chosen, (4, 2), (6, 2), (8, 2)}), 50, 3)
    shares = [true[settings] / max(true.values()) for settings in chosen]
    print(
        f"busy: advised {[workers for workers, _ in chosen]} workers, at a median of "
        f"{statistics.median(shares):.0%} of the best true rate, and at worst {min(shares):.0%}."
    )
    return sum(share >= 0.9 for share in shares) >= 0.9 * runs


def main():
    parts = {part.__name__: part for part in (loop, trainer, lightning, stand_in, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    names = parser.parse_args().parts or list(parts)
    results = [(parts | {"resnet": resnet})[name]() for name in names]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
