"""A watched job's loaders, as words and as the geometry of a chart."""

from typing import NamedTuple

from loaderdoctor.model.watched import Epochs, Watched, WatchedLoader
from loaderdoctor.model.words import counted, duration, size

HEIGHT, TOP, BOTTOM = 170, 22, 132
_MOST_LABELS = 6


class Bar(NamedTuple):
    """Across is in percent and down is in pixels, as in chart.py."""

    x: float
    width: float
    top: float
    memory_y: float | None
    label: str


def job_text(watched: Watched) -> str:
    if watched.exit_code is None:
        return f"The job has been running for {duration(watched.seconds)}."
    return f"The job ended with exit code {watched.exit_code} after {duration(watched.seconds)}."


def title(loader: WatchedLoader) -> str:
    rank = "" if loader.rank is None else f", rank {loader.rank}"
    return f"{loader.name} ({loader.label}{rank})"


def summary(loader: WatchedLoader) -> str:
    workers = f"{counted(loader.workers, 'worker')} under {loader.start_method}"
    memory = f" The largest worker held {size(most)}." if (most := most_memory(loader)) else ""
    return (
        f"{counted(loader.batches, 'batch')} in {counted(loader.epochs[-1].last + 1, 'epoch')}, "
        f"with {workers if loader.workers else 'no workers'}. The loop waited for "
        f"{duration(loader.wait_seconds)}, {loader.wait_share:.1%} of its time.{memory}"
    )


def slowest(loader: WatchedLoader) -> str:
    return ", ".join(f"{one.path} {duration(one.seconds)}" for one in loader.slowest)


def epoch_name(row: Epochs) -> str:
    return f"{row.first}" if row.first == row.last else f"{row.first}-{row.last}"


def cells(row: Epochs) -> tuple[str, ...]:
    memory = size(row.worker_memory_bytes) if row.worker_memory_bytes else ""
    time = duration(row.loop_seconds)
    return epoch_name(row), f"{row.batches:,}", time, f"{row.wait_share:.1%}", memory


HEADINGS = "epoch", "batches", "time", "waiting", "worker memory"


def most_memory(loader: WatchedLoader) -> int:
    return max(row.worker_memory_bytes for row in loader.epochs)


def height_of(share: float) -> float:
    return round(BOTTOM - min(1, share) * (BOTTOM - TOP), 1)


def bars(loader: WatchedLoader) -> list[Bar]:
    rows, most = loader.epochs, most_memory(loader)
    width, stride = 100 / len(rows), -(-len(rows) // _MOST_LABELS)
    return [
        Bar(
            round((at + 0.5) * width, 2),
            round(min(12, 0.7 * width), 2),
            height_of(row.wait_share),
            height_of(row.worker_memory_bytes / most) if row.worker_memory_bytes else None,
            "" if at % stride else str(row.first),
        )
        for at, row in enumerate(rows)
    ]
