"""What a program keeps up to date for forked workers, and a spawned worker only gets a copy of.

A repair that lets spawn start would turn its error into stale data. The proof cannot see that, as
it ends before training changes anything. So the source is searched, and any doubt makes the repair
unsafe. It runs in the supervisor.
"""

import ast
import re
from collections.abc import Sequence

from loaderdoctor.model.code import Frame
from loaderdoctor.model.evidence import RoundTrip, Run
from loaderdoctor.objects.source import assignments, is_main_guard
from loaderdoctor.repairing.edits.helpers import (
    what_helpers_may_change,
    without_helpers,
)
from loaderdoctor.repairing.edits.module_state import what_a_worker_may_miss
from loaderdoctor.repairing.edits.program import Program, names_called, names_loaded, program_around
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from loaderdoctor.repairing.syntax import last_name, nodes_of

_MAPS_MEMORY = re.compile(r"SharedMemory\(|open_memmap\(|mmap\(-1|frombuffer\(.*(buf|obj|shared)")
_WRITING_MODE = re.compile(r"'[rw]\+'")
_STARTS_THREADS = re.compile(r"Thread\b|ThreadPool|threading\.Timer")
_ONLY_CLOSING = {"close", "release", "hasattr", "getattr"}
_SHARING_WITH_AN_ARRAY = {"from_numpy", "as_tensor", "numpy", "asarray", "frombuffer"}
_CHANGING_FILES = {
    *("atexit", "finalize", "TemporaryDirectory", "FileHandler", "RotatingFileHandler"),
    *("rmtree", "remove", "unlink", "rename", "move", "copyfile", "copytree", "system", "Popen"),
    *("save", "savez", "dump", "to_csv", "write", "write_text", "write_bytes"),
}
_TRANSFORMS_WITH_INPLACE = ("Normalize", "RandomErasing")
_EMPTYING_MODES = ("w", "wb", "wt", "w+")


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
        for method in nodes_of(ast.FunctionDef, cls):
            if method.name == "__del__" and _does_more_than_close(method, functions):
                return cls.name
    return None


def _writes_to_mapped_memory(program: Program) -> bool:
    """Whether the loader's files map memory to write to, or map a file that a caller writes to."""
    code = "\n".join(map(ast.unparse, program.imported))
    if "mmap" in code or "memmap" in code:
        code = "\n".join(map(ast.unparse, program.trees))
        if _WRITING_MODE.search(code):
            return True
    return bool(_MAPS_MEMORY.search(code))


def _changes_files_at_import(program: Program) -> bool:
    """Whether importing the loader's files, or ending after that, may write or remove a file."""
    constants = nodes_of(ast.Constant, *nodes_of(ast.Call, *program.import_code))
    opens_to_write = any(constant.value in _EMPTYING_MODES for constant in constants)
    return opens_to_write or bool(names_loaded(*program.import_code) & _CHANGING_FILES)


def _changes_in_place(node: ast.AST) -> bool:
    """Whether the node is a way to write into a tensor."""
    if isinstance(node, ast.Attribute):
        return node.attr.endswith("_") and not node.attr.startswith("_")
    if isinstance(node, ast.keyword):
        return node.arg in ("out", "inplace")
    if isinstance(node, ast.Subscript):
        is_field = isinstance(getattr(node.slice, "value", None), str)
        return isinstance(node.ctx, ast.Store) and not is_field
    return isinstance(node, ast.AugAssign)


def _other_names_for(attributes: set[str], program: Program) -> set[str]:
    """The variables and parameters that may be given one of these attributes."""

    def is_one(node: ast.expr) -> bool:
        return isinstance(node, ast.Attribute) and node.attr in attributes

    names = {
        target.id
        for tree in program.trees
        for target, value, _ in assignments(tree)
        if isinstance(target, ast.Name) and is_one(value)
    }
    given_one = {
        last_name(call.func)
        for call in nodes_of(ast.Call, *program.trees)
        if any(map(is_one, (*call.args, *(keyword.value for keyword in call.keywords))))
    }
    takers = [function.args for function in program.functions if function.name in given_one]
    return names | {parameter.arg for parameter in nodes_of(ast.arg, *takers)} - {"self"}


