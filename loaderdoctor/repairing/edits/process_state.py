"""What workers ask of their process, such as a hash or the identity of an object.

A forked worker gets the main process's answer, and a spawned one its own. It runs in the
supervisor.
"""

import ast
import re

from loaderdoctor.repairing.edits.flow import dataset_classes, given_to_datasets
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    last_name,
    names_called,
    names_in,
    names_loaded,
    nodes_of,
)

_ABOUT_BYTE_ORDER = {"byteswap", "newbyteorder", "byteorder", "isnative"}
_GIVING_COLUMNS = re.compile("unique|value_counts|read_(csv|table|excel|parquet|json|feather|sql)")
_FINDING_BY_IDENTITY = {
    *("get", "setdefault", "pop", "count", "index", "remove"),
    *("set", "frozenset", "fromkeys", "groupby", "mode", "multimode"),
}


def _is_sent_by_name(value: ast.expr, program: Program) -> bool:
    """Whether it is None, a bool, a class, a member of an Enum or one of torch's dtypes."""
    if isinstance(value, ast.Constant):
        return value.value is None or isinstance(value.value, (bool, type(...)))
    if paths := program.scopes.library_paths(value):
        return all(path.startswith("torch.") for path in paths)
    if isinstance(value, ast.Attribute):
        return last_name(value.value) in {enum.name for enum in program.enums}
    binders = program.scopes.binders_of(value) if isinstance(value, ast.Name) else [value]
    return all(isinstance(binder, (ast.ClassDef, ast.alias)) for binder in binders)


def _value_known_by_identity(program: Program) -> str | None:
    """What workers compare with `is`, if a pickle may bring another object for it."""
    for comparison in nodes_of(ast.Compare, *program.worker_code):
        for operator, other in zip(comparison.ops, comparison.comparators, strict=True):
            if isinstance(operator, (ast.Is, ast.IsNot)) and not _is_sent_by_name(other, program):
                return ast.unparse(other)
    return None


def _finds_by_identity(program: Program) -> bool:
    """Whether workers look for a value in a way that hides a miss, or tell values apart."""
    code = program.worker_code
    comparisons = nodes_of(ast.Compare, *code)
    sought = [one.left for one in comparisons if isinstance(one.ops[0], (ast.In, ast.NotIn))]
    for one in comparisons:  # Two rows are equal if they have the very same NaN.
        sides = [one.left, *one.comparators]
        are_values = not any(isinstance(side, ast.Constant) for side in sides)
        if isinstance(one.ops[0], (ast.Eq, ast.NotEq)) and are_values:
            sought.append(one.left)
    for call in nodes_of(ast.Call, *code):
        if last_name(call.func) in _FINDING_BY_IDENTITY:
            sought += call.args[:1]
    has_default = names_called(*program.trees) & {"Counter", "defaultdict"}
    return bool(has_default or nodes_of((ast.SetComp, ast.DictComp), *code)) or not all(
        isinstance(value, (ast.Constant, ast.JoinedStr)) for value in sought
    )


def _may_look_up_nan(program: Program) -> bool:
    """Whether workers have a container with NaN, in which only that very object is found.

    One that is made from a table's column has one if another file has a gap.
    """
    reads_a_table = any(map(_GIVING_COLUMNS.fullmatch, names_called(*program.trees)))
    if reads_a_table and _finds_by_identity(program):
        return True
    given = given_to_datasets(program)
    code = [*program.worker_code, *dataset_classes(program), *given]
    containers = nodes_of((ast.Tuple, ast.List, ast.Set, ast.Dict), *code)
    members = (member for container in containers for member in ast.iter_child_nodes(container))
    return any(last_name(member) == "nan" for member in members)


def _asks_for_its_module(program: Program) -> bool:
    """Whether code that a worker runs may depend on the script's name, other than for a logger."""
    if "__module__" in program.read_by_workers:
        return True
    for use in nodes_of(ast.Name, *program.worker_code, *program.import_code):
        if use.id == "__name__":
            parent = program.scopes.parents[use]
            is_for_a_logger = "logger" in last_name(getattr(parent, "func", use)).lower()
            if not (is_for_a_logger or ast.unparse(parent) == "sys.modules[__name__]"):
                return True
    return False


def what_a_new_process_may_answer(program: Program) -> str:
    """A sentence on something that a spawned worker gets another answer to, or else ""."""
    not_for_dicts = [one for one in program.worker_code if getattr(one, "name", "") != "__hash__"]
    called = names_called(*not_for_dicts) | (names_in(not_for_dicts) - program.variables)
    called |= program.outside_functions_handed_on
    if "hash" in called:
        return "Each spawned worker has another `hash` of a string than the main process."
    if "id" in called:
        return "In a spawned worker, each object has another `id` than in the main process."
    if names_loaded(*program.worker_code) & _ABOUT_BYTE_ORDER:
        return "A spawned worker gets each array in this machine's byte order."
    if compared := _value_known_by_identity(program):
        return f"In a spawned worker, `is {compared}` is false for a value that was sent to it."
    if _asks_for_its_module(program):
        return "In a spawned worker, the script's name is `__mp_main__` and not `__main__`."
    if _may_look_up_nan(program):
        return "A spawned worker will not find a NaN that was sent to it in a list or a dict."
    return ""
