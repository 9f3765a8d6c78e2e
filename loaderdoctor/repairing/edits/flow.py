"""Follows values through variables and parameters, by their bare names.

It runs in the supervisor.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.program import Program, arguments_of, names_loaded
from loaderdoctor.repairing.syntax import last_name, nodes_of, spans_line

_DATASET_METHODS = {"__getitem__", "__getitems__", "__iter__"}
_KEEPING_THEIR_ARGUMENTS = {"partial", "dict", "Namespace", "SimpleNamespace", "Compose", "Lambda"}


def values_by_name(program: Program) -> Iterator[tuple[str, ast.expr]]:
    """Each variable, attribute and parameter, with each value that the code gives it."""
    for tree in program.trees:
        for target, value, _ in assignments(tree):
            yield last_name(target.value if isinstance(target, ast.Subscript) else target), value
    callees = [(function.name, function) for function in program.functions]
    for cls in program.classes:
        methods = nodes_of(ast.FunctionDef, cls)
        callees += [(cls.name, method) for method in methods if method.name == "__init__"]
    for call in nodes_of(ast.Call, *program.trees):
        yield from ((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg)
        for name, function in callees:
            if name == last_name(call.func):
                parameters = [one.arg for one in function.args.args if one.arg != "self"]
                yield from zip(parameters, call.args, strict=False)


def dataset_classes(program: Program) -> list[ast.ClassDef]:
    """The classes that read samples, or derive from a dataset."""
    return [
        cls
        for cls in program.classes
        if any(method.name in _DATASET_METHODS for method in nodes_of(ast.FunctionDef, cls))
        or any("Dataset" in base for base in names_loaded(*cls.bases))
    ]


class _Use(NamedTuple):
    """An expression, and the file that it is in."""

    value: ast.expr
    tree: ast.Module


def _given_as(parameter: str, function: ast.FunctionDef, program: Program) -> Iterator[_Use]:
    """What calls pass for the parameter, but in files with another function of the same name."""
    positional = [one.arg for one in function.args.args if one.arg != "self"]
    for tree in program.trees:
        namesakes = [one for one in nodes_of(ast.FunctionDef, tree) if one.name == function.name]
        if namesakes and function not in namesakes:
            continue
        for call in nodes_of(ast.Call, tree):
            if last_name(call.func) == function.name:
                given = dict(zip(positional, call.args, strict=False))
                given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
                if parameter in given:
                    yield _Use(given[parameter], tree)


def _sources_of(variable: ast.Name, tree: ast.Module, program: Program) -> Iterator[_Use]:
    """The values that its file gives a variable, and the arguments for it if it is a parameter."""
    for target, value, _ in assignments(tree):
        if isinstance(target, ast.Name) and target.id == variable.id:
            yield _Use(value, tree)
    for function in nodes_of(ast.FunctionDef, tree):
        if spans_line(function, variable.lineno):
            yield from _given_as(variable.id, function, program)


def members_or_choices(value: ast.expr) -> list[ast.expr] | None:
    """The members of a literal container, or both sides of a conditional. None for other code."""
    if isinstance(value, ast.IfExp):
        return [value.body, value.orelse]
    if isinstance(value, (ast.List, ast.Tuple)):
        return value.elts
    if isinstance(value, ast.Dict):
        return value.values
    return None


def _parts_kept(value: ast.expr) -> list[ast.expr]:
    """The expressions whose values this one may be, or may hold."""
    if isinstance(value, ast.Call) and last_name(value.func) in _KEEPING_THEIR_ARGUMENTS:
        return arguments_of(value)
    return members_or_choices(value) or []


def with_sources(values: list[ast.expr], program: Program) -> list[ast.expr]:
    """The values, with those that each variable may have and each container may hold, and so on."""
    wanted = set(values)
    uses = [
        _Use(node, tree)
        for tree in program.trees
        for node in nodes_of(ast.expr, tree)
        if node in wanted
    ]
    for value, tree in uses:  # The list grows as it is read.
        if isinstance(value, ast.Name):
            uses += [use for use in _sources_of(value, tree, program) if use not in uses]
        uses += [_Use(part, tree) for part in _parts_kept(value) if _Use(part, tree) not in uses]
    return [value for value, _ in uses]


def given_to_datasets(program: Program) -> list[ast.expr]:
    """The arguments with which a dataset is made, with their sources."""
    names = {cls.name for cls in dataset_classes(program)}
    calls = [call for call in nodes_of(ast.Call, *program.trees) if last_name(call.func) in names]
    return with_sources([argument for call in calls for argument in arguments_of(call)], program)