def _is_written_in_place(attributes: set[str], program: Program) -> bool:
    """Whether any code but a constructor may write into an attribute with one of these names."""
    functions = [function for function in program.functions if function.name != "__init__"]
    guards = [one for tree in program.trees for one in tree.body if is_main_guard(one)]
    other_names = _other_names_for(attributes, program)
    for node in filter(_changes_in_place, nodes_of(ast.AST, *functions, *guards)):
        written = node.target if isinstance(node, ast.AugAssign) else getattr(node, "value", node)
        if any(use.attr in attributes for use in nodes_of(ast.Attribute, written)):
            return True
        while isinstance(written, ast.Subscript):
            written = written.value
        if isinstance(written, ast.Name) and written.id in other_names:
            return True
    return False


def _views_that_are_written(program: Program) -> str | None:
    """An attribute that is a slice of another, if either is written in place."""
    for tree in program.imported:
        for target, value, _ in assignments(tree):
            whole = value.value if isinstance(value, ast.Subscript) else None
            if isinstance(target, ast.Attribute) and isinstance(whole, ast.Attribute):
                is_slice = bool(nodes_of(ast.Slice, value))
                if is_slice and _is_written_in_place({target.attr, whole.attr}, program):
                    return ast.unparse(target)
    return None


def _what_moving_may_change(path: str, program: Program) -> str:
    """A sentence on what may differ once the tensor has moved to shared memory, or else ""."""
    calls = nodes_of(ast.Call, *program.trees)
    transforms = [call for call in calls if last_name(call.func) in _TRANSFORMS_WITH_INPLACE]
    if any(map(_changes_in_place, nodes_of(ast.AST, *program.worker_code, *transforms))):
        return f"Spawned workers share {path}, so one may overwrite what another is using."
    if _is_written_in_place(program.read_by_workers, program):
        return (
            f"Spawned workers share {path}, and will see changes to it in the middle of an epoch."
        )
    if names_called(*program.trees) & _SHARING_WITH_AN_ARRAY:
        return f"Sending {path} moves it to shared memory, away from any NumPy array over it."
    return ""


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
            if trip.pickles_itself:
                return (
                    f"A spawned worker gets only what {trip.pickles_itself.path} puts into its "
                    "pickle, and a forked one gets all of it."
                )
    return ""


def what_sending_may_change(
    source: SourceFile, project: Project, runs: Sequence[Run], *lines: Frame | None
) -> str:
    """A sentence on what may differ once helpers in `source` let spawn start, or else ""."""
    program = program_around(source, project, runs, *lines)
    if missed := what_a_worker_may_miss(program):
        return missed
    if cls := _class_that_cleans_up(program.imported):
        return f"Each spawned worker will run {cls}.__del__ as it ends."
    if _changes_files_at_import(program):
        return "Each spawned worker imports your files again, and their top level may change files."
    if _writes_to_mapped_memory(program):
        return "A spawned worker gets a copy of an array in mapped memory, and misses later writes."
    if view := _views_that_are_written(program):
        return f"In a spawned worker, {view} is a copy and no longer a view of its array."
    if copied := what_copying_may_change(runs):
        return copied
    tensors = (trip.tensor for run in runs for trip in run.all(RoundTrip) if trip.tensor)
    if (tensor := next(tensors, None)) and (moved := _what_moving_may_change(tensor.path, program)):
        return moved
    return what_helpers_may_change(source, project)


def what_a_new_lock_may_change(source: SourceFile) -> str:
    """A sentence on the threads that the lock may be there for, or "" if the file starts none."""
    if _STARTS_THREADS.search(ast.unparse(without_helpers(source.tree))):
        return "A spawned worker may get data that a thread of yours is changing under the lock."
    return ""
