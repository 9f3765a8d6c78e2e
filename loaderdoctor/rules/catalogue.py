"""Every rule, in the order in which they get to explain evidence: causes before symptoms."""

from loaderdoctor.rules import (
    batch_unloadable,
    batch_unpicklable,
    child_processes,
    collate_fails,
    cuda_before_fork,
    epoch_not_set,
    fork_deadlock,
    rank_overlap,
    rank_uneven,
    sample_fails,
    shared_handle,
    state_lost,
    thread_oversubscription,
    unguarded_main,
    unloadable,
    unpicklable,
    worker_crash,
    worker_hang,
)
from loaderdoctor.rules.base import Rule

RULES: dict[str, Rule] = {
    module.RULE.name: module.RULE
    for module in (
        cuda_before_fork,
        child_processes,
        unguarded_main,
        unpicklable,
        unloadable,
        batch_unpicklable,
        batch_unloadable,
        shared_handle,
        state_lost,
        fork_deadlock,
        worker_hang,
        worker_crash,
        sample_fails,
        collate_fails,
        rank_overlap,
        rank_uneven,
        epoch_not_set,
        thread_oversubscription,
    )
}
