"""Hooks into torch's DataLoader. They look torch up once it is imported, and never import it.

interface.py lists most of them. They run in the process that iterates the loader (a session, a copy
of one, or the watched job's main process), unless they say otherwise. Any process may use those
that only ask about a loader, a dataset or the process itself.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from loaderdoctor.frameworks import defaults
from loaderdoctor.frameworks.defaults import FetcherFactory
from loaderdoctor.internals.patching import replaced

LOADER_MODULE = "torch.utils.data.dataloader"
_LOOK_FOR_DEATHS_SECONDS = 0.25

dataset_of = defaults.dataset_of
is_outermost = defaults.is_outermost
ends_between_samples = defaults.ends_between_samples
live_workers = defaults.live_workers


def _module() -> Any:
    return sys.modules[LOADER_MODULE]


def worker_info() -> Any:
    """torch's WorkerInfo for this process, or None outside a worker."""
    return _module()._utils.worker.get_worker_info()


def stock_collate_fns() -> tuple[Any, ...]:
    """torch's own collate_fn for batches, and then the one for single samples."""
    return _module().default_collate, _module().default_convert


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, _module().IterableDataset)


def reads_whole_batches(dataset: Any) -> bool:
    """Whether the dataset has a __getitems__ for torch to call.

    Subset's does not count by itself: it only loops, and we want to know the index within it.
    """
    subset = sys.modules["torch.utils.data"].Subset
    method = getattr(type(dataset), "__getitems__", None)
    is_subset = method is not None and method is getattr(subset, "__getitems__", None)
    # torch does not call the __getitem__ of a subclass that inherits __getitems__.
    if is_subset and type(dataset).__getitem__ is subset.__getitem__:
        return reads_whole_batches(dataset.dataset)
    try:
        return callable(getattr(dataset, "__getitems__", None))
    except Exception:  # torch's look-up would raise too. Reading then shows the user's error.
        return True


def stacks_single_samples(dataset: Any, collate_fn: Any) -> bool:
    """Whether it is read by index, one sample at a time, and collated by torch."""
    by_sample = not is_stream(dataset) and not reads_whole_batches(dataset)
    return by_sample and collate_fn is _module().default_collate


def can_deliver_out_of_order() -> bool:
    """Whether this version of DataLoader takes `in_order`."""
    return "in_order" in _module().DataLoader.__init__.__code__.co_varnames


def replace_fetchers(factory: FetcherFactory, for_job: bool = False) -> None:
    """Have this process read through what `factory` makes, or torch's fetcher if that is None.

    It runs in each process that reads, and undoes any earlier call. `for_job` changes nothing here.
    """
    kinds = _module()._DatasetKind
    original = getattr(kinds.create_fetcher, "original", kinds.create_fetcher)

    def create_fetcher(kind: int, *arguments: Any) -> Any:
        return factory(*arguments) or original(kind, *arguments)

    vars(create_fetcher)["original"] = original
    kinds.create_fetcher = staticmethod(create_fetcher)


def stock_fetcher(for_stream: bool, *arguments: Any) -> Any:
    """Make torch's own fetcher, which turns indices into a batch in a reading process."""
    fetchers = _module()._utils.fetch
    cls = fetchers._IterableDatasetFetcher if for_stream else fetchers._MapDatasetFetcher
    return cls(*arguments)


def start_iterator(
    loader: Any, make_fetcher: FetcherFactory, folder: Path, as_trained: bool
) -> Any:
    """Return iter(loader). Without workers, it reads through `make_fetcher`'s fetcher."""
    if loader.num_workers:
        return iter(loader)
    replace_fetchers(defaults.only_for_dataset_of(loader, make_fetcher))
    try:
        return iter(loader)
    finally:
        replace_fetchers(lambda *_: None)


def _signal_setup_with(action: Callable[[], None]) -> Callable[[], None]:
    """torch's setup of signal handlers, which each worker runs first, followed by `action`."""
    original = _module()._utils.signal_handling._set_worker_signal_handlers
    return defaults.after_signal_setup(original, action)


