"""The sets whose order may decide a sample. A spawned worker builds each one anew.

It runs in the supervisor.
"""

import ast
from collections.abc import Iterator
from typing import TypeGuard

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.flow import dataset_classes, values_by_name
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.edits.unseen_objects import KNOWN_LIBRARIES
from loaderdoctor.repairing.syntax import last_name, nodes_of

_MAKING_A_SET = ("set", "frozenset", "union", "intersection", "difference")
_ADDING = ("append", "insert", "setdefault")
_INDEXERS = ("loc", "iloc", "at", "iat")
_VIEWS = ("keys", "items")
_IGNORING_THE_ORDER = {
    *("len", "sorted", "min", "max", "any", "all", "bool", "isinstance", "print"),
    *("issubset", "issuperset", "isdisjoint", *_MAKING_A_SET),
}
"""With a `key`, the order still decides a tie."""


def _called_name(node: ast.AST) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def _is_a_set(node: ast.AST, known: set[str]) -> bool:
    """Whether the expression may give a set. `known` are the names that hold or return any."""
    if isinstance(node, ast.BinOp):
        sides = node.left, node.right
        return any(_called_name(side) == "keys" or _is_a_set(side, known) for side in sides)
    if isinstance(node, ast.Attribute) and node.attr in _INDEXERS:
        return _is_a_set(node.value, known)
    if isinstance(node, (ast.Name, ast.Attribute)):
        return last_name(node) in known
    if isinstance(node, ast.IfExp):
        return _is_a_set(node.body, known) or _is_a_set(node.orelse, known)
    if isinstance(node, ast.BoolOp):
        return any(_is_a_set(choice, known) for choice in node.values)
    if isinstance(node, ast.Subscript):
        return _is_a_set(node.value, known)
    method = node.func if isinstance(node, ast.Call) else None
    if isinstance(method, ast.Attribute) and _is_a_set(method.value, known):
        return True  # As with `copy`, or with `get` on a dict of sets.
    called = _called_name(node)
    return isinstance(node, (ast.Set, ast.SetComp)) or called in _MAKING_A_SET or called in known


def _holds_a_set(value: ast.expr, known: set[str]) -> bool:
    """Whether it may be a set, or a dict or a list of them."""
    if isinstance(value, ast.DictComp):
        return _holds_a_set(value.value, known)
    if isinstance(value, ast.ListComp):
        return _holds_a_set(value.elt, known)
    given = (one for call in nodes_of(ast.Call, value) for one in call.args[:1])
    has_set_made = any(ast.unparse(one) == "set" for one in given)  # As by defaultdict or apply.
    return has_set_made or _is_a_set(value, known)


def _names_of_sets(program: Program, seen: set[str]) -> set[str]:
    values = [(name, value) for name, value in values_by_name(program) if name]
    for function in program.functions:
        results = (statement.value for statement in nodes_of(ast.Return, function))
        values += [(function.name, result) for result in results if result]
    for call in nodes_of(ast.Call, *program.trees):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _ADDING:
            values += [(last_name(call.func.value), added) for added in call.args]
    known = set(seen)
    while found := {name for name, value in values if _holds_a_set(value, known)} - known:
        known |= found
    return known


def _unpacks(node: ast.AST) -> TypeGuard[ast.Assign]:
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], (ast.Tuple, ast.List))


def _gone_through(code: ast.AST) -> Iterator[ast.expr]:
    """The expressions whose members the code may take in their order."""
    for node in ast.walk(code):
        if isinstance(node, (ast.For, ast.comprehension)):
            yield node.iter
        elif isinstance(node, (ast.Starred, ast.FormattedValue, ast.YieldFrom)) or _unpacks(node):
            yield node.value
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            yield node.right
        elif isinstance(node, ast.Call):
            if node.keywords or _called_name(node) not in _IGNORING_THE_ORDER:
                yield from node.args
            if isinstance(node.func, ast.Attribute) and node.func.attr == "pop":
                yield node.func.value


def _comes_from(value: ast.expr, makers: set[str]) -> bool:
    """Whether one of the names leads to the value, through members and methods."""
    while isinstance(value, (ast.Call, ast.Attribute)):
        value = value.func if isinstance(value, ast.Call) else value.value
        if isinstance(value, (ast.Name, ast.Attribute)) and last_name(value) in makers:
            return True
    return False


def _result_of_an_unknown_library(program: Program) -> str | None:
    """The code of what such a library, or a dataset's object of it, gives workers to go through."""
    makers = program.names_from_libraries_but(KNOWN_LIBRARIES)
    in_datasets = (one for cls in dataset_classes(program) for one in assignments(cls))
    values = [(last_name(target), value) for target, value, _ in in_datasets]
    while found := {name for name, value in values if _comes_from(value, makers)} - makers:
        makers |= found
    sequences = [one.iter for one in nodes_of((ast.For, ast.comprehension), *program.worker_code)]
    for call in nodes_of(ast.Call, *program.worker_code):
        if _called_name(call) in ("list", "tuple", "iter", "enumerate"):
            sequences += call.args[:1]
    return next((ast.unparse(one) for one in sequences if _comes_from(one, makers)), None)


def _made_from_a_view(program: Program) -> str | None:
    """The code of an operation on a dict's keys or items that are kept, which gives a set."""
    views = {name for name, value in values_by_name(program) if _called_name(value) in _VIEWS}
    for operation in nodes_of(ast.BinOp, *program.worker_code):
        if views & {last_name(operation.left), last_name(operation.right)}:
            return ast.unparse(operation)
    return None


def set_that_workers_go_through(program: Program, seen: set[str]) -> str | None:
    """The code of a set, if workers may depend on the order of its members.

    `seen` are the attributes in which the check found one.
    """
    known = _names_of_sets(program, seen)
    sequences = (sequence for code in program.worker_code for sequence in _gone_through(code))
    sets = (ast.unparse(one) for one in sequences if _is_a_set(one, known))
    return next(sets, None) or _made_from_a_view(program) or _result_of_an_unknown_library(program)
