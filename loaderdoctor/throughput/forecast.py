"""What more GPUs would need, and whether this machine has it. All of it is predicted."""

from dataclasses import dataclass

from loaderdoctor.model.report import Environment
from loaderdoctor.model.throughput import Prediction, Recommendation
from loaderdoctor.throughput.advice import TOLERANCE
from loaderdoctor.throughput.replay import Model

_PREDICTED_COUNTS = 16
_MOST_GROWTH = 4


@dataclass(frozen=True)
class Forecaster:
    model: Model
    environment: Environment
    gpus_here: int | None
    """None if the step was simulated, when the count says nothing about the real machine."""
    batches: int | None
    """In an epoch, over all ranks."""

    def predict(self, gpus: int, workers: int, prefetch_factor: int) -> Prediction:
        model, machine = self.model, self.environment
        if workers:
            unhindered = model.replay(workers, prefetch_factor, gpus)
        else:
            unhindered = model.mean_fetch + model.step_seconds
        pace = max(unhindered, gpus / model.batches_per_second_at_most)
        # Extra workers beyond the cores would not run faster even on one GPU.
        wanted = max(unhindered, 1 / model.batches_per_second_at_most)
        cores = gpus * (model.cpu_seconds + model.main_seconds) / wanted
        memory = gpus * model.memory_bytes(workers, prefetch_factor)
        shared = gpus * model.shared_bytes(workers, prefetch_factor)
        shortages = {
            "GPUs": self.gpus_here is not None and gpus > self.gpus_here,
            "cores": cores > machine.cores * (1 + TOLERANCE),
            "RAM": memory > machine.memory_bytes,
            "shared memory": shared > (machine.shared_memory_bytes or shared),
        }
        return Prediction(
            gpus=gpus,
            workers=workers,
            global_batch=round(gpus * model.batch_size),
            samples_per_second=gpus * model.batch_size / pace,
            seconds_per_batch=pace,
            epoch_minutes=-(-self.batches // gpus) * pace / 60 if self.batches else None,
            cores=cores,
            memory_bytes=memory,
            shared_memory_bytes=shared,
            lacking=tuple(name for name, short in shortages.items() if short),
        )

    def by_workers(self, prefetch_factor: int) -> tuple[Prediction, ...]:
        counts = range(1, _PREDICTED_COUNTS + 1)
        return tuple(self.predict(1, workers, prefetch_factor) for workers in counts)

    def by_gpus(self, most: int, advice: Recommendation, fixed: bool) -> tuple[Prediction, ...]:
        """Each step waits for the slowest rank, so more ranks can need more workers each."""
        workers, factor = advice.workers, advice.prefetch_factor or 2
        may_grow = not fixed and workers and self.model.step_seconds and self.model.is_uneven
        goal = self.model.replay(workers, factor) * (1 + TOLERANCE) if may_grow else 0
        limit = _MOST_GROWTH * workers if may_grow else 0
        rows = []
        for gpus in range(1, most + 1):
            while workers < limit and self.model.replay(workers, factor, gpus) > goal:
                workers += 1
            rows.append(self.predict(gpus, workers, factor))
        return tuple(rows)
