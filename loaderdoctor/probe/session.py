"""A session: one process that builds the target once and does one task with it.

It runs in the session, or in a copy of one. The supervisor only makes the `Plan`.
"""

import faulthandler
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NoReturn, Protocol

import psutil

from loaderdoctor import frameworks
from loaderdoctor.frameworks.pytorch import distributed, tensors
from loaderdoctor.internals import processes, standard_library, temporaries
from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.code import Frame, innermost_of_yours
from loaderdoctor.model.errors import NotCopied, UsageError
from loaderdoctor.model.options import DEFAULT_PATIENCE
from loaderdoctor.objects.frames import stack_from
from loaderdoctor.objects.links import Link
from loaderdoctor.private_files import copy_keeper, entering
from loaderdoctor.private_files.callers_managers import caller_has_proxies
from loaderdoctor.probe import local_ranks, workers
from loaderdoctor.probe.held_functions import replace_held_functions
from loaderdoctor.process import isolation, leftovers, stacks
from loaderdoctor.process.callers_fork import callers_objects
from loaderdoctor.process.journal import Journal, RunKey, get
from loaderdoctor.targets.caller import Caller
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.live import Live
from loaderdoctor.targets.roles import labels_meant_by, no_such_loader
from loaderdoctor.targets.target import Target

if TYPE_CHECKING:
    from loaderdoctor.frameworks.parts import LoaderParts

PLAN_FILE = "plan"
PID_FILE = "pid"


@dataclass
class ProcessFacts:
    """Facts about this process that bear on what its workers will meet."""

    cuda_touched_at: Frame | None = None
    unguarded_at: Frame | None = None
    has_no_guard: bool = False
    is_whole_program: bool = False
    """Whether it is the user's command. If not, training would do more than build the loader."""
    in_fork: bool = False
    has_callers_objects: bool = False
    """Whether it is a fork of a process that will go on to use the target."""
    has_own_shared_memory: bool = False
    """Whether it has copies of all the shared tensors and Values that it inherited."""
    connection_cut: bool = False
    resident_at_start: int = 0
    grown_bytes: int = 0
    patience: float = DEFAULT_PATIENCE
    unseeded: tuple[str, ...] = ()
    """The global generators that would start from another state in another run of the program."""


facts = ProcessFacts()


class Task(Protocol):
    """What a session does with the loaders that it has built."""

    takes_one_loader: ClassVar[bool]
    """Whether it wants only the training loader."""

    def perform(self, all_parts: dict[int, "LoaderParts"], journal: Journal) -> None:
        """Do the task with the loaders, given by number, and record the results in `journal`."""


class CommandHook(Protocol):
    """What is offered, inside a command, to code that lets the command run on."""

    def journal(self) -> Journal:
        """The journal of the calling process."""

    def label_of(self, loader: object) -> str:
        """The name by which the user knows `loader`."""

    def trains_with(self, loader: object) -> bool:
        """Whether `loader` seems to be the training loader."""

    def mentions_training(self) -> bool:
        """Whether the user's running code looks as if it trains at some point."""

    def end_with(self, event: evidence.Event) -> NoReturn:
        """Record `event`, and stop the command here."""


@dataclass(frozen=True)
class Plan:
    """What the supervisor tells a session: the target to build, and the task to do with it."""

    target: Target
    task: Task
    default_method: str | None
    """The start method to make the default before the target is built."""
    patience: float = DEFAULT_PATIENCE
    follow_command: Callable[[CommandHook], None] | None = None
    """If given, a command runs on under these hooks, and the task is not performed."""
    before_build: Callable[[], None] | None = None
    notes_seeds: bool = False
    """Whether to note which generators a command seeds."""
    with_early_forkserver: bool = False
    """Whether to fork a forkserver before the build, if the session is itself a fork."""
    in_loader: str | None = None
    """For a task that takes one loader: its label, if it is not the training loader."""
    finished_loaders: frozenset[int] = frozenset()
    """The numbers of the loaders that an earlier start of the command has dealt with."""
    inherited_ranks: int | None = field(default_factory=local_ranks.stated_count)
    """The number of local ranks that a launcher stated to the supervisor itself."""


def note_cuda_use() -> None:
    """Remember the user's line that first uses CUDA in this process."""
    if not facts.cuda_touched_at:
        facts.cuda_touched_at = innermost_of_yours(stack_from(sys._getframe()))


def prepare_process(plan: Plan, folder: Path) -> None:
    """Set up multiprocessing and run the plan's `before_build`, before the target is built."""
    temporaries.keep_sockets_in(folder)
    processes.watch_start_method()
    if plan.before_build:
        plan.before_build()
    if plan.default_method and not plan.target.is_built_already:
        processes.set_default_start_method(plan.default_method)


def stand_in_for_fork(built: object | None) -> None:
    """Cut this fork of the user's process off from its parent's file positions and connections.

    `built` is the target, unless it is yet to be built.
    """
    roots = [] if built is None else [Link(built, "target")]
    facts.in_fork = True
    facts.has_callers_objects = bool(roots)
    facts.connection_cut = bool(isolation.take_own_descriptors(roots))
    isolation.cut_pipe_ends(os.O_WRONLY)  # A thread of the parent's may write that to a file.
    if "multiprocessing.queues" in sys.modules:
        from loaderdoctor.internals.semaphores import renew_counts_of_queues

        renew_counts_of_queues()
    if roots:
        tensors.set_threads(1)  # The parent's OpenMP threads did not survive the fork.


