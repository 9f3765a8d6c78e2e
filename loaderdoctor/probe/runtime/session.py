"""A session: one process that builds the target once and does one task with it."""

import os
import sys
import traceback
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NoReturn, Protocol

import psutil

from loaderdoctor.internals import processes, temporaries, tensors
from loaderdoctor.machine.environment import has_gpu_driver
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.code import Frame, innermost_of_yours
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.options import DEFAULT_PATIENCE
from loaderdoctor.objects.frames import stack_from
from loaderdoctor.objects.trail import Step
from loaderdoctor.probe.runtime import isolation, litter, local_ranks, workers
from loaderdoctor.probe.runtime.journal import Journal, RunKey, get
from loaderdoctor.targets.caller import Caller
from loaderdoctor.targets.live import Live
from loaderdoctor.targets.target import Target

if TYPE_CHECKING:
    from loaderdoctor.targets.recipe import Recipe

PLAN_FILE = "plan"
PID_FILE = "pid"


@dataclass
class Situation:
    """Facts about this process that bear on what its workers will meet."""

    cuda_touched_at: Frame | None = None
    unguarded_at: Frame | None = None
    in_fork: bool = False
    connection_cut: bool = False
    resident_at_start: int = 0
    grown_bytes: int = 0
    patience: float = DEFAULT_PATIENCE


situation = Situation()


class Task(Protocol):
    takes_one_loader: ClassVar[bool]
    """Whether it wants only the training loader."""

    def perform(self, recipes: dict[int, "Recipe"], journal: Journal) -> None: ...


@dataclass(frozen=True)
class Plan:
    target: Target
    task: Task
    default_method: str | None
    """The start method to make the default before the target is built."""
    patience: float = DEFAULT_PATIENCE


def note_cuda_use() -> None:
    if not situation.cuda_touched_at:
        situation.cuda_touched_at = innermost_of_yours(stack_from(sys._getframe()))


def _world() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def own_rank() -> int | None:
    world = _world()
    return world[0] if world and world[1] > 1 else None


def prepare_process(plan: Plan, folder: Path) -> None:
    temporaries.keep_sockets_in(folder, litter.note)
    processes.watch_start_method()
    if plan.default_method and not plan.target.is_built_already:
        processes.set_default_start_method(plan.default_method)


def stand_in_for_fork(built: object | None) -> None:
    """In a fork of the user's process. `built` is the target, unless it is yet to be built."""
    import torch

    roots = [] if built is None else [Step(built, "target")]
    situation.in_fork = True
    situation.connection_cut = bool(isolation.take_own_descriptors(roots))
    if roots:
        torch.set_num_threads(1)  # The parent's OpenMP threads did not survive the fork.


def _stand_in_for_caller(target: Target, caller: Caller) -> None:
    processes.note_start_method_choice(caller.start_method)
    if caller.script and caller.script.last_line is not None:
        workers.unguarded_scripts.append(caller.script)
    if target.forks_caller:
        live = target.source if isinstance(target.source, Live) else None
        stand_in_for_fork(live.get() if live and not live.is_factory else None)
    elif caller.script:
        sys.modules["__main__"].__file__ = caller.script.file


def perform(plan: Plan, recipes: dict[int, "Recipe"], journal: Journal) -> None:
    journal.key = RunKey(journal.key.rank)
    isolation.undo_process_settings()
    situation.patience = plan.patience
    if plan.task.takes_one_loader:
        number = min(
            recipes, key=lambda at: (bool(recipes[at].unusable), not recipes[at].for_training)
        )
        recipes = {number: recipes[number]}
        if recipes[number].unusable:
            raise UsageError(recipes[number].unusable)
    for number, recipe in recipes.items():
        journal.record(recipe.describe(number))
    ranks = 1 if journal.key.rank is None else local_ranks.count(journal.folder)
    resident = psutil.Process().memory_info().rss
    situation.grown_bytes = max(0, resident - situation.resident_at_start)
    journal.record(evidence.Built(resident, situation.grown_bytes, os.getpid(), ranks))
    plan.task.perform(recipes, journal)


def finish(journal: Journal) -> None:
    journal.key = RunKey(journal.key.rank)
    journal.beat(stages.IDLE)
    workers.flush_output()
    journal.record(evidence.Finished())


def _join_process_group(ranks: int) -> None:
    """As a training script would, before it builds anything."""
    import torch

    gpus = torch.cuda.device_count() if has_gpu_driver() else 0
    if gpus:
        tensors.use_gpu_when_cuda_starts(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses two ranks on one GPU.
    with_nccl = gpus >= ranks and torch.distributed.is_nccl_available()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")


def _build_and_perform(plan: Plan, journal: Journal) -> None:
    journal.beat(stages.BUILD)
    import_module("torch")  # Loaded already, unless this is a fresh interpreter.
    litter.keep_ledger_in(journal.folder)
    prepare_process(plan, journal.folder)
    if plan.target.caller:
        _stand_in_for_caller(plan.target, plan.target.caller)
    if plan.target.ranks:
        _join_process_group(plan.target.ranks)
        journal.key = RunKey(own_rank())
    tensors.on_cuda_use(note_cuda_use)
    if not plan.target.is_built_already:
        situation.resident_at_start = psutil.Process().memory_info().rss
    perform(plan, dict(enumerate(plan.target.build())), journal)


def record_own_failure(journal: Journal, error: BaseException) -> None:
    journal.key = RunKey(journal.key.rank)
    if isinstance(error, UsageError):
        journal.record(evidence.Unusable(str(error)))
    elif isinstance(error, MemoryError):
        journal.record(
            evidence.Unusable("The probe ran out of memory. Check a smaller part of the data.")
        )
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
            finish(journal)
            processes.run_exit_handlers()  # These remove the user's temporary files.
    except OSError as error:
        print(f"The probe could not keep its journal: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)
