"""The GPU tests and benchmarks. They use no network, and are stopped after nine minutes.

It needs the `test` extra and torchvision.
"""

import subprocess
import sys
import time

import torch

from loaderdoctor.frameworks.pytorch import devices

SECONDS = 540
_ON_THE_GPU = "--budget=15", "--device=cuda"
RUNS = (
    ["pytest", "-q", "tests/test_gpu.py", "tests/test_gpu_faults.py"],
    ["tools.bench_own_step", "resnet"],
    ["loaderdoctor", "bench", "fixtures.workloads:steady", "--step-ms=50", *_ON_THE_GPU],
    ["loaderdoctor", "bench", "fixtures.workloads:photos", "--gpus=4", *_ON_THE_GPU],
)


def main():
    if not devices.is_available("cuda"):
        return "This needs a GPU with CUDA."
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    deadline, failed = time.monotonic() + SECONDS, []
    for words in RUNS:
        process = subprocess.Popen([sys.executable, "-m", *words])
        try:
            if process.wait(deadline - time.monotonic()):
                failed.append(" ".join(words))
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()
            return f"Time ran out in: {' '.join(words)}"
    return f"These failed: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
