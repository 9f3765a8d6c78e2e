"""Shared by the rules about how ranks divide an epoch. It runs in the supervisor."""

from loaderdoctor.model.division import Divider, EpochCounted, RankCount
from loaderdoctor.model.runs import Run


def most_padding(counted: EpochCounted, rank: RankCount, run: Run) -> int:
    """How many of a rank's samples may be repeats or be left out, only to even out the ranks.

    That is less than one batch on each rank and, for a stream, in each of its workers.
    """
    samples = counted.readers * (run.loader.batch_size or 1)
    if run.loader.shape == "stream":
        samples *= max(1, run.launched.workers)
    return min(samples - 1, rank.received // 2)


def is_resampled(counted: EpochCounted, run: Run) -> bool:
    """Whether a rank repeats its own samples, as it does when it draws with replacement."""
    if counted.is_against_the_data:
        return False
    return counted.repeats_on_purpose or any(
        rank.received - rank.distinct > most_padding(counted, rank, run) for rank in counted.ranks
    )


def divider_name(divider: Divider) -> str:
    """A divider in words, with its path and any line of the user's."""
    where = [] if divider.asks_for_rank else [divider.path]
    if divider.source:
        where.append(divider.source.location)
    return f"{divider.name} ({', '.join(where)})" if where else divider.name
