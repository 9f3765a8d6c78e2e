"""What a program keeps up to date for forked workers, and a spawned worker only gets a copy of.

A repair that lets spawn start would turn its error into stale data. The proof cannot see that, as
it ends before training changes anything. So the source is searched, and any doubt makes the repair
unsafe. It runs in the supervisor.
"""

import ast
import re
from collections.abc import Sequence

from loaderdoctor.model.code import Frame
from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.runs import Run
from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.addresses import object_made_text
from loaderdoctor.repairing.edits.array_views import view_among, workers_may_write_in_place
from loaderdoctor.repairing.edits.contents import Sources, code_of_contents
from loaderdoctor.repairing.edits.fallbacks import STARTING_A_PROCESS, falls_back_on_an_error
from loaderdoctor.repairing.edits.helpers import (
    what_helpers_may_change,
)
from loaderdoctor.repairing.edits.import_effects import what_importing_again_may_change
from loaderdoctor.repairing.edits.known_functions import FOR_WORKERS, HELD_LIBRARIES, first_unknown
from loaderdoctor.repairing.edits.module_state import what_a_worker_may_miss
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.edits.program_files import program_around
from loaderdoctor.repairing.edits.redirected_output import what_messages_may_miss
from loaderdoctor.repairing.edits.sets import set_that_workers_go_through
from loaderdoctor.repairing.edits.unseen_objects import what_unseen_objects_may_change
from loaderdoctor.repairing.nearby_files import MOST_FOLDERS
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from loaderdoctor.repairing.syntax import arguments_of, last_name, nodes_of

_STARTS_THREADS = re.compile(r"Thread\b|ThreadPool|threading\.Timer")
_CHOOSING_A_STRATEGY = ("Trainer", "Fabric")
_MOST_LINES = 30_000
_ONLY_CLOSING = {"close", "release", "hasattr", "getattr"}


def _does_more_than_close(function: ast.FunctionDef, functions: list[ast.FunctionDef]) -> bool:
    """Whether it calls anything but `close`, itself or through a `close` of the user's."""
    called = {last_name(call.func) for call in nodes_of(ast.Call, function)}
    if called - _ONLY_CLOSING:
        return True
    others = [other for other in functions if other is not function]
    return any(_does_more_than_close(other, others) for other in others if other.name in called)


def _class_that_cleans_up(trees: list[ast.Module]) -> str | None:
    """The name of a class whose __del__ has effects. Only a spawned worker runs it as it ends."""
    functions = nodes_of(ast.FunctionDef, *trees)
    for cls in nodes_of(ast.ClassDef, *trees):
        aliases = (value for target, value, _ in assignments(cls) if last_name(target) == "__del__")
        names = {"__del__", *map(last_name, aliases)}
        for method in nodes_of(ast.FunctionDef, cls):
            if method.name in names and _does_more_than_close(method, functions):
                return cls.name
    return None


def what_copying_may_change(runs: Sequence[Run]) -> str:
    """A sentence on an object that the check saw, and whose pickle is no true copy, or else ""."""
    for run in runs:
        for trip in run.all(RoundTrip):
            if trip.shared_array:
                return (
                    f"A spawned worker gets a copy of {trip.shared_array.path}, which forked "
                    "workers share, and misses later writes."
                )
            if trip.tensor:
                return (
                    f"Spawn moves {trip.tensor.path} to shared memory, so a write to it would "
                    "reach every process."
                )
            for library, path in trip.libraries_held:
                if library not in HELD_LIBRARIES:
                    return f"{path} is {library}'s, and is not known to act alike in a new process."
            if trip.global_generator:
                return (
                    "A spawned worker gets a copy of the global generator in "
                    f"{trip.global_generator.path}, and may repeat draws."
                )
            if trip.with_nan_key:
                return f"A spawned worker will not find the key NaN in {trip.with_nan_key.path}."
            if trip.pickles_itself:
                return (
                    f"A spawned worker gets only what {trip.pickles_itself.path} puts into its "
                    "pickle, and a forked one gets all of it."
                )
    return ""


