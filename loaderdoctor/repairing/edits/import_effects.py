"""What importing the user's files changes or starts, as each spawned worker would again.

It runs in the supervisor.
"""

import ast
import re
from collections.abc import Iterable
from pathlib import Path

from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.edits.known_functions import FOR_IMPORTS, first_unknown
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.edits.repeatable import is_repeatable
from loaderdoctor.repairing.syntax import (
    arguments_of,
    last_name,
    names_called,
    names_loaded,
    nodes_of,
    spans_line,
)

_CHANGING_FILES = {
    *("unlink", "rmdir", "rename", "touch", "symlink_to", "hardlink_to", "truncate"),
    *("execute", "executemany", "executescript"),
}
"""Methods, whose objects are not known. A library's functions are judged by their full names."""
_WRITING = re.compile(
    r"save|dump$|write|export|download|extract|^to_?(csv|json|parquet|pickle|feather|hdf|sql|file)",
    re.IGNORECASE,
)
_ADDING_MODE = re.compile(r"[ax][bt+]*")
_EMPTYING_MODES = ("w", "wb", "wt", "w+", "w+b", "wb+")


def _has_a_local_variable(path: list[ast.AST], program: Program) -> bool:
    """Whether it is made of a function's variables, whose values are not followed."""
    scopes = program.scopes
    binders = (one for name in nodes_of(ast.Name, *path) for one in scopes.binders_of(name))
    holders = (one for binder in binders for one in scopes.above(binder))
    return any(isinstance(holder, ast.FunctionDef) for holder in holders)


def _makes_another_folder_at_each_import(program: Program) -> bool:
    """Whether it makes one such as a run folder that is named after the time."""
    for call in nodes_of(ast.Call, *program.import_code):
        if last_name(call.func) in ("mkdir", "makedirs"):
            path: list[ast.AST] = [*call.args[:1]]
            if isinstance(call.func, ast.Attribute):  # It may be a Path's method.
                path.append(call.func.value)
            is_anchored = "__file__" in names_loaded(*program.with_what_it_uses(path))
            if names_loaded(*program.trees) & {"chdir", "hydra"} and not is_anchored:
                return True
            if _has_a_local_variable(path, program) or not is_repeatable(path, program):
                return True
    return False


def _may_change_a_file(call: ast.Call) -> bool:
    """Whether it opens or replaces a file, and may do harm if repeated."""
    name = last_name(call.func)
    if name == "basicConfig":
        return any(keyword.arg == "filename" for keyword in call.keywords)
    if name in ("open", "File"):
        modes = [*call.args[1:2], *(one.value for one in call.keywords if one.arg == "mode")]
        constants = (one for one in arguments_of(call) if isinstance(one, ast.Constant))
        adds = any(_ADDING_MODE.fullmatch(str(constant.value)) for constant in constants)
        return adds or not all(isinstance(mode, ast.Constant) for mode in modes)
    return name == "replace" and len(call.args) == 1  # A string's takes two.


def _changes_files_at_import(program: Program) -> bool:
    """Whether importing the files, or ending after that, may write or remove a file."""
    code = program.import_code
    values = [value for table in nodes_of(ast.Dict, *code) for value in table.values]
    constants = nodes_of(ast.Constant, *nodes_of((ast.Call, ast.arguments), *code))
    constants += [value for value in values if isinstance(value, ast.Constant)]
    if any(map(_may_change_a_file, nodes_of(ast.Call, *code))):
        return True
    opens_to_write = any(constant.value in _EMPTYING_MODES for constant in constants)
    if opens_to_write or any(map(_WRITING.search, names_called(*code))):
        return True
    return bool(names_loaded(*code) & _CHANGING_FILES)


def _line_seen_writing(lines: Iterable[tuple[str, int]], program: Program) -> str | None:
    """The first of the top-level lines that changed a file in the check, and has no main guard."""
    for file, line in lines:
        tree = program.files.get(Path(file).resolve())
        if tree and not any(is_main_guard(one) and spans_line(one, line) for one in tree.body):
            return f"{Path(file).name}:{line}"
    return None


def what_importing_again_may_change(
    program: Program, lines_seen_writing: Iterable[tuple[str, int]]
) -> str:
    """A sentence on what a spawned worker does once more as it imports the files, or else ""."""
    again = "Each spawned worker imports your files again"
    if line := _line_seen_writing(lines_seen_writing, program):
        return f"{again}, and {line} may change files."
    if _changes_files_at_import(program) or _makes_another_folder_at_each_import(program):
        return f"{again}, and their top level may change files."
    callees = [call.func for call in nodes_of(ast.Call, *program.import_code)]
    callees += [one for one in program.import_code if isinstance(one, ast.expr)]  # Decorators.
    if function := first_unknown(FOR_IMPORTS, callees, program.scopes):
        return f"{again}, and so calls {function}, which is not known to be harmless."
    return ""
