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
from loaderdoctor.repairing.edits.fallbacks import falls_back_on_an_error
from loaderdoctor.repairing.edits.helpers import (
    what_helpers_may_change,
)
from loaderdoctor.repairing.edits.import_effects import (
    line_seen_writing,
    may_change_files_at_import,
    started_at_import,
)
from loaderdoctor.repairing.edits.in_place import (
    attribute_given_a_tensor,
    view_that_is_written,
    what_sharing_may_change,
    workers_may_write_in_place,
)
from loaderdoctor.repairing.edits.module_state import what_a_worker_may_miss
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.edits.program_files import program_around
from loaderdoctor.repairing.edits.redirected_output import what_messages_may_miss
from loaderdoctor.repairing.edits.sets import set_that_workers_go_through
from loaderdoctor.repairing.edits.unseen_objects import what_unseen_objects_may_change
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from loaderdoctor.repairing.syntax import last_name, names_called, nodes_of

_MAPS_MEMORY = re.compile(r"SharedMemory\(|open_memmap\(|mmap\(-1|frombuffer\(.*(buf|obj|shared)")
_WRAPS_SHARED_MEMORY = re.compile(
    r"ctypeslib\.as_array\(|(frombuffer|asarray)\(.*(Array|get_obj)\("
)
_READING_MODE = re.compile("'[rc]'")
_WRITING_AN_ARRAY = re.compile(r"'[rw]\+'|\b(np|numpy)\.save\(|\.tofile\(")
_STARTS_THREADS = re.compile(r"Thread\b|ThreadPool|threading\.Timer")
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


def _writes_to_mapped_memory(program: Program) -> bool:
    """Whether the code maps memory to write to, or maps a file that it may write to."""
    code = "\n".join(map(ast.unparse, program.trees))
    if _WRAPS_SHARED_MEMORY.search(code) or _MAPS_MEMORY.search(code):
        return True
    called = names_called(*program.trees)
    if called & {"RawArray", "Array"} and called & {"frombuffer", "asarray"}:
        return True
    maps = (call for call in nodes_of(ast.Call, *program.trees) if last_name(call.func) == "memmap")
    if any(not _READING_MODE.search(ast.unparse(call)) for call in maps):  # "r+" is the default.
        return True
    return ("mmap" in code or "memmap" in code) and bool(_WRITING_AN_ARRAY.search(code))


def what_copying_may_change(runs: Sequence[Run]) -> str:
    """A sentence on an object that the check saw, and whose pickle is no true copy, or else ""."""
    for run in runs:
        for trip in run.all(RoundTrip):
            if trip.shared_array:
                return (
                    f"A spawned worker gets a copy of {trip.shared_array.path}, which forked "
                    "workers share, and misses later writes."
                )
            if trip.weights:
                return (
                    f"Spawned workers share {trip.weights.path}, and will see it being trained in "
                    "the middle of an epoch."
                )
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


def what_spawning_may_change(program: Program, runs: Sequence[Run]) -> str:
    """A sentence on what may differ once any repair lets spawn start, or else ""."""
    if program.line_count > _MOST_LINES:
        return (
            f"Your code has over {_MOST_LINES:,} lines, which is too many to search for what a "
            "spawned worker may miss."
        )
    if "atexit" in program.read_by_workers:
        return "A spawned worker runs what it has given atexit, and a forked one does not."
    if missed := what_a_worker_may_miss(program):
        return missed
    trips = [trip for run in runs for trip in run.all(RoundTrip)]
    sets = {name for trip in trips for name in trip.attributes_with_sets}
    if unordered := set_that_workers_go_through(program, sets):
        return f"Each spawned worker may find the members of {unordered} in another order."
    if formatted := object_made_text(program):
        return f"As text, {formatted} may show its address, which differs in each spawned worker."
    if falls_back_on_an_error(program):
        return "Your code may go on in another way after an error, and will no longer do so."
    if cls := _class_that_cleans_up(program.trees):
        return f"Each spawned worker will run {cls}.__del__ as it ends."
    if may_change_files_at_import(program):
        return "Each spawned worker imports your files again, and their top level may change files."
    if started := started_at_import(program):
        return f"Each spawned worker imports your files again, and so calls {started}."
    if _writes_to_mapped_memory(program):
        return "A spawned worker gets a copy of an array in mapped memory, and misses later writes."
    if view := view_that_is_written(program):
        return f"In a spawned worker, {view} is a copy and no longer a view of its array."
    if copied := what_copying_may_change(runs):
        return copied
    strided = next((trip.strided_array for trip in trips if trip.strided_array), None)
    if strided and workers_may_write_in_place(program):
        return (
            f"A spawned worker gets {strided.path} in another layout, so code that writes to a "
            "copy of it may write to the array itself."
        )
    seen = (trip.tensor.path for trip in trips if trip.tensor)
    tensor = next(seen, None) or attribute_given_a_tensor(program)
    if tensor and (moved := what_sharing_may_change(tensor, program)):
        return moved
    if line := line_seen_writing((one for trip in trips for one in trip.writing_lines), program):
        return f"Each spawned worker imports your files again, and {line} may change files."
    return what_unseen_objects_may_change(program) or what_messages_may_miss(program)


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