def _own_process_with_a_dataset(program: Program, sources: Sources) -> str | None:
    """What starts one, if it may be sent a dataset. The repair would let that start too.

    Any object of the user's may hold a dataset, and Lightning sends those that it is given.
    """
    for name in STARTING_A_PROCESS:
        for call, _ in program.calls_by_name[name]:
            if set(program.classes).intersection(sources.behind(arguments_of(call))):
                return ast.unparse(call.func)
    for name in _CHOOSING_A_STRATEGY:
        for call, _ in program.calls_by_name[name]:
            strategies = (one.value for one in call.keywords if one.arg in ("strategy", None))
            for strategy in strategies:
                if not isinstance(strategy, ast.Constant) or "spawn" in str(strategy.value):
                    return ast.unparse(call.func)
    return None


def _what_its_contents_may_change(program: Program, trips: list[RoundTrip]) -> str:
    """A sentence on what the dataset may hold, going by the source too, or else ""."""
    sources = Sources(program)
    if starter := _own_process_with_a_dataset(program, sources):
        return f"A process that {starter} spawns will start too, and lack what main has set."
    contents = code_of_contents(program, sources)
    sets = {name for trip in trips for name in trip.attributes_with_sets}
    if unordered := set_that_workers_go_through(program, contents, sets):
        return f"Each spawned worker may find the members of {unordered} in another order."
    views = (trip.array_view.path for trip in trips if trip.array_view)
    view = next(views, None) or view_among(contents, program)
    if view and workers_may_write_in_place(program, contents):
        return f"In a spawned worker {view} is a copy and no view, which a write may show."
    return what_unseen_objects_may_change(program, sources, contents)


def what_spawning_may_change(program: Program, runs: Sequence[Run]) -> str:
    """A sentence on what may differ once any repair lets spawn start, or else ""."""
    if program.line_count > _MOST_LINES:
        return (
            f"Your code has over {_MOST_LINES:,} lines, which is too many to search for what a "
            "spawned worker may miss."
        )
    if not program.has_all_callers:
        return (
            f"Your project has over {MOST_FOLDERS:,} folders, which is too many to search for "
            "the programs that use this file."
        )
    if missed := what_a_worker_may_miss(program):
        return missed
    if formatted := object_made_text(program):
        return f"As text, {formatted} may show its address, which differs in each spawned worker."
    if falls_back_on_an_error(program):
        return "Your code may go on in another way after an error, and will no longer do so."
    if cls := _class_that_cleans_up(program.trees):
        return f"Each spawned worker will run {cls}.__del__ as it ends."
    trips = [trip for run in runs for trip in run.all(RoundTrip)]
    lines_seen_writing = [line for trip in trips for line in trip.writing_lines]
    if repeated := what_importing_again_may_change(program, lines_seen_writing):
        return repeated
    if missed := what_messages_may_miss(program):
        return missed
    if function := first_unknown(FOR_WORKERS, program.worker_nodes, program.scopes):
        return f"A worker may use {function}, which is not known to act alike in a new process."
    return what_copying_may_change(runs) or _what_its_contents_may_change(program, trips)


def what_sending_may_change(
    source: SourceFile, project: Project, runs: Sequence[Run], *lines: Frame | None
) -> str:
    """A sentence on what may differ once helpers in `source` let spawn start, or else ""."""
    program = program_around(source, project, runs, *lines)
    return what_spawning_may_change(program, runs) or what_helpers_may_change(source, project)


def what_a_new_lock_may_change(program: Program) -> str:
    """A sentence on the threads that the lock may be there for, or "" if the code starts none."""
    if any(_STARTS_THREADS.search(ast.unparse(tree)) for tree in program.trees):
        return "A spawned worker may get data that a thread of yours is changing under the lock."
    return ""
