"""The GPU tests, and then the GPU benchmark."""

import subprocess
import sys

import torch

RUNS = (
    ["pytest", "-m", "gpu"],
    ["loaderdoctor", "bench", "fixtures.workloads:steady", "--device=cuda", "--step-ms=50"],
    ["loaderdoctor", "bench", "fixtures.workloads:photos", "--device=cuda", "--gpus=4"],
)

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    sys.exit(max(subprocess.call([sys.executable, "-m", *words]) for words in RUNS))
