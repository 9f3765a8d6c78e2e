"""What each framework's adapter provides. mypy holds the adapters to it, in adapters.py.

A loader, an iterator and a dataset are the framework's or the user's own objects, and so untyped.

Nothing runs here. The comments in each class say which process calls its hooks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from loaderdoctor.frameworks.defaults import FetcherFactory
from loaderdoctor.frameworks.waits import Waits


class LoaderHooks(Protocol):
    """An adapter's loaders.py. It takes from defaults.py whatever its framework has no use for."""

    # Asking about a loader, a dataset or this process. Any process may do so.

    def is_loader(self, obj: object) -> bool:
        """Whether the object is one of this framework's loaders."""

    def dataset_of(self, loader: Any) -> Any:
        """The loader's dataset, or None for a subclass that never called its base's __init__."""

    def is_outermost(self, loader: Any) -> bool:
        """Whether it is iterated itself, and is not a stage that a later stage reads from."""

    def is_persistent(self, loader: Any) -> bool:
        """Whether the loader keeps its workers from one epoch to the next."""

    def workers_and_queued_batches(self, loader: Any) -> tuple[int, int]:
        """The loader's number of workers, and how many batches they may prefetch in all."""

    def is_stream(self, dataset: object) -> bool:
        """Whether the framework would iterate the dataset, and not index it."""

    def reads_whole_batches(self, dataset: Any) -> bool:
        """Whether the framework would call the dataset's __getitems__."""

    def stock_collate_fns(self) -> tuple[Any, ...]:
        """The framework's own collate_fn for batches, and then any for single samples."""

    def worker_info(self) -> Any:
        """This worker's `id` and `dataset`, or None outside a worker."""

    # Getting between the framework and the dataset, in a reading process or the watched job.

    def stock_fetcher(self, for_stream: bool, /, *arguments: Any) -> Any:
        """The framework's own fetcher, which turns a batch's indices into the batch."""

    def replace_fetchers(self, factory: FetcherFactory, for_job: bool = False) -> None:
        """Have this process read through the fetchers that `factory` makes.

        `for_job` says that a real job gets the batches, and not an iterator of ours.
        """

    def around_each_fetch(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """Run each fetch inside `context()`, in every loader of this process and its forks."""

    # Running an iterator, in a session or a copy of one.

    def start_iterator(
        self, loader: Any, make_fetcher: FetcherFactory, folder: Path, as_trained: bool
    ) -> Any:
        """Return iter(loader), which without workers reads through `make_fetcher`'s fetcher.

        `as_trained` asks for all of the framework's threads and stages, which may keep files in
        `folder`.
        """

    def workers_of(self, iterator: object) -> list[Any]:
        """The iterator's worker processes."""

    def live_workers(self, iterator: Any, workers: list[Any]) -> int:
        """How many of the iterator's workers are still alive."""

    def pinning_thread_id(self, iterator: object) -> int | None:
        """The native id of the iterator's thread that pins memory, if it has one."""

    def look_for_deaths_often(self) -> None:
        """Make iterators raise soon after one of their workers has died."""

    def ignore_deaths(self, iterator: Any) -> None:
        """Stop the framework from raising in the main thread when these workers end."""

    def ends_between_samples(self, iterator: Any, patience: float) -> bool:
        """End the workers in the framework's own, orderly way if it has one, and say if it did."""

    def stop_workers(self, iterator: Any, *, kill: bool) -> None:
        """End the iterator's workers. With `kill`, the batches in hand are not waited for."""

    def forget_iterator(self, loader: Any) -> None:
        """Drop a loader's iterator, so that a copy does not share its persistent workers."""

    # In a worker.

    def call_on_worker_start(self, action: Callable[[], None]) -> None:
        """Call `action` when this process, a spawned worker, has loaded its dataset."""

    def calling_in_forked_workers(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `action` at the start of each worker that is forked inside this block."""

    def on_worker_exception(self, action: Callable[[BaseException], None]) -> None:
        """Show `action` an exception before the framework flattens it to text."""

    # In a session that is the user's command. The watched job uses on_loader_made too.

    def on_loader_made(self, action: Callable[[Any, Any], None]) -> None:
        """Call `action` with each new loader and its dataset."""

    def watch_epochs(
        self, on_epoch: Callable[[Any], None], on_set_epoch: Callable[[Any], None]
    ) -> None:
        """Call `on_epoch(loader)` as an epoch begins, and `on_set_epoch(sampler)` on set_epoch."""

    def start_workers_on_first_batch_if(self, applies: Callable[[], bool]) -> None:
        """Put off the workers of a loader that would start them in its constructor."""


class TrainingHooks(Protocol):
    """An adapter's training.py, which tells how near a command is to training.

    A session that is the user's command calls these hooks.
    """

    def before_training(self, action: Callable[[], None]) -> None:
        """Call `action` before each backward pass or optimizer step."""

    def has_optimizer(self) -> bool:
        """Whether the program has made an optimizer."""

    def is_grad_enabled(self) -> bool: ...


class IteratorHooks(Protocol):
    """An adapter's iterators.py, if `watch` supports its framework.

    The watched job's main process calls this hook.
    """

    def watch_iterators(self, waits_for: Callable[[Any], Waits | None]) -> None:
        """Have each iterator report to what `waits_for` gives for its loader."""
