"""Taking the batches on a GPU."""

import os
from collections import deque
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch

from loaderdoctor.frameworks.consumer import Consumer, Step, StepTotals
from loaderdoctor.frameworks.pytorch.moving import left_behind, to_device
from loaderdoctor.model.errors import UsageError

_STEPS_AHEAD = 2
"""The host may queue this many steps, which keeps the GPU busy without hoarding batches."""
_MATRIX_SIDE = 2048
_CALIBRATION_PRODUCTS = 50
_GPU_USE_SECONDS = 0.2


class GpuConsumer(Consumer):
    def __init__(self, step: Step | None, step_ms: float | None) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device())
        self.device_name = torch.cuda.get_device_name(self._device)
        self.gpus = torch.cuda.device_count()
        self._in_flight: deque[list[Any]] = deque()
        self._use_readings: list[int] = []
        self._use_read_at = 0.0
        super().__init__(step, step_ms)

    def _timed_step(self, seconds: float) -> Step:
        left, out = torch.rand(2, _MATRIX_SIDE, _MATRIX_SIDE, device=self._device)

        def multiply(products: int) -> None:
            for _ in range(products):
                torch.mm(left, left, out=out)

        def timed(products: int) -> float:
            torch.cuda.synchronize(self._device)
            started = perf_counter()
            multiply(products)
            torch.cuda.synchronize(self._device)
            return (perf_counter() - started) / products

        timed(_CALIBRATION_PRODUCTS)  # Loads cuBLAS and raises the clocks.
        products = max(1, round(seconds / timed(_CALIBRATION_PRODUCTS)))
        return lambda batch: multiply(products)

    def _settle(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            start, copied, done = self._in_flight.popleft()
            done.synchronize()
            self._totals.copy_seconds += start.elapsed_time(copied) / 1000
            self._totals.step_seconds += copied.elapsed_time(done) / 1000 if self._step else 0

    def _read_use(self) -> None:
        if perf_counter() - self._use_read_at > _GPU_USE_SECONDS:
            self._use_read_at = float("inf")
            with suppress(Exception):  # torch asks nvidia-ml-py, which is optional.
                self._use_readings.append(torch.cuda.utilization(self._device))
                self._use_read_at = perf_counter()

    def take(self, batch: Any) -> None:
        start, copied, done = events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        start.record()
        moved = to_device(batch, self._device)
        if self.convert:
            moved = self.convert(moved, self._device)
        copied.record()
        if self.unmoved is None:
            self.unmoved = left_behind(moved, self._device)
        if self._step:
            self._step(moved)
        done.record()
        self._in_flight.append(events)
        self._settle(_STEPS_AHEAD)
        self._read_use()

    def edge(self) -> StepTotals:
        torch.cuda.synchronize(self._device)
        self._settle(0)
        totals = super().edge()
        totals.device_memory_bytes = torch.cuda.max_memory_allocated(self._device)
        if self._use_readings:
            totals.gpu_use = sum(self._use_readings) / len(self._use_readings) / 100
        self._use_readings.clear()
        torch.cuda.reset_peak_memory_stats(self._device)
        return totals


def own_gpu() -> int:
    """The one that the user's code chose, by set_device or by putting its model there."""
    gpus = range(torch.cuda.device_count())
    if not torch.cuda.is_initialized():
        return int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)
    current = torch.cuda.current_device()
    return max(gpus, key=lambda gpu: (torch.cuda.memory_allocated(gpu), gpu == current))


def consumer_class(device: str) -> type[Consumer]:
    if device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(own_gpu())
        return GpuConsumer
    if device == "cuda":
        why = "torch finds no GPU" if torch.version.cuda else "this is torch's CPU build"
        raise UsageError(
            f"--device cuda needs a GPU, and {why}. Without it, the step is simulated."
        )
    return Consumer
