"""The functions that users call, and that the command line calls with its flags.

They read their arguments, and leave the work to `operations/`. They run in the supervisor.
Each imports what only it needs, so that a check starts sooner.
"""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from loaderdoctor.debugging import debugging
from loaderdoctor.model.options import (
    DEFAULT_BUDGET,
    START_METHODS,
    BenchOptions,
    CheckOptions,
    memory_in_bytes,
)
from loaderdoctor.model.project import project_settings
from loaderdoctor.model.throughput import Node
from loaderdoctor.operations.check import blank_report, run_check
from loaderdoctor.python_calls import for_python
from loaderdoctor.render.progress import Progress
from loaderdoctor.result import Report
from loaderdoctor.rules.selection import require_known_rules
from loaderdoctor.targets.target import open_target

Names = str | Iterable[str] | None
Counts = int | Iterable[int] | None
_TUPLE_OPTIONS = ("start_methods", "select", "ignore", "samples")
"""The options that hold a tuple of strings, for which a caller may give a single string."""


def _validated(settings: dict[str, Any]) -> CheckOptions:
    """A check's options from these settings. Raises UsageError for a bad value or rule name."""
    options = CheckOptions(**settings)
    require_known_rules(options)
    return options


def _check_options(arguments: dict[str, Any]) -> CheckOptions:
    """A check's options, from the arguments of a call and then from the project's settings."""
    given: dict[str, Any] = {}
    for field in fields(CheckOptions):
        value = arguments.get(field.name)
        if value is None:
            continue
        if field.name in _TUPLE_OPTIONS:
            value = (value,) if isinstance(value, str) else tuple(map(str, value))
        given[field.name] = value
    return _validated(project_settings(Path.cwd(), _validated) | given)


def _worker_counts(workers: Counts) -> tuple[int, ...]:
    """The `workers` argument as a tuple, which is empty if none was given."""
    return (workers,) if isinstance(workers, int) else tuple(workers or ())


@for_python
def check(
    target: object,
    *,
    start_methods: Names = None,
    workers: int | None = None,
    batch_size: int | None = None,
    collate_fn: object = None,
    full: bool = False,
    select: Names = None,
    ignore: Names = None,
    fail_on: str | None = None,
    patience: float | None = None,
    jobs: int | None = None,
    ranks: int | None = None,
    progress: Progress | None = None,
    debug: str | os.PathLike[str] | None = None,
    samples: str | Iterable[int | str] | None = None,
    in_loader: str | None = None,
) -> Report:
    """Read `target` through real workers under each start method, and report what goes wrong.

    `target` is a dataset, a loader, a transform, a function or class that makes one, a spec
    such as "mydataset:Cls", or a Command. The other arguments are the flags of `loaderdoctor
    check`, and `progress` takes status lines.

    Raises UsageError if the target or the call is unusable.
    """
    options = _check_options(locals())
    with (
        debugging(debug) as finish,
        open_target(target, batch_size, collate_fn, ranks=ranks) as opened_target,
    ):
        return finish(run_check(opened_target, options, progress))


@for_python
def bench(
    target: object,
    *,
    workers: Counts = None,
    step: object = None,
    step_ms: float | None = None,
    device: str = "auto",
    budget: float = DEFAULT_BUDGET,
    gpus: int | None = None,
    node_cores: float | None = None,
    node_memory: float | str | None = None,
    split_batch: bool = False,
    speedups: bool = False,
    own_step: bool = False,
    start_method: str | None = None,
    batch_size: int | None = None,
    collate_fn: object = None,
    patience: float | None = None,
    ranks: int | None = None,
    progress: Progress | None = None,
    debug: str | os.PathLike[str] | None = None,
    in_loader: str | None = None,
) -> Report:
    """Measure `target`'s throughput against the number of workers, and recommend settings.

    It takes the targets that `check` takes, and the flags of `loaderdoctor bench`. `step` is a
    function of the batch, or a spec for one. It runs in a probe, so it trains no model of yours.
    """
    from loaderdoctor.operations.bench import run_bench

    check_options = _check_options({"patience": patience})
    node = Node(node_cores, memory_in_bytes(node_memory), split_batch)
    options = BenchOptions(
        workers=_worker_counts(workers),
        step_ms=step_ms,
        device=device,
        budget=budget,
        gpus=gpus,
        start_method=start_method,
        node=node,
        speedups=speedups,
        own_step=own_step,
        in_loader=in_loader,
    )
    with (
        debugging(debug) as finish,
        open_target(target, batch_size, collate_fn, step, ranks) as opened_target,
    ):
        report = blank_report(opened_target, check_options)
        return finish(run_bench(report, opened_target, options, check_options, progress))


@for_python
def diagnose(
    target: object,
    *,
    start_methods: Names = None,
    full: bool = False,
    select: Names = None,
    ignore: Names = None,
    fail_on: str | None = None,
    jobs: int | None = None,
    workers: Counts = None,
    step: object = None,
    step_ms: float | None = None,
    device: str = "auto",
    budget: float = DEFAULT_BUDGET,
    gpus: int | None = None,
    node_cores: float | None = None,
    node_memory: float | str | None = None,
    split_batch: bool = False,
    speedups: bool = False,
    own_step: bool = False,
    batch_size: int | None = None,
    collate_fn: object = None,
    patience: float | None = None,
    ranks: int | None = None,
    progress: Progress | None = None,
    debug: str | os.PathLike[str] | None = None,
) -> Report:
    """`check`, then `bench` under a start method that works. `workers` is for the benchmark."""
    from loaderdoctor.operations.diagnose import run_diagnose

    check_options = _check_options(locals() | {"workers": None})
    node = Node(node_cores, memory_in_bytes(node_memory), split_batch)
    options = BenchOptions(
        workers=_worker_counts(workers),
        step_ms=step_ms,
        device=device,
        budget=budget,
        gpus=gpus,
        node=node,
        speedups=speedups,
        own_step=own_step,
    )
    with (
        debugging(debug) as finish,
        open_target(target, batch_size, collate_fn, step, ranks) as opened_target,
    ):
        return finish(run_diagnose(opened_target, check_options, options, progress))


@for_python
def fix(
    target: object,
    apply: bool = False,
    unsafe: bool = False,
    *,
    workers: int | None = None,
    batch_size: int | None = None,
    collate_fn: object = None,
    full: bool = False,
    select: Names = None,
    ignore: Names = None,
    fail_on: str | None = None,
    patience: float | None = None,
    jobs: int | None = None,
    ranks: int | None = None,
    progress: Progress | None = None,
    debug: str | os.PathLike[str] | None = None,
) -> Report:
    """Repair the source of `target`, and prove each repair by checking a patched copy.

    The report's `repairs` hold the diffs, and its `findings` are what remains with them in place.
    No file is written without `apply`. `unsafe` allows repairs that may change what worked.
    """
    options = _check_options(locals() | {"start_methods": START_METHODS})
    from loaderdoctor.operations.fix import as_spec_or_command, run_fix

    target = as_spec_or_command(target)
    if collate_fn is not None:
        collate_fn = as_spec_or_command(collate_fn)
    with (
        debugging(debug) as finish,
        open_target(target, batch_size, collate_fn, ranks=ranks) as opened_target,
    ):
        return finish(run_fix(opened_target, options, apply, unsafe, progress))
