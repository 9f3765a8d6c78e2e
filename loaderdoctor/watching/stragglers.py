"""Names a rank whose loader keeps the other ranks waiting. It runs in the watcher.

The others do not wait for their own batches, but for that rank's gradients. So their loops take as
long as its loop, and only it shows the wait.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from loaderdoctor.model import averages
from loaderdoctor.model.watched import WatchedLoader
from loaderdoctor.model.words import duration

_LEAST_SHARE = 0.1
"""By how much of the loop's time a rank must wait longer than the others do."""
_LEAST_SECONDS = 1.0
_LEAST_FACTOR = 2
_IN_STEP = 0.9
"""Ranks whose loops took at least this share of the slowest one's time have waited for it."""


def _loop_seconds(loader: WatchedLoader) -> float:
    return sum(epochs.loop_seconds for epochs in loader.epochs)


def _note(ranks: list[WatchedLoader]) -> str | None:
    """A sentence on the rank that waits longest for one loader, if it holds up the rest."""
    *others, slowest = sorted(ranks, key=lambda loader: loader.wait_seconds)
    if not others:
        return None
    usual_wait = averages.median_low(loader.wait_seconds for loader in others)
    extra = slowest.wait_seconds - usual_wait
    stands_out = slowest.wait_seconds > _LEAST_FACTOR * usual_wait and extra > max(
        _LEAST_SECONDS, _LEAST_SHARE * _loop_seconds(slowest)
    )
    are_in_step = min(map(_loop_seconds, others)) >= _IN_STEP * _loop_seconds(slowest)
    if not (stands_out and are_in_step):
        return None
    return (
        f"Rank {slowest.rank} keeps the others waiting. It waited {duration(slowest.wait_seconds)} "
        f"for {slowest.label} and they waited {duration(usual_wait)}, yet their loops took as "
        "long. Look at its share of the data, its disk and its cores."
    )


def notes_on_stragglers(loaders: Iterable[WatchedLoader]) -> Iterator[str]:
    """A note for each training loader on which one rank holds up the others."""
    by_label = defaultdict(list)
    for loader in loaders:
        if loader.rank is not None and loader.for_training:
            by_label[loader.label].append(loader)
    yield from filter(None, map(_note, by_label.values()))
