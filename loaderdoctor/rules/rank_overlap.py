"""Reports ranks that read the same samples, so that extra GPUs only repeat work.

It runs in the supervisor.
"""

from loaderdoctor.model import averages
from loaderdoctor.model.division import DataCompared, EpochCounted, RankCount
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run
from loaderdoctor.rules.shared.ranks import most_padding

_FEWEST_SAMPLES = 4
_LARGE_SHARE = 0.125
_MOSTLY = 0.9
_MARGIN = 2
_IF_MODEL_PARALLEL = " Only a note, as that is right if they hold parts of one model."
_SOME_TWICE = "no error, but an epoch has some samples twice and lacks others."
_AS_ON_ONE_GPU = "no error. An epoch takes as many steps as on one GPU."
_SAME_ORDER = Fix(
    "Each rank must take its share of one order. Shuffle with the same seed on every rank and in "
    "every worker, and choose the share by the rank's own number."
)
_FIXES = {
    "map": Fix(
        "Pass `sampler=DistributedSampler(dataset)` to the loader in place of shuffle, with the "
        "same seed on every rank, and call `sampler.set_epoch(epoch)` before each epoch."
    ),
    "stream": Fix(
        "Split the stream by rank as well as by worker: number each reader "
        "`rank * info.num_workers + info.id`, and give it its own share of the shards. "
        "With fewer shards than readers, share the samples."
    ),
}


def _streams_overlap(rank: RankCount, counted: EpochCounted) -> bool:
    """Whether a rank's samples of a stream are mostly another's, or come in the place of others.

    Streams that are resampled or endless overlap by design, and a few shards may be padding.
    """
    account = counted.account
    if not counted.is_against_the_data:
        return account.whole and rank.common == rank.distinct == rank.received
    many = _LARGE_SHARE * (account.samples or 0)
    crowds_others_out = min(account.repeated or 0, account.missing or 0) >= many
    return rank.common > rank.distinct / 2 or (rank.common > 0 and crowds_others_out)


def _indices_overlap(rank: RankCount, counted: EpochCounted, run: Run) -> bool:
    """Whether more of a rank's indices are a lower rank's than padding or chance explains.

    Drawn with replacement, two ranks have about twice as many in common as either repeats itself.
    """
    padding = most_padding(counted, rank, run)
    own_repeats = averages.fmean(other.received - other.distinct for other in counted.ranks)
    by_chance = 2 * _MARGIN * own_repeats * counted.ranks.index(rank)
    is_many = rank.common > padding + by_chance and rank.common >= _LARGE_SHARE * rank.distinct
    return is_many and own_repeats <= padding


def _overlaps(rank: RankCount, counted: EpochCounted, run: Run) -> bool:
    """Whether the rank has more samples in common with lower ranks than is innocent."""
    is_stream = run.loader.shape == "stream"
    if rank.distinct < _FEWEST_SAMPLES or (counted.repeats_on_purpose and not is_stream):
        return False
    if rank.starts_like_other:
        return True
    return _streams_overlap(rank, counted) if is_stream else _indices_overlap(rank, counted, run)


def _parts_that_overlap(counted: EpochCounted, run: Run) -> Faults:
    """Yield a fault if each rank reads all of its own part, and those parts overlap."""
    if counted.divides_one_range or counted.is_dispatched or run.loader.shape != "map":
        return
    for compared in run.all(DataCompared):
        tables = [table for table in compared.tables if table.chooses_samples]
        if compared.is_same_sample or not tables or tables[0].kind == "numbers":
            continue
        table = tables[0]
        common = table.length - (table.length if table.only_first is None else table.only_first)
        is_read_whole = counted.account.rows[0].received >= _MOSTLY * table.length
        if is_read_whole and common >= max(_FEWEST_SAMPLES, _LARGE_SHARE * table.length):
            yield Fault(
                table.path,
                "ranks read the same samples",
                _SAME_ORDER,
                detail=f"Each rank has its own {table.path}, and about {common:,} of rank "
                f"{compared.first_rank}'s {table.length:,} are also rank {compared.second_rank}'s.",
                symptom=_SOME_TWICE,
                source=table.place.source,
                everywhere=True,
            )
            return


def _are_replicas_of_one_share(counted: EpochCounted) -> bool:
    """Whether the data is divided into fewer shares than there are ranks, and all are read.

    The ranks that hold the parts of one model must read the same samples.
    """
    counts = [divider.count for divider in counted.dividers]
    is_grouped = len(counts) == 1 and counts[0] < counted.readers
    return is_grouped and all(rank.starts_like_other for rank in counted.ranks if rank.common)


def detect(run: Run, case: Case) -> Faults:
    """Yield one fault if this run's rank and another have many samples in common."""
    counted = run.first(EpochCounted)
    if not counted:
        return
    yield from _parts_that_overlap(counted, run)
    for rank in counted.ranks:
        if run.rank in (rank.rank, rank.other_rank) and _overlaps(rank, counted, run):
            are_replicas = _are_replicas_of_one_share(counted)
            is_divided = bool(counted.dividers) or rank.common < rank.distinct
            yield Fault(
                "sampler" if run.loader.shape == "map" else "dataset",
                "ranks read the same samples",
                _SAME_ORDER if is_divided else _FIXES[run.loader.shape],
                detail=f"Ranks {rank.other_rank} and {rank.rank} have {rank.common_with_other:,} "
                f"of {rank.distinct:,} samples in common, so the extra GPUs repeat work instead of "
                f"sharing it.{_IF_MODEL_PARALLEL if are_replicas else ''}",
                symptom=_SOME_TWICE if is_divided else _AS_ON_ONE_GPU,
                source=next((found.source for found in counted.dividers if found.source), None),
                everywhere=True,
                only_a_note=are_replicas,
            )
            return


RULE = Rule("rank-overlap", "error", detect, harms_only_training=True)
