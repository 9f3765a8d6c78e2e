"""Hooks into paddle.io.DataLoader, whose fetchers and workers are built much as torch's are.

interface.py lists them. They run in the process that iterates the loader, a session or the watched
job's main process, unless they say otherwise. Any process may use those that only ask about a
loader, a dataset or the process itself.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import repeat
from pathlib import Path
from typing import Any

from loaderdoctor.frameworks import defaults
from loaderdoctor.frameworks.defaults import FetcherFactory, read_here
from loaderdoctor.frameworks.delivery import Delivery
from loaderdoctor.internals.patching import replaced
from loaderdoctor.machine.limits import SHARED_MEMORY

dataset_of = defaults.dataset_of
is_outermost = defaults.is_outermost
ends_between_samples = defaults.ends_between_samples
live_workers = defaults.live_workers
reads_whole_batches = defaults.reads_whole_batches
workers_and_queued_batches = defaults.workers_and_queued_batches
pinning_thread_id = defaults.pinning_thread_id
look_for_deaths_often = defaults.look_for_deaths_often
ignore_deaths = defaults.ignore_deaths
start_workers_on_first_batch_if = defaults.start_workers_on_first_batch_if


def module(name: str) -> Any:
    """The module of that name in paddle.io.dataloader, which has been imported already."""
    return sys.modules[f"paddle.io.dataloader.{name}"]


def _loader_class() -> Any:
    return sys.modules["paddle.io"].DataLoader


def is_loader(obj: object) -> bool:
    """Whether the object is a paddle.io.DataLoader. Paddle is not imported for this."""
    return "paddle.io.reader" in sys.modules and issubclass(type(obj), _loader_class())


def worker_info() -> Any:
    """Paddle's WorkerInfo for this process, or None outside a worker."""
    return module("worker").get_worker_info()


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, module("dataset").IterableDataset)


def stock_collate_fns() -> tuple[Any, ...]:
    """Paddle's own collate_fn for batches, and then the one for single samples."""
    return module("collate").default_collate_fn, module("collate").default_convert_fn


def stock_fetcher(for_stream: bool, *arguments: Any) -> Any:
    """Make Paddle's own fetcher, which turns indices into a batch in a reading process."""
    fetchers = module("fetcher")
    cls = fetchers._IterableDatasetFetcher if for_stream else fetchers._MapDatasetFetcher
    return cls(*arguments)


class _Fetcher:
    """Lets a tap be called with the arguments of Paddle's fetchers.

    It runs wherever the watched job reads: in its workers, or in a thread of its main process.
    """

    def __init__(self, tap: Any) -> None:
        self.tap = tap
        self._on_first_fetch = getattr(tap, "note_thread", None)

    def fetch(self, indices: Any, done_event: object = None) -> Any:
        """Read a batch through the tap. The first time, tell the tap which thread reads."""
        if self._on_first_fetch:
            self._on_first_fetch = self._on_first_fetch()
        return self.tap.fetch(indices)


class _Raised:
    """An exception on its way through Paddle's reading thread, in place of a batch."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _EnvelopingFetcher(_Fetcher):
    """A fetcher that puts each result into a list, its envelope. It runs in a reading process.

    Paddle turns tuples into lists, and cannot deliver a batch that has no array.
    """

    def fetch(self, indices: Any, done_event: object = None) -> Any:
        """Return [Delivery or None, the result], and a dummy array too if the result has none."""
        try:
            result = self.tap.fetch(indices)
        except Exception as error:
            if isinstance(error, StopIteration) or worker_info():
                raise
            result = _Raised(error)  # It would end the reading thread, and leave us waiting.
        envelope = [Delivery if type(result) is Delivery else None, result]
        has_array = bool(module("flat")._flatten_batch(envelope)[0])
        return envelope if has_array else [*envelope, sys.modules["numpy"].zeros(1)]


def replace_fetchers(factory: FetcherFactory, for_job: bool = False) -> None:
    """Have this process read through what `factory` makes, or Paddle's fetcher if that is None.

    It runs in each process that reads. Results go into envelopes, unless `for_job` says that a real
    job gets them.
    """
    kinds = module("worker")._DatasetKind
    original = getattr(kinds.create_fetcher, "original", kinds.create_fetcher)
    fetcher_class = _Fetcher if for_job else _EnvelopingFetcher

    def create_fetcher(kind: int, *arguments: Any) -> Any:
        tap = factory(*arguments)
        return fetcher_class(tap) if tap else original(kind, *arguments)

    vars(create_fetcher)["original"] = original
    kinds.create_fetcher = staticmethod(create_fetcher)


class _OpeningIterator:
    """An iterator that takes each result out of the envelope that _EnvelopingFetcher put it in."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __iter__(self) -> "_OpeningIterator":
        return self

    def __next__(self) -> Any:
        tuple_class, result, *_ = next(self.iterator)
        if isinstance(result, _Raised):
            raise result.error
        return tuple_class._make(result) if tuple_class else result


def _use_own_sampler() -> None:
    """Make Paddle's iterators use the batch_sampler that we set, even for single samples.

    Without batches, Paddle would ignore ours.
    """
    base = module("dataloader_iter")._DataLoaderIterBase
    stock = base._index_sampler.fget
    if stock.__name__ == "_index_sampler":  # It has not been replaced yet.
        base._index_sampler = property(
            lambda iterator: (
                stock(iterator) if iterator._batch_sampler is None else iterator._batch_sampler
            )
        )


