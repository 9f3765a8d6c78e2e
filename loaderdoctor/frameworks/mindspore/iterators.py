"""Reading through MindSpore's own workers: the source alone, or the whole pipeline."""

import os
import queue
import struct
from collections import deque
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from time import monotonic, sleep
from types import SimpleNamespace
from typing import Any

from loaderdoctor.frameworks.mindspore.pipelines import Request, engine, of_kind, stages_of
from loaderdoctor.frameworks.mindspore.source import (
    SLOTS,
    TOTALS,
    TappedSource,
    TappedStream,
    mapped_totals,
)
from loaderdoctor.objects.batches import own_batch_size
from loaderdoctor.objects.walk import defines

_AHEAD = 2
_POLL_SECONDS = 0.25
_MOST_INDICES = 200_000
"""MindSpore lists an epoch's indices before it reads one."""


class SourceIterator:
    """GeneratorDataset's workers, given one index at a time, so that reading can stop early."""

    def __init__(self, request: Request, convert: Any) -> None:
        module = engine("datasets_user_defined")
        request.use_start_method()
        sent = module._PickleGeneratorSource(TappedSource(request.dataset, convert))
        self._pool = pool = module.SamplerFn(sent, request.workers, True, -1)
        pool._launch_monitor = lambda: None  # The session ends its own processes.
        try:
            pool.launch()
        except RuntimeError as error:
            raise error.__cause__ or error from None
        finally:
            pool.need_join = False
        self.workers = list(pool.workers)
        self._requests = zip(cycle(self.workers), request.indices, strict=False)
        self._waiting: deque[Any] = deque()
        self._ask(_AHEAD * request.workers)

    def _ask(self, count: int) -> None:
        for worker, index in islice(self._requests, count):
            worker.idx_queue.put(index)
            self._waiting.append(worker)

    def __iter__(self) -> "SourceIterator":
        return self

    def __next__(self) -> Any:
        if not self._waiting:
            raise StopIteration
        worker = self._waiting.popleft()
        while True:
            with suppress(queue.Empty):
                result = worker.res_queue.get(timeout=_POLL_SECONDS)
                break
            if not all(one.is_alive() for one in self.workers):
                raise EOFError("A worker of the GeneratorDataset has ended.")
        if isinstance(result, engine("datasets_user_defined").ExceptionHandler):
            result.reraise()
        self._ask(1)
        return result


class PipelineIterator:
    """Each batch comes with the mean time that its samples took in the source."""

    def __init__(self, request: Request, convert: Any, folder: Path) -> None:
        if request.pipeline is None:
            raise ValueError("A bare source cannot be timed. Name its GeneratorDataset")
        self.request, file = request, folder / f"{os.getpid()}.totals"
        file.write_bytes(bytes(struct.calcsize("d") * SLOTS * len(TOTALS)))
        self._totals, self._before, self._means = (
            mapped_totals(file),
            [0.0] * len(TOTALS),
            [0.0] * len(TOTALS),
        )
        request.use_start_method()
        if defines(request.dataset, "__getitem__"):
            indices = [int(index) for index in islice(request.indices, _MOST_INDICES)]
            pipeline = request.rebuilt(TappedSource(request.dataset, convert, file), indices)
        else:
            pipeline = request.rebuilt(TappedStream(request.dataset, convert, file), None)
        self._is_batched = any(
            of_kind(pipeline, kind) for kind in ("BatchDataset", "PaddedBatchDataset")
        )
        self._iterator = pipeline.create_tuple_iterator(num_epochs=1, output_numpy=True)
        self._source = stages_of(self._iterator.dataset)[0]
        self._first: Any = None
        try:  # Workers start only now, and the caller's hooks for them end with this call.
            self._first = [next(self._iterator)]
        except Exception as error:
            self._first = error

    @property
    def workers(self) -> list[Any]:
        pool = self._source.sample_fn
        return list(pool.workers or ()) if pool and pool.multi_process else []

    def __iter__(self) -> "PipelineIterator":
        return self

    def __next__(self) -> Any:
        first, self._first = self._first, None
        if isinstance(first, Exception):
            raise first
        batch = first[0] if first else next(self._iterator)
        now = [
            sum(self._totals[at :: len(TOTALS)][: max(1, self.request.workers)])
            for at in range(len(TOTALS))
        ]
        if read := now[0] - self._before[0]:
            self._means = [(new - old) / read for new, old in zip(now, self._before, strict=True)]
            self._before = now
        samples = own_batch_size(batch) if self._is_batched else 1
        figures = {name: mean * samples for name, mean in zip(TOTALS, self._means, strict=True)}
        return SimpleNamespace(**figures | {"samples": samples}, batch=batch, stages=None)

    def stop(self, patience: float) -> bool:
        """Returns False if a worker hangs. MindSpore itself would give each only five seconds."""
        workers, pool, deadline = self.workers, self._source.sample_fn, monotonic() + patience
        if workers:
            pool.eof.set()
            for worker in workers:
                with suppress(Exception):  # Its queue may be full, or gone.
                    worker.put("QUIT")
        while any(_is_running(one) for one in workers):
            if monotonic() > deadline:
                return False
            sleep(0.02)
        self._iterator.stop()
        return True


def _is_running(worker: Any) -> bool:
    with suppress(ValueError):  # MindSpore may have closed it meanwhile.
        return bool(worker.is_alive())
    return False
