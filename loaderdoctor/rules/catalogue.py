"""Every rule, in the order in which they get to explain evidence: causes before symptoms."""

from importlib import import_module

from loaderdoctor.rules.base import Rule

_ORDER = (
    "cuda_before_fork",
    "child_processes",
    "shm_too_small",
    "too_many_fds",
    "unguarded_main",
    "unpicklable",
    "unloadable",
    "batch_unpicklable",
    "batch_unloadable",
    "shared_handle",
    "aliased_buffer",
    "state_lost",
    "fork_deadlock",
    "worker_hang",
    "worker_crash",
    "sample_fails",
    "collate_fails",
    "duplicate_rng",
    "duplicate_samples",
    "missing_samples",
    "repeated_epoch",
    "memory_leak",
    "fd_leak",
    "mutation_lost",
    "copy_on_read",
    "large_pickle",
    "view_of_large_tensor",
    "outlier_batch",
    "rank_overlap",
    "rank_uneven",
    "epoch_not_set",
    "thread_oversubscription",
)
RULES: dict[str, Rule] = {
    name.replace("_", "-"): import_module(f"loaderdoctor.rules.{name}").RULE for name in _ORDER
}
