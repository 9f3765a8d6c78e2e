"""A session: one process that builds the target once and does one task with it."""

import atexit
import os
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NoReturn, Protocol

import psutil

from loaderdoctor.internals import processes, tensors
from loaderdoctor.model import evidence
from loaderdoctor.model.code import Frame, innermost_of_yours
from loaderdoctor.model.errors import UsageError
from loaderdoctor.objects.frames import stack_from
from loaderdoctor.objects.trail import Step
from loaderdoctor.probe.runtime import isolation, stages, workers
from loaderdoctor.probe.runtime.journal import Journal, RunKey, get
from loaderdoctor.targets.caller import Caller
from loaderdoctor.targets.live import Live
from loaderdoctor.targets.target import Target

if TYPE_CHECKING:
    from loaderdoctor.targets.recipe import Recipe

PLAN_FILE = "plan"
cuda_uses: list[Frame] = []
"""The user's line that first touched CUDA in this process, if any has."""
cut_connections: list[Step] = []


class Task(Protocol):
    def perform(self, recipes: dict[int, "Recipe"], journal: Journal) -> None: ...


@dataclass(frozen=True)
class Plan:
    target: Target
    task: Task
    default_method: str | None
    """The start method to make the default before the target is built."""


def semaphore_prefix(scratch: Path) -> str:
    """Short, as macOS allows a semaphore's name 31 characters."""
    return f"ld{scratch.name[-8:]}"


def _note_cuda_use() -> None:
    if not cuda_uses and (frame := innermost_of_yours(stack_from(sys._getframe()))):
        cuda_uses.append(frame)


def prepare_process(plan: Plan, folder: Path) -> None:
    processes.keep_litter_in(folder, semaphore_prefix(folder.parent))
    if plan.default_method and not plan.target.is_built_already:
        processes.set_default_start_method(plan.default_method)
    processes.watch_start_method()


def _stand_in_for_caller(target: Target, caller: Caller) -> None:
    import torch

    processes.note_start_method_choice(caller.start_method)
    if caller.script and caller.script.last_line is not None:
        workers.unguarded_scripts.append(caller.script)
    if target.forks_caller:
        live = target.source if isinstance(target.source, Live) else None
        roots = [Step(live.get(), "target")] if live and not live.is_factory else []
        cut_connections.extend(isolation.take_own_descriptors(roots))
        if roots:
            torch.set_num_threads(1)  # The caller's OpenMP threads did not survive the fork.
    elif caller.script:
        sys.modules["__main__"].__file__ = caller.script.file


def _build_and_perform(plan: Plan, journal: Journal) -> None:
    journal.beat(stages.BUILD)
    started = monotonic()
    import torch  # noqa: F401  Loaded already, unless this platform cannot fork.

    prepare_process(plan, journal.folder)
    if plan.target.caller:
        _stand_in_for_caller(plan.target, plan.target.caller)
    tensors.on_cuda_use(_note_cuda_use)
    recipes = dict(enumerate(plan.target.build()))
    for number, recipe in recipes.items():
        journal.record(recipe.describe(number))
    journal.record(evidence.Built(monotonic() - started, psutil.Process().memory_info().rss))
    plan.task.perform(recipes, journal)


def record_own_failure(journal: Journal, error: BaseException) -> None:
    journal.key = RunKey(journal.key.rank)
    if isinstance(error, UsageError):
        journal.record(evidence.Unusable(str(error)))
    elif isinstance(error, OSError):
        journal.record(evidence.Unusable(f"The probe could not go on: {error}"))
    else:
        trace = "".join(traceback.format_exception(error))
        journal.record(evidence.Unusable(f"loaderdoctor failed; please report this.\n{trace}"))


def run_session(folder: Path) -> NoReturn:
    session_pid = os.getpid()
    try:
        journal = Journal(folder, RunKey())
        workers.watch_this_process(journal)
        try:
            _build_and_perform(get(folder / PLAN_FILE), journal)
        except BaseException as error:
            if os.getpid() == session_pid:
                record_own_failure(journal, error)
        if os.getpid() == session_pid:  # User code may have forked and returned twice.
            journal.key = RunKey()
            journal.beat(stages.IDLE)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            journal.record(evidence.Finished())
            atexit._run_exitfuncs()  # These remove the user's temporary files.
    except OSError as error:
        print(f"The probe could not keep its journal: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)
