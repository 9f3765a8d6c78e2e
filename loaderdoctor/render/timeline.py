"""A watched job's loaders, as words and as the geometry of a chart.

It runs in the watcher, or in the user's own process when a saved report is shown.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from loaderdoctor.model.watched import Epochs, Watched, WatchedLoader
from loaderdoctor.model.words import counted, duration, size

HEADINGS = "epoch", "batches", "time", "waiting", "worker memory"
RANK_HEADINGS = "rank", "batches", "waited", "waiting", "worker memory"
HEIGHT = 170
TOP = 22
BOTTOM = 132
_SHORT_WAIT_SECONDS = 3.0
"""Less waiting than this may be only the start of workers."""
_NOTABLE_GROWTH = 1.1
_MOST_LABELS = 6
_WIDEST_BAR = 12
_BAR_SHARE = 0.7
"""How much of its slot a bar fills."""


class Bar(NamedTuple):
    """One bar of the chart of epochs. Across is in percent, and down is in pixels."""

    x: float
    width: float
    top: float
    memory_y: float | None
    label: str


def job_text(watched: Watched) -> str:
    """A sentence on how long the job has run, and how it ended if it has."""
    if watched.exit_code is None:
        return f"The job has been running for {duration(watched.seconds)}."
    return f"The job ended with exit code {watched.exit_code} after {duration(watched.seconds)}."


def by_loader(watched: Watched) -> list[list[WatchedLoader]]:
    """The entries of each loader, one for each of its ranks, in the order of the ranks."""
    groups: dict[object, list[WatchedLoader]] = defaultdict(list)
    for position, loader in enumerate(watched.loaders):
        groups[position if loader.rank is None else loader.label].append(loader)
    return [sorted(ranks, key=lambda loader: loader.rank or 0) for ranks in groups.values()]


def longest_waiting(ranks: list[WatchedLoader]) -> WatchedLoader:
    """The rank whose epochs and slowest samples stand for the loader."""
    return max(ranks, key=lambda loader: loader.wait_seconds)


def slowest_for_training(watched: Watched) -> WatchedLoader | None:
    """The training loader that kept its loop waiting most, if any did so for long."""
    starving = (
        loader
        for loader in watched.loaders
        if loader.starves_training and loader.wait_seconds > _SHORT_WAIT_SECONDS
    )
    return max(starving, key=lambda loader: loader.wait_share, default=None)


def title(ranks: list[WatchedLoader]) -> str:
    first = ranks[0]
    where = ""
    if len(ranks) > 1:
        where = f", on {len(ranks):,} ranks"
    elif first.rank is not None:
        where = f", rank {first.rank}"
    return f"{first.name} ({first.label}{where})"


def rank_cells(loader: WatchedLoader) -> tuple[str, ...]:
    """The figures of one rank, in the order of RANK_HEADINGS."""
    memory = size(most_memory(loader)) if most_memory(loader) else ""
    waited = duration(loader.wait_seconds)
    return f"{loader.rank}", f"{loader.batches:,}", waited, f"{loader.wait_share:.1%}", memory


def summary_of_ranks(ranks: list[WatchedLoader]) -> str:
    """The summary of the rank that waited longest, which is named if there are others."""
    loader = longest_waiting(ranks)
    lead = f"Rank {loader.rank} waited longest: " if len(ranks) > 1 else ""
    return lead + summary(loader)


def summary(loader: WatchedLoader) -> str:
    """A few sentences on a loader's batches, workers, waiting and memory."""
    workers = f"{counted(loader.workers, 'worker')} under {loader.start_method}"
    most = most_memory(loader)
    memory = f" The largest worker held {size(most)}." if most else ""
    return (
        f"{counted(loader.batches, 'batch')} in {counted(loader.epochs[-1].last + 1, 'epoch')}, "
        f"with {workers if loader.workers else 'no workers'}. The loop waited for "
        f"{duration(loader.wait_seconds)}, {loader.wait_share:.1%} of its time.{memory}"
    )


def slowest(loader: WatchedLoader) -> str:
    """The loader's slowest samples, each with its time."""
    return ", ".join(f"{sample.path} {duration(sample.seconds)}" for sample in loader.slowest)


def epoch_name(row: Epochs) -> str:
    return f"{row.first}" if row.first == row.last else f"{row.first}-{row.last}"


def cells(row: Epochs) -> tuple[str, ...]:
    """The figures of one epoch or range of epochs, in the order of HEADINGS."""
    memory = size(row.worker_memory_bytes) if row.worker_memory_bytes else ""
    time = duration(row.loop_seconds)
    return epoch_name(row), f"{row.batches:,}", time, f"{row.wait_share:.1%}", memory


def most_memory(loader: WatchedLoader) -> int:
    """The bytes that the largest worker held, in any epoch."""
    return max(row.worker_memory_bytes for row in loader.epochs)


def top_of_memory_axis(loader: WatchedLoader) -> int:
    """The bytes at the top of the chart, or 0 if the memory stayed too level to be worth a line."""
    measured = [row.worker_memory_bytes for row in loader.epochs if row.worker_memory_bytes]
    if not measured or max(measured) < _NOTABLE_GROWTH * min(measured):
        return 0
    return max(measured)


def height_of(share: float) -> float:
    """The y position in the chart of a share between 0 and 1."""
    return round(BOTTOM - min(1, share) * (BOTTOM - TOP), 1)


def bars(loader: WatchedLoader) -> list[Bar]:
    """A bar for each row of epochs, as high as its share of waiting. Only a few have a label."""
    rows = loader.epochs
    most = top_of_memory_axis(loader)
    slot_width = 100 / len(rows)
    label_every = math.ceil(len(rows) / _MOST_LABELS)
    return [
        Bar(
            x=round((position + 0.5) * slot_width, 2),
            width=round(min(_WIDEST_BAR, _BAR_SHARE * slot_width), 2),
            top=height_of(row.wait_share),
            memory_y=height_of(row.worker_memory_bytes / most)
            if most and row.worker_memory_bytes
            else None,
            label=str(row.first) if position % label_every == 0 else "",
        )
        for position, row in enumerate(rows)
    ]
