"""MindSpore's loader hooks, where a "loader" is a pipeline. interface.py lists them.

A pipeline's source has no fetcher, so `source.py` reads it through one of ours.

The hooks run in a session, unless they say otherwise. Any process may use those that only ask about
a loader, a dataset or the process itself.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

from loaderdoctor.frameworks import defaults
from loaderdoctor.frameworks.defaults import FetcherFactory, read_here
from loaderdoctor.frameworks.mindspore import source
from loaderdoctor.frameworks.mindspore.iterators import PipelineIterator, SourceIterator
from loaderdoctor.frameworks.mindspore.pipelines import Request, engine, stages_of
from loaderdoctor.objects.walk import attributes, defines

reads_whole_batches = defaults.reads_whole_batches
workers_and_queued_batches = defaults.workers_and_queued_batches
pinning_thread_id = defaults.pinning_thread_id
look_for_deaths_often = defaults.look_for_deaths_often
ignore_deaths = defaults.ignore_deaths
start_workers_on_first_batch_if = defaults.start_workers_on_first_batch_if


def is_loader(obj: object) -> bool:
    """Whether the object is a stage of a MindSpore pipeline."""
    module = sys.modules.get("mindspore.dataset.engine.datasets")
    return issubclass(type(obj), getattr(module, "Dataset", ()))


def dataset_of(loader: Any) -> Any:
    """The Python source of a pipeline. One that is not written in Python stands for itself."""
    first = stages_of(loader)[0]
    return attributes(first).get("source", first)


def is_outermost(loader: Any) -> bool:
    """Whether no later stage reads from this one. `parent` holds weak references to those."""
    return not any(later() for later in loader.parent)


def is_persistent(loader: Any) -> bool:
    """Return False, since a pipeline has no persistent_workers setting."""
    return False


def is_stream(dataset: object) -> bool:
    """Whether MindSpore would iterate the source, and not index it."""
    return not defines(dataset, "__getitem__")


def as_row(sample: Any) -> Any:
    """Return the sample unchanged, or raise if MindSpore cannot turn it into columns.

    It stands for the collate_fn, and runs in a reading process.
    """
    engine("datasets_user_defined")._convert_row(sample)
    return sample


def stock_collate_fns() -> tuple[Any, ...]:
    """What counts as the framework's own collate_fn. MindSpore has none, so `as_row` does."""
    return (as_row,)


class _Fetcher:
    """Reads single samples in a reading process, as torch's fetcher would read batches."""

    def __init__(
        self,
        for_stream: bool,
        dataset: Any,
        batched: bool,
        convert: Callable[[Any], Any],
        *_: object,
    ) -> None:
        self._dataset = dataset
        self._convert = convert
        self._stream = iter(dataset) if for_stream else None

    def fetch(self, index: Any) -> Any:
        """Read and convert the sample at `index`, or the next one of a stream."""
        return self._convert(self._dataset[index] if self._stream is None else next(self._stream))


def stock_fetcher(for_stream: bool, *arguments: Any) -> Any:
    """Make a plain fetcher, in a reading process. The arguments are a FetcherFactory's."""
    return _Fetcher(for_stream, *arguments)


def worker_info() -> Any:
    """This worker's `id` and `dataset`, or None outside a worker."""
    return source.hooks.worker


def replace_fetchers(factory: FetcherFactory, for_job: bool = False) -> None:
    """Have a tapped source in this reading process use the fetcher that `factory` makes."""
    source.hooks.make_fetcher = factory


def call_on_worker_start(action: Callable[[], None]) -> None:
    """Have this worker, or those forked from this session, call `action` before a first read."""
    source.hooks.on_start = action


@contextmanager
def calling_in_forked_workers(action: Callable[[], None]) -> Iterator[None]:
    """Have forked workers call `action` before their first read.

    It stays in force after the block, since MindSpore forks from a thread of its own, a little
    later.
    """
    call_on_worker_start(action)
    yield


def on_worker_exception(action: Callable[[BaseException], None]) -> None:
    """Do nothing: a worker runs none of the user's code before its first sample."""


def start_iterator(
    loader: Request, make_fetcher: FetcherFactory, folder: Path, as_trained: bool
) -> Any:
    """Start reading: the whole pipeline if `as_trained`, and otherwise only its source.

    Without workers, the source is read in this thread, by the fetcher that `make_fetcher` makes.
    """
    replace_fetchers(make_fetcher)
    if as_trained:
        return PipelineIterator(loader, as_row, folder)
    if loader.workers:
        return SourceIterator(loader, as_row)
    stream = is_stream(loader.dataset)
    fetcher = make_fetcher(loader.dataset, False, as_row, False)
    return read_here(fetcher, repeat(None) if stream else loader.indices, stream)


def workers_of(iterator: object) -> list[Any]:
    """The worker processes of an iterator that `start_iterator` returned."""
    return list(getattr(iterator, "workers", ()))


def live_workers(iterator: Any, workers: list[Any]) -> int:
    """How many workers are alive. Threads and a lone reader are, for as long as batches come."""
    return (
        sum(worker.is_alive() for worker in workers) if workers else int(iterator.request.workers)
    )


def ends_between_samples(iterator: Any, patience: float) -> bool:
    """Ask a whole pipeline's workers to quit, and return whether they did within `patience`."""
    return isinstance(iterator, PipelineIterator) and iterator.stop(patience)


def stop_workers(iterator: Any, *, kill: bool) -> None:
    """Kill the iterator's workers, whatever `kill` says, and wait for them to end."""
    for worker in workers_of(iterator):
        worker.kill()
        worker.join()


def forget_iterator(loader: Any) -> None:
    """Drop a pipeline's weak references to later stages, which cannot be pickled.

    Its earlier stages are copied first. It runs in the supervisor, for a live object.
    """
    loader.parent = []
    loader.children = [copy.copy(child) for child in loader.children]
    for child in loader.children:
        forget_iterator(child)


def on_loader_made(action: Callable[[Any, Any], None]) -> None:
    """Call `action(stage, None)` after each stage of a pipeline is made."""
    cls = engine("datasets").Dataset
    original_init = cls.__init__

    def __init__(loader: Any, *arguments: Any, **keywords: Any) -> None:
        original_init(loader, *arguments, **keywords)
        action(loader, None)

    cls.__init__ = __init__


def watch_epochs(on_epoch: Callable[[Any], None], on_set_epoch: object) -> None:
    """Call `on_epoch` with a pipeline as an iterator or a TransferDataset is made for it.

    In sink mode no iterator is made, and the batches go straight to the device. `on_set_epoch` is
    never called.
    """

    def hook(cls: Any) -> None:
        original_init = cls.__init__

        def __init__(reader: Any, dataset: Any, *arguments: Any, **keywords: Any) -> None:
            on_epoch(dataset)
            original_init(reader, dataset, *arguments, **keywords)

        cls.__init__ = __init__

    hook(engine("iterators").Iterator)
    hook(engine("datasets").TransferDataset)


def around_each_fetch(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each read of a source by index inside `context()`, in this process and its forks."""
    cls = engine("datasets_user_defined")._PickleGeneratorSource
    read = cls.__getitem__

    def __getitem__(wrapper: Any, index: Any) -> Any:
        with context():
            return read(wrapper, index)

    cls.__getitem__ = __getitem__