def _take_own_semaphores() -> None:
    """Releasing one of the caller's may wake a process that writes.

    A probe that is killed would leave a lock held, but memory that stays shared needs the real one.
    """
    from multiprocessing.synchronize import Condition

    from loaderdoctor.internals import semaphores

    if semaphores.renew_semaphores():
        for condition in callers_objects(Condition):
            semaphores.forget_waiters(condition)
    if facts.has_own_shared_memory and semaphores.renew_free_locks():
        for wrapper in callers_objects(*semaphores.classes_that_wrap_a_lock()):
            semaphores.bind_to_its_lock(wrapper)


def _stand_in_for_caller(target: Target, caller: Caller) -> None:
    """Take on the start method and the main script of the program that called the API."""
    processes.note_start_method_choice(caller.start_method)
    if caller.script and caller.script.last_line is not None:
        workers.unguarded_scripts.append(caller.script)
    if target.forks_caller:
        live = target.source if isinstance(target.source, Live) else None
        stand_in_for_fork(live.get() if live and not live.is_factory else None)
        replace_held_functions([Link(live.get(), "target")] if live else [])
        isolation.cut_pipe_ends(os.O_RDONLY)  # Reading would empty the caller's queues.
        if "multiprocessing.synchronize" in sys.modules:
            _take_own_semaphores()
        processes.forget_joblibs_pool()
        if caller_has_proxies():
            copy_keeper.start(entering.installed_areas(), isolation.fork)
    elif caller.script:
        sys.modules["__main__"].__file__ = caller.script.file


def _chosen_loader(all_parts: dict[int, "LoaderParts"], wanted: str | None) -> int:
    """The number of the loader labelled `wanted`.

    Without a label, it is the first usable one, and one for training if there is any.
    """
    if wanted is None:
        return min(
            all_parts,
            key=lambda number: (
                bool(all_parts[number].unusable),
                not all_parts[number].for_training,
            ),
        )
    numbers = {parts.label: number for number, parts in all_parts.items()}
    if named := labels_meant_by(wanted, numbers):
        return numbers[named[0]]
    raise no_such_loader(wanted, numbers)


def perform(plan: Plan, all_parts: dict[int, "LoaderParts"], journal: Journal) -> None:
    """Record the loaders that have been built, and perform the plan's task with them."""
    journal.leave_run()
    isolation.undo_process_settings()
    faulthandler.disable()  # A library may have put its own handlers in place of ours.
    stacks.report_crashes(journal.folder)
    facts.patience = plan.patience
    facts.is_whole_program = isinstance(plan.target.source, Command)
    if plan.task.takes_one_loader:
        number = _chosen_loader(all_parts, plan.in_loader)
        all_parts = {number: all_parts[number]}
        if all_parts[number].unusable:
            raise UsageError(all_parts[number].unusable)
    if facts.is_whole_program:
        journal.record(evidence.RanIn(describe_environment()))
    for number, parts in all_parts.items():
        journal.record(parts.describe(number))
    ranks = 1
    if journal.key.rank is not None:
        ranks = plan.target.ranks or local_ranks.count(journal.folder, plan.inherited_ranks)
    resident = psutil.Process().memory_info().rss
    facts.grown_bytes = max(0, resident - facts.resident_at_start)
    journal.record(evidence.Built(resident, facts.grown_bytes, os.getpid(), ranks))
    plan.task.perform(all_parts, journal)


def finish(journal: Journal) -> None:
    """Record that this process has done its task."""
    journal.leave_run()
    journal.set_stage(stages.IDLE)
    workers.flush_output()
    journal.record(evidence.Finished())


def _build_and_perform(plan: Plan, journal: Journal) -> None:
    """Prepare this process, build the target, and perform the task with its loaders."""
    journal.set_stage(stages.BUILD)
    frameworks.load_torch()  # Loaded already, unless this is a fresh interpreter.
    leftovers.keep_ledger_in(journal.folder)
    prepare_process(plan, journal.folder)
    if plan.target.caller:
        _stand_in_for_caller(plan.target, plan.target.caller)
    if plan.target.ranks:
        distributed.join_process_group(plan.target.ranks)
        journal.key = RunKey(distributed.own_rank())
    tensors.on_cuda_use(note_cuda_use)
    if not plan.target.is_built_already:
        facts.resident_at_start = psutil.Process().memory_info().rss
    from loaderdoctor.probe.generators import global_generators

    generators = [] if facts.in_fork else global_generators()
    before = [(generator, generator.fingerprint()) for generator in generators]
    all_parts = dict(enumerate(plan.target.build()))
    facts.unseeded = tuple(
        generator.link.path
        for generator, fingerprint in before
        if generator.fingerprint() == fingerprint
    )
    perform(plan, all_parts, journal)


def record_own_failure(journal: Journal, error: BaseException) -> None:
    """Record that the session cannot go on, with a message for the user that fits `error`."""
    journal.leave_run()
    if isinstance(error, UsageError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "The probe ran out of memory. Check a smaller part of the data."
    elif isinstance(error, OSError):
        message = f"The probe could not go on: {error}"
    else:
        trace = "".join(traceback.format_exception(error))
        message = f"loaderdoctor failed; please report this.\n{trace}"
    journal.record(evidence.Unusable(message, not_copied=isinstance(error, NotCopied)))


def run_session(folder: Path) -> NoReturn:
    """Carry out the plan in `folder`, and exit. This is the whole life of a session."""
    session_pid = os.getpid()
    standard_library.stop_preferring()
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
            processes.run_exit_handlers()  # These may stop a server that the target started.
    except OSError as error:
        print(f"The probe could not keep its journal: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)
