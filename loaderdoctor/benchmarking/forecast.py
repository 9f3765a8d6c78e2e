"""Predicts what more GPUs would need, and whether a machine has it. It runs in the supervisor."""

import math
from dataclasses import dataclass, replace

from loaderdoctor.benchmarking.replay import Model
from loaderdoctor.model.options import MOST_WORKERS
from loaderdoctor.model.points import TOLERANCE
from loaderdoctor.model.report import Environment
from loaderdoctor.model.throughput import Node, Prediction, Recommendation

_DEFAULT_PREFETCH_FACTOR = 2
_PREDICTED_COUNTS = 16
"""Rates on one GPU are predicted for up to this many workers."""
_MOST_GROWTH = 4
"""Uneven batches may get up to this many times the workers that their mean time calls for."""


@dataclass(frozen=True)
class Forecaster:
    """Predicts workers, rate and memory for other numbers of GPUs, from the measured model."""

    model: Model
    environment: Environment
    gpus_here: int | None
    """This machine's GPUs.

    It is None if the step was simulated, when the count says nothing about the real machine.
    """
    batches: int | None
    """The batches in an epoch, over all ranks."""
    node: Node = Node()
    ranks: int = 1
    """How many ranks were measured. Together their batches make the one that is split."""

    @property
    def _cores(self) -> float:
        return self.node.cores or self.environment.cores

    def _model_for(self, gpus: int) -> Model:
        """The model of one of `gpus` ranks on the node.

        Its cores are taken to be as fast as these.
        """
        most = self.model.batches_per_second_at_most * self._cores / self.environment.cores
        model = replace(self.model, batches_per_second_at_most=most)
        return model.for_part_of_a_batch(self.ranks / gpus) if self.node.split_batch else model

    def _lacking(self, gpus: int, cores: float, memory: int, shared: int) -> dict[str, bool]:
        """For each resource, whether the node is known to have less than is asked for."""
        here = self.environment
        is_here = not self.node.is_elsewhere
        known_memory = self.node.memory_bytes or (here.memory_bytes if is_here else math.inf)
        return {
            "GPUs": is_here and self.gpus_here is not None and gpus > self.gpus_here,
            "cores": cores > self._cores * (1 + TOLERANCE),
            "RAM": memory > known_memory,
            "shared memory": is_here and shared > (here.shared_memory_bytes or shared),
        }

    def _epoch_minutes(self, gpus: int, pace: float) -> float | None:
        if not self.batches:
            return None
        batches_per_step = self.ranks if self.node.split_batch else gpus
        return math.ceil(self.batches / batches_per_step) * pace / 60

    def predict(self, gpus: int, workers: int, prefetch_factor: int) -> Prediction:
        """The rate, cores and memory for `gpus` GPUs that have `workers` workers each."""
        model = self._model_for(gpus)
        if workers:
            pace_with_free_cores = model.replay(workers, prefetch_factor, gpus)
        else:
            pace_with_free_cores = model.pace_with(model.mean_fetch)
        pace = max(pace_with_free_cores, model.shortest_pace(gpus))
        # With no step to keep fed, it is the cores that this pace uses.
        wanted_pace = model.loop_seconds if model.step_seconds else pace
        cores = gpus * (model.cpu_seconds + model.main_seconds + model.pin_seconds) / wanted_pace
        if not model.step_seconds:
            cores = min(cores, self._cores)
        memory = gpus * model.memory_bytes(workers, prefetch_factor)
        shared = gpus * model.shared_bytes(workers, prefetch_factor)
        shortages = self._lacking(gpus, cores, memory, shared)
        shortages["storage"] = gpus / model.storage_batches_per_second > wanted_pace * (
            1 + TOLERANCE
        )
        rate = gpus * model.batch_size / pace
        return Prediction(
            interval=(rate / (1 + model.uncertainty), rate * (1 + model.uncertainty)),
            gpus=gpus,
            workers=workers,
            global_batch=round(gpus * model.batch_size),
            samples_per_second=rate,
            seconds_per_batch=pace,
            epoch_minutes=self._epoch_minutes(gpus, pace),
            cores=cores,
            memory_bytes=memory,
            shared_memory_bytes=shared,
            lacking=tuple(name for name, short in shortages.items() if short),
        )

    def by_workers(self, prefetch_factor: int) -> tuple[Prediction, ...]:
        """A prediction for each worker count, on one GPU."""
        counts = range(1, _PREDICTED_COUNTS + 1)
        return tuple(self.predict(1, workers, prefetch_factor) for workers in counts)

    def _enough_workers(self, gpus: int, prefetch_factor: int) -> int:
        """The workers that each GPU needs to come near the best pace.

        Each step waits for the slowest rank, so more ranks can need more each.
        """
        model = self._model_for(gpus)
        goal = model.shortest_pace(gpus) * (1 + TOLERANCE)
        workers = min(MOST_WORKERS, math.ceil(model.mean_fetch / goal))
        limit = min(MOST_WORKERS, _MOST_GROWTH * workers) if model.is_uneven else workers
        while workers < limit and model.replay(workers, prefetch_factor, gpus) > goal:
            workers += 1 + workers // 8
        return workers

    def by_gpus(self, most: int, advice: Recommendation, fixed: bool) -> tuple[Prediction, ...]:
        """A prediction for each number of GPUs from 1 to `most`.

        `fixed` holds each GPU to the advised workers, as when the user has named one count.
        """
        prefetch_factor = advice.prefetch_factor or _DEFAULT_PREFETCH_FACTOR
        rows = []
        # Without a step, a loader that only waits would gain from any number of workers.
        has_goal = self.model.step_seconds or not self.model.mostly_waits
        for gpus in range(1, most + 1):
            workers = advice.workers
            is_measured = gpus == self.ranks and not self.node.is_elsewhere
            if has_goal and (workers or self.node.is_elsewhere) and not (fixed or is_measured):
                workers = self._enough_workers(gpus, prefetch_factor)
            rows.append(self.predict(gpus, workers, prefetch_factor))
        return tuple(rows)
