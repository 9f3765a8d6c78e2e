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


def _looks_up_in_a_field(program: Program) -> bool:
    """Whether workers ask an attribute for a value with `get` or `in`, which hide a miss."""
    holders = [
        use.value for use in nodes_of(ast.Attribute, *program.worker_code) if use.attr == "get"
    ]
    for comparison in nodes_of(ast.Compare, *program.worker_code):
        if isinstance(comparison.ops[0], (ast.In, ast.NotIn)):
            holders.append(comparison.comparators[0])
    return any(ast.unparse(holder).startswith("self.") for holder in holders)


def _may_look_up_nan(program: Program) -> bool:
    """Whether workers have a container with NaN, in which only that very object is found.

    One that is made from a table's column has one if another file has a gap.
    """
    given = given_to_datasets(program)
    makers = names_called(*dataset_classes(program), *given)
    asks = "get" in names_called(*program.worker_code) or nodes_of(ast.In, *program.worker_code)
    if "unique" in makers and asks:
        return True
    hides_a_miss = makers & {"Counter", "defaultdict"} or _looks_up_in_a_field(program)
    if any(map(_GIVING_COLUMNS.fullmatch, makers)) and hides_a_miss:
        return True
    code = [*program.worker_code, *dataset_classes(program), *given]
    containers = nodes_of((ast.Tuple, ast.List, ast.Set, ast.Dict), *code)
    members = (member for container in containers for member in ast.iter_child_nodes(container))
    return any(last_name(member) == "nan" for member in members)


def what_a_new_process_may_answer(program: Program) -> str:
    """A sentence on something that a spawned worker gets another answer to, or else ""."""
    not_for_dicts = [one for one in program.worker_code if getattr(one, "name", "") != "__hash__"]
    called = names_called(*not_for_dicts) | (names_in(not_for_dicts) - program.variables)
    if "hash" in called:
        return "Each spawned worker has another `hash` of a string than the main process."
    if "id" in called:
        return "In a spawned worker, each object has another `id` than in the main process."
    if names_loaded(*program.worker_code) & _ABOUT_BYTE_ORDER:
        return "A spawned worker gets each array in this machine's byte order."
    if compared := _value_known_by_identity(program):
        return f"In a spawned worker, `is {compared}` is false for a value that was sent to it."
    if _may_look_up_nan(program):
        return "A spawned worker will not find a NaN that was sent to it in a list or a dict."
    return ""
