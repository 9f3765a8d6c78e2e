"""Replaces each rank's own indices and checksums with what they show together.

It runs in the supervisor.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from loaderdoctor.checking.accounting.comparing import compare_data
from loaderdoctor.checking.accounting.counting import keys_of, tells_apart
from loaderdoctor.checking.accounting.indices import count_indices
from loaderdoctor.checking.accounting.streams import count_stream
from loaderdoctor.model.division import IndexShare, OneRanksView, RankData, Received, StreamShare
from loaderdoctor.model.evidence import E, Event
from loaderdoctor.model.runs import Run


def _by_rank(runs: Sequence[Run], kind: type[E]) -> dict[int, E]:
    """Each rank's first event of this kind, in the order of the ranks."""
    found: dict[int, E] = {}
    for run in sorted(runs, key=lambda run: run.rank or 0):
        if event := run.first(kind):
            found.setdefault(run.rank or 0, event)
    return found


def _differences(data: dict[int, RankData]) -> Iterator[Event]:
    """An event for each rank whose data is not the first rank's."""
    ranks = list(data)
    for rank in ranks[1:]:
        compared = compare_data((ranks[0], rank), data[ranks[0]], data[rank])
        if compared.tables or compared.differing or compared.moved:
            yield compared


def _start_alike(data: dict[int, RankData]) -> bool:
    """Whether all the ranks gave the same samples, and those were not all one."""
    read = [keys_of(rank.columns, rank.columns) for rank in data.values()]
    return len(read) > 1 and tells_apart(read[0]) and all(keys == read[0] for keys in read)


def _joined(runs: Sequence[Run]) -> dict[str, list[Event]]:
    """By start method, the events about all the ranks of one loader.

    A sampler's indices and a dataset's contents are the same under every start method.
    """
    data = _by_rank(runs, RankData)
    for_all = list(_differences(data))
    if index_shares := _by_rank(runs, IndexShare):
        for_all.append(count_indices(index_shares, data, _by_rank(runs, Received)))
    by_method = {run.method: list(for_all) for run in runs}
    for method, events in by_method.items():
        if shares := _by_rank([run for run in runs if run.method == method], StreamShare):
            events.append(count_stream(shares, _start_alike(data)))
    return by_method


def with_ranks_joined(runs: Sequence[Run]) -> list[Run]:
    """The runs, each with its loader's count and comparison in place of its rank's own view."""
    by_loader = defaultdict(list)
    for run in runs:
        by_loader[run.loader.number].append(run)
    joined = {number: _joined(its_runs) for number, its_runs in by_loader.items()}
    result = []
    for run in runs:
        events = [event for event in run.events if not isinstance(event, OneRanksView)]
        if not run.skipped:
            events += joined[run.loader.number][run.method]
        result.append(replace(run, events=tuple(events)))
    return result
