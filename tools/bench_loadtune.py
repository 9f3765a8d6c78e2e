"""`bench` beside loadtune, its nearest peer: time taken, and the speed of each one's advice.

pip install loadtune; python -m tools.bench_loadtune [--workloads FILE]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import loadtune
from loadtune.workload import load_workload

import loaderdoctor
from loaderdoctor.targets.importing import build
from loaderdoctor.targets.spec import parse_spec
from tools.bench_throughput import STEP_MS, medians

WORKLOAD = """
import sys, time, torch
from loadtune.workload import Workload
sys.path.insert(0, {root!r})
from loaderdoctor.targets.importing import build
from loaderdoctor.targets.spec import parse_spec

def step(model, optimizer, batch, device):
    time.sleep({step_ms} / 1000)
    return torch.zeros(())

def get_workload():
    loader = build(parse_spec({spec!r}))
    return Workload(
        "workload", lambda: loader.dataset, lambda: torch.nn.Linear(1, 1), step,
        lambda model: torch.optim.SGD(model.parameters(), lr=0), loader.batch_size,
    )
"""


def ask_loadtune(spec, step_ms):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tuned_workload.py")
        file.write_text(WORKLOAD.format(root=str(Path.cwd()), spec=spec, step_ms=step_ms))
        knobs = loadtune.tune(load_workload(str(file)), verbose=False).best.knobs
    return knobs.num_workers, knobs.prefetch_factor


def ask_loaderdoctor(spec, step_ms):
    advice = loaderdoctor.bench(spec, step_ms=step_ms, device="cpu").recommended
    return advice.workers, advice.prefetch_factor, advice.threads_limited


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STEP_MS))
    parser.add_argument("--workloads", default="fixtures/workloads.py")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name in options.names:
        spec, answers = f"{Path(options.workloads).absolute()}:{name}", {}
        for tool, ask in (("loaderdoctor", ask_loaderdoctor), ("loadtune", ask_loadtune)):
            started = time.perf_counter()
            answers[tool] = ask(spec, STEP_MS[name]), time.perf_counter() - started
        settings = [advice for advice, _ in answers.values()]
        rates = medians(build(parse_spec(spec)), settings, STEP_MS[name], seconds=5)
        for tool, (advice, seconds) in answers.items():
            print(
                f"{name:11}{tool:13}{seconds:4.0f} s  workers {advice[0]}, prefetch {advice[1]}: "
                f"{rates[advice]:.0f} samples/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