def start_iterator(
    loader: Any, make_fetcher: FetcherFactory, folder: Path, as_trained: bool
) -> Any:
    """Start iterating the loader. Without workers, it reads through `make_fetcher`'s fetcher.

    That happens in this thread, unless `as_trained` asks for Paddle's own reading thread.
    """
    if not (loader.num_workers or as_trained):
        indices = repeat(None) if loader.batch_sampler is None else loader.batch_sampler
        fetcher = make_fetcher(
            loader.dataset, loader.auto_collate_batch, loader.collate_fn, loader.drop_last
        )
        return read_here(fetcher, indices, is_stream(loader.dataset))
    _use_own_sampler()
    kinds = module("worker")._DatasetKind
    with replaced(kinds, "create_fetcher", vars(kinds)["create_fetcher"]):
        if not loader.num_workers:
            replace_fetchers(defaults.only_for_dataset_of(loader, make_fetcher))
        iterator = iter(loader)
    # Its SIGCHLD handler would raise anywhere in this thread. Its reading thread sees deaths too.
    sys.modules["paddle.base"].core._erase_process_pids(id(iterator))
    return _OpeningIterator(iterator)


def _signal_setup_with(action: Callable[[], None]) -> Callable[[], None]:
    """Paddle's setup of signal handlers, which each worker runs first, followed by `action`."""
    return defaults.after_signal_setup(module("worker").core._set_process_signal_handler, action)


def call_on_worker_start(action: Callable[[], None]) -> None:
    """Call `action` as a worker's loop begins.

    It is called in a spawned worker or a watched job.
    """
    module("worker").core._set_process_signal_handler = _signal_setup_with(action)


@contextmanager
def calling_in_forked_workers(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` at the start of each worker that is forked inside this block."""
    with replaced(module("worker").core, "_set_process_signal_handler", _signal_setup_with(action)):
        yield


def on_worker_exception(action: Callable[[BaseException], None]) -> None:
    """In a worker, show `action` each exception before Paddle flattens it to text."""
    cls = module("worker")._WorkerException
    original = cls.__init__

    def __init__(*arguments: Any, **keywords: Any) -> None:
        if error := sys.exc_info()[1]:
            action(error)
        original(*arguments, **keywords)

    cls.__init__ = __init__


def workers_of(iterator: object) -> list[Any]:
    """The worker processes of one of Paddle's iterators, or of our wrapper around one."""
    return list(getattr(getattr(iterator, "iterator", iterator), "_workers", ()))


def stop_workers(iterator: Any, *, kill: bool) -> None:
    """End the workers and the reading thread of an iterator that `start_iterator` returned.

    With `kill`, the workers' batches are not waited for, and their shared memory files are removed.
    """
    if not isinstance(iterator, _OpeningIterator):
        return
    paddle_iterator = iterator.iterator
    workers = workers_of(iterator)
    if workers and not kill:
        paddle_iterator._try_shutdown_all()
        return
    paddle_iterator._exit_thread_expectedly()
    paddle_iterator._shutdown = True  # A killed worker may hold a queue's lock.
    for worker in workers:
        worker.kill()
        worker.join()
    if paddle_iterator._thread:  # Without workers, this waits for the batch in hand.
        paddle_iterator._thread.join(1 if workers else None)
    for worker in workers:
        for file in SHARED_MEMORY.glob(f"paddle_{worker.pid}_*"):
            with suppress(OSError):
                file.unlink()


def is_persistent(loader: Any) -> bool:
    """Whether the loader keeps its workers from one epoch to the next."""
    return bool(loader._persistent_workers)


def forget_iterator(loader: Any) -> None:
    """Drop a loader's iterator, so that a copy does not share its persistent workers.

    It runs in the supervisor, for a live object.
    """
    loader._iterator = None


def on_loader_made(action: Callable[[Any, Any], None]) -> None:
    """Call `action(loader, dataset)` as each new loader is given its dataset."""

    def __setattr__(loader: Any, name: str, value: Any) -> None:
        if name == "dataset":
            action(loader, value)
        object.__setattr__(loader, name, value)

    _loader_class().__setattr__ = __setattr__


def watch_epochs(on_epoch: Callable[[Any], None], on_set_epoch: object) -> None:
    """Call `on_epoch` with a loader as each of its iterators is made. `on_set_epoch` is unused."""
    base = module("dataloader_iter")._DataLoaderIterBase
    original_init = base.__init__

    def __init__(iterator: Any, loader: Any) -> None:
        iterator._shutdown = True  # Its __del__ reads this, even if on_epoch raises.
        on_epoch(loader)
        original_init(iterator, loader)

    base.__init__ = __init__


def around_each_fetch(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each fetch of a batch inside `context()`, in this process and its forks."""

    def wrapped(fetch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with context():
                return fetch(*arguments)

        return call

    for cls in (module("fetcher")._MapDatasetFetcher, module("fetcher")._IterableDatasetFetcher):
        cls.fetch = wrapped(cls.fetch)