def call_on_worker_start(action: Callable[[], None]) -> None:
    """Call `action` as a worker's loop begins.

    It is called in a spawned worker or a watched job.
    """
    _module()._utils.signal_handling._set_worker_signal_handlers = _signal_setup_with(action)


@contextmanager
def calling_in_forked_workers(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` at the start of each worker that is forked inside this block."""
    signals = _module()._utils.signal_handling
    with replaced(signals, "_set_worker_signal_handlers", _signal_setup_with(action)):
        yield


def on_worker_exception(action: Callable[[BaseException], None]) -> None:
    """In a worker, show `action` each exception before torch flattens it to text."""
    worker = _module()._utils.worker
    original = worker.ExceptionWrapper

    def wrap(*arguments: Any, **keywords: Any) -> Any:
        if error := sys.exc_info()[1]:
            action(error)
        return original(*arguments, **keywords)

    worker.ExceptionWrapper = wrap


def workers_of(iterator: object) -> list[BaseProcess]:
    """The iterator's worker processes, if it has any."""
    return list(getattr(iterator, "_workers", ()))


def pinning_thread_id(iterator: object) -> int | None:
    """The native id of the iterator's thread that pins memory, if it has one."""
    return getattr(getattr(iterator, "_pin_memory_thread", None), "native_id", None)


def look_for_deaths_often() -> None:
    """Shorten the wait after which an iterator checks whether a worker has died.

    Without SIGCHLD, as under forkserver and on Windows, torch looks only every 5 seconds.
    """
    _module()._MultiProcessingDataLoaderIter._try_get_data.__defaults__ = (
        _LOOK_FOR_DEATHS_SECONDS,
    )


def ignore_deaths(iterator: Any) -> None:
    """Stop torch's SIGCHLD handler from raising, anywhere in the main thread, for these workers."""
    if workers_of(iterator) and iterator._worker_pids_set:
        iterator._worker_pids_set = False
        _module()._utils.signal_handling._remove_worker_pids(id(iterator))


def stop_workers(iterator: Any, *, kill: bool) -> None:
    """End the iterator's workers. With `kill`, the batches in hand are not waited for."""
    if not workers_of(iterator):
        return
    ignore_deaths(iterator)
    if kill:
        if hasattr(iterator, "_pin_memory_thread"):  # It may be taking a tensor from a worker.
            iterator._pin_memory_thread_done_event.set()
            iterator._worker_result_queue.put((None, None))
            iterator._worker_result_queue.cancel_join_thread()
            iterator._pin_memory_thread.join(1)
        for worker in workers_of(iterator):
            worker.kill()
            worker.join()
        # A killed worker may hold the queue's or the event's lock: skip torch's own shutdown.
        iterator._shutdown = True
    with suppress(RuntimeError):
        iterator._shutdown_workers()


class _DeferredIterator:
    """Stands for a loader's iterator, and starts its workers only when it is used."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.start = start
        self.started: Any = None

    def _iterator(self) -> Any:
        if self.started is None:
            self.started = self.start()
        return self.started

    def __iter__(self) -> "_DeferredIterator":
        return self

    def __next__(self) -> Any:
        return next(self._iterator())

    def __len__(self) -> int:
        return len(self._iterator())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("start", "started"):
            raise AttributeError(name)
        return getattr(self._iterator(), name)


def _deferring(applies: Callable[[], bool]) -> Callable[[Any], Any]:
    """A DataLoader._get_iterator that puts off making the iterator whenever `applies()`."""
    original = _module().DataLoader._get_iterator

    def _get_iterator(loader: Any) -> Any:
        return _DeferredIterator(lambda: original(loader)) if applies() else original(loader)

    return _get_iterator


@contextmanager
def workers_start_on_first_batch() -> Iterator[None]:
    """Have the iterators that are made inside this block start workers only when first used.

    Some loaders start workers in their constructor, where a fault would end the build.
    """
    if LOADER_MODULE not in sys.modules:
        yield
        return
    with replaced(_module().DataLoader, "_get_iterator", _deferring(lambda: True)):
        yield


def start_workers_on_first_batch_if(applies: Callable[[], bool]) -> None:
    """From now on, have an iterator made while `applies()` start workers only when first used."""
    _module().DataLoader._get_iterator = _deferring(applies)


def is_loader(obj: object) -> bool:
    """Whether the object is a torch DataLoader. torch is not imported for this."""
    return LOADER_MODULE in sys.modules and issubclass(type(obj), _module().DataLoader)


def batch_size_and_count(loader: Any) -> tuple[int | None, int | None]:
    """The loader's batch size and its number of batches, each None if it is not known."""
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    try:
        return size, len(loader)
    except Exception:
        return size, None


def workers_and_queued_batches(loader: Any) -> tuple[int, int]:
    """The loader's number of workers, and how many batches they may prefetch in all."""
    return loader.num_workers, loader.num_workers * (loader.prefetch_factor or 0)


def is_persistent(loader: Any) -> bool:
    """Whether the loader keeps its workers from one epoch to the next."""
    return bool(loader.persistent_workers)


def forget_iterator(loader: Any) -> None:
    """Drop a loader's iterator, so that a copy does not share its persistent workers.

    It runs in a copy of a session, or in the supervisor for a live object.
    """
    loader._iterator = None
    if vars(loader).get("_initial_iter_for_state_dict"):  # torchdata's.
        loader._initial_iter_for_state_dict = False


def on_loader_made(action: Callable[[Any, Any], None]) -> None:
    """Call `action(loader, dataset)` as each new loader is given its dataset."""
    set_attribute = _module().DataLoader.__setattr__

    def __setattr__(loader: Any, name: str, value: Any) -> None:
        if name == "dataset":  # Not through __init__, whose signature trainers inspect.
            action(loader, value)
        set_attribute(loader, name, value)

    _module().DataLoader.__setattr__ = __setattr__


def on_each_epoch(
    before: Callable[[Any, Any, bool], None], after_made: Callable[[Any], None] | None = None
) -> None:
    """Call `before(iterator, loader, is_new)` as any loader of this process begins an epoch.

    An iterator is new unless persistent workers have kept it. `after_made` gets a new one before
    it has asked for an index. Subclasses replace DataLoader.__iter__ freely, but all start from
    torch's iterator class, so that is what is patched.
    """
    iterator_class = _module()._BaseDataLoaderIter
    original_init = iterator_class.__init__
    original_reset = iterator_class._reset

    def __init__(iterator: Any, loader: Any) -> None:
        before(iterator, loader, True)
        original_init(iterator, loader)
        if after_made:
            after_made(iterator)

    def _reset(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            before(iterator, loader, False)
        original_reset(iterator, loader, first_iter)

    iterator_class.__init__ = __init__
    iterator_class._reset = _reset


def watch_epochs(on_epoch: Callable[[Any], None], on_set_epoch: Callable[[Any], None]) -> None:
    """Call `on_epoch` with a loader as it begins an epoch, and `on_set_epoch` with a sampler."""
    sampler_class = sys.modules["torch.utils.data.distributed"].DistributedSampler
    set_epoch = sampler_class.set_epoch

    def before_epoch(iterator: Any, loader: Any, is_new: bool) -> None:
        if is_new:
            iterator._shutdown = True  # Its __del__ reads this, even if on_epoch raises.
        on_epoch(loader)

    def watched_set_epoch(sampler: Any, epoch: int) -> None:
        on_set_epoch(sampler)
        set_epoch(sampler, epoch)

    sampler_class.set_epoch = watched_set_epoch
    on_each_epoch(before_epoch)


def around_each_fetch(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each fetch of a batch inside `context()`, in this process and its forks."""

    def wrapped(fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def call(fetcher: Any, indices: Any) -> Any:
            with context():
                return fetch(fetcher, indices)

        return call

    module = _module()._utils.fetch
    for cls in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        cls.fetch = wrapped(cls.fetch)
