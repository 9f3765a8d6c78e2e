"""What takes the batches: the user's step, or a timed wait that stands in for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any

from loaderdoctor import frameworks
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.frameworks import TORCH

Step = Callable[[Any], object]


@dataclass
class StepTotals:
    """Totals since a window began."""

    step_seconds: float = 0.0
    copy_seconds: float = 0.0
    device_memory_bytes: int | None = None
    gpu_use: float | None = None


class Consumer:
    """Without a GPU: the user's step on the CPU, or a wait of the given length."""

    device_name: str | None = None
    gpus = 0
    unmoved: tuple[str, ...] | None = None
    convert: Callable[[Any, Any], Any] | None = None
    """Work that a speed-up has moved into the loop. It takes the batch and the device."""

    def __init__(self, step: Step | None, step_ms: float | None) -> None:
        self._step = step or (self._timed_step(step_ms / 1000) if step_ms else None)
        self._totals = StepTotals()

    def _timed_step(self, seconds: float) -> Step:
        return lambda batch: sleep(seconds)

    def take(self, batch: Any) -> None:
        if self.convert:
            batch = self.convert(batch, "cpu")
        if self._step:
            started = perf_counter()
            self._step(batch)
            self._totals.step_seconds += perf_counter() - started

    def edge(self) -> StepTotals:
        """Wait for all queued work, and return the usage since the last edge."""
        totals, self._totals = self._totals, StepTotals()
        return totals


def consumer_for(device: str, step: Step | None, step_ms: float | None) -> Consumer:
    if frameworks.in_use() == TORCH:
        consumer: Consumer = frameworks.adapter("consumers").consumer_class(device)(step, step_ms)
        return consumer
    if device == "cuda":
        raise UsageError("--device cuda needs a torch loader. Give --step or --step-ms instead.")
    return Consumer(step, step_ms)
