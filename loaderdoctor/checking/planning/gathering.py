"""Turns the events that a scheduler has collected into evidence. It runs in the supervisor."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from loaderdoctor.checking.accounting.joining import with_ranks_joined
from loaderdoctor.checking.planning.live_limits import within_live_limits
from loaderdoctor.checking.planning.missing_gpu import without_gpu_failures
from loaderdoctor.checking.planning.our_own_doing import (
    excused,
    gaps_from_reading_nothing,
    gaps_from_unseen_writes,
)
from loaderdoctor.checking.planning.platforms import why_left_out, without_macos_aborts
from loaderdoctor.checking.planning.scheduler import Scheduler
from loaderdoctor.model import evidence
from loaderdoctor.model.options import (
    START_METHODS,
    CheckOptions,
)
from loaderdoctor.model.runs import Run
from loaderdoctor.process.journal import RunKey
from loaderdoctor.targets.roles import labels_meant_by
from loaderdoctor.targets.target import Target


def _why_not_run(method: str, scheduler: Scheduler, options: CheckOptions) -> evidence.NotChecked:
    reason = "the probe was cut short"
    if method in scheduler.unbuilt:
        reason = f"the target could not be built again. {scheduler.unbuilt[method]}"
    return why_left_out(method, options) or evidence.NotChecked(reason, whole_run=True)


def labels_found(scheduler: Scheduler) -> list[str]:
    return list(dict.fromkeys(loader.label for loader in scheduler.loaders.values()))


def chosen_labels(scheduler: Scheduler, options: CheckOptions) -> list[str]:
    """The labels of the loaders that the report is about."""
    labels = labels_found(scheduler)
    return labels if options.in_loader is None else labels_meant_by(options.in_loader, labels)


def chosen_runs(scheduler: Scheduler, options: CheckOptions) -> Iterator[Run]:
    """A run for each chosen loader and start method. One that was not made says why."""
    chosen = chosen_labels(scheduler, options)
    recorded = scheduler.events
    for (rank, number), loader in scheduler.loaders.items():
        if loader.label not in chosen:
            continue
        of_loader = [one for key in recorded if key.loader == number for one in recorded[key]]
        sampler_epochs = scheduler.sampler_epochs.get((rank, number))
        for method in START_METHODS:
            key = RunKey(rank, number, method)
            if key in recorded:
                gaps = gaps_from_unseen_writes(recorded[key], chain(*recorded.values()))
                gaps += gaps_from_reading_nothing(recorded[key], of_loader)
                events = list(excused([*recorded[key], *gaps]))
                if sampler_epochs:
                    events.append(sampler_epochs)
            else:
                events = [_why_not_run(method, scheduler, options)]
            yield Run(method, loader, tuple(events), rank)


def runs_to_report(
    scheduler: Scheduler, options: CheckOptions, of_command: bool, original: Target
) -> list[Run]:
    """The chosen runs in a report's order, with ranks joined and the machine's limits excused."""
    runs = sorted(
        chosen_runs(scheduler, options), key=lambda run: (run.loader.number, run.rank or 0)
    )
    runs.sort(key=lambda run: of_command and not run.loader.for_training)
    # One rank may have a loader that the others lack, so loaders are matched by their labels.
    labels = list(dict.fromkeys(run.loader.label for run in runs))
    runs = [
        replace(run, loader=replace(run.loader, number=labels.index(run.loader.label)))
        for run in runs
    ]
    runs = without_gpu_failures(within_live_limits(with_ranks_joined(runs), original))
    if sys.platform == "darwin":
        runs = without_macos_aborts(runs)
    return runs
