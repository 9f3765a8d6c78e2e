"""Follows values through variables and parameters, by their bare names.

It runs in the supervisor.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    arguments_of,
    last_name,
    local_names,
    method_names,
    names_loaded,
    nodes_of,
    spans_line,
)

LOADERS_FUNCTIONS = {"collate_fn", "worker_init_fn"}
_DATASET_METHODS = {"__getitem__", "__getitems__", "__iter__"}
_KEEPING_THEIR_ARGUMENTS = {"partial", "dict", "Namespace", "SimpleNamespace", "Compose", "Lambda"}
GIVING_A_SCALAR = {"bool", "int", "float", "str", "len", "item"}
_KEEPING_A_SCALAR = {"min", "max", "abs", "round", "pow", "cos", "exp", "sqrt", "ceil", "floor"}
_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare)
_COUNTERS = ("epoch", "epochs", "step")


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
        parameters = [one.arg for one in function.args.args if one.arg != "self"]
        for call, _tree in program.calls_by_name[name]:
            yield from zip(parameters, call.args, strict=False)


def attributes_given(variables: set[str], program: Program) -> set[str]:
    """The attributes in which the code keeps one of the variables."""
    return {
        target.attr
        for tree in program.trees
        for target, value, _ in assignments(tree)
        if isinstance(target, ast.Attribute) and getattr(value, "id", None) in variables
    }


def dataset_classes(program: Program) -> list[ast.ClassDef]:
    """The classes that read samples, or derive from a dataset."""
    return [
        cls
        for cls in program.classes
        if method_names(cls) & _DATASET_METHODS
        or any("Dataset" in base for base in names_loaded(*cls.bases))
    ]


def datasets_of_libraries(program: Program) -> set[str]:
    """The names of those that the code makes, such as TensorDataset, but for mere wrappers."""
    names = {name for name in program.calls_by_name if name.endswith(("Dataset", "ImageFolder"))}
    return names - program.class_names - {"ConcatDataset", "ChainDataset"}


class _Use(NamedTuple):
    """An expression, and the file that it is in."""

    value: ast.expr
    tree: ast.Module


def _given_as(parameter: str, function: ast.FunctionDef, program: Program) -> Iterator[_Use]:
    """What calls pass for the parameter, but in files with another function of the same name."""
    positional = [one.arg for one in function.args.args if one.arg != "self"]
    for call, tree in program.calls_by_name[function.name]:
        namesakes = [one for one in nodes_of(ast.FunctionDef, tree) if one.name == function.name]
        if namesakes and function not in namesakes:
            continue
        given = dict(zip(positional, call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        if parameter in given:
            yield _Use(given[parameter], tree)


def _sources_of(variable: ast.Name, tree: ast.Module, program: Program) -> Iterator[_Use]:
    """The values that its file gives a variable, and the arguments for it if it is a parameter."""
    yield from (_Use(value, tree) for value in program.values_by_variable[tree, variable.id])
    for function in nodes_of(ast.FunctionDef, tree):
        if spans_line(function, variable.lineno):
            yield from _given_as(variable.id, function, program)


def _results_of(call: ast.Call, program: Program) -> Iterator[_Use]:
    """What the functions of that name return, apart from methods."""
    for tree in program.trees:
        for function in tree.body:
            if isinstance(function, ast.FunctionDef) and function.name == last_name(call.func):
                results = (statement.value for statement in nodes_of(ast.Return, function))
                yield from (_Use(result, tree) for result in results if result)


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
    if isinstance(value, ast.Subscript):
        return [value.value]
    return members_or_choices(value) or []


def with_sources(values: list[ast.expr], program: Program) -> list[ast.expr]:
    """The values, with all that each variable, container and function may give, and so on."""
    wanted = set(values)
    uses = [
        _Use(node, tree)
        for tree in program.trees
        for node in nodes_of(ast.expr, tree)
        if node in wanted
    ]
    known = set(uses)
    for value, tree in uses:  # The list grows as it is read.
        sources = [_Use(part, tree) for part in _parts_kept(value)]
        if isinstance(value, ast.Name):
            sources += _sources_of(value, tree, program)
        if isinstance(value, ast.Call):
            sources += _results_of(value, program)
        uses += [use for use in dict.fromkeys(sources) if use not in known]
        known.update(sources)
    return [value for value, _ in uses]


def given_to_datasets(program: Program) -> list[ast.expr]:
    """The arguments with which a dataset is made, with their sources."""
    names = {cls.name for cls in dataset_classes(program)} | datasets_of_libraries(program)
    calls = [call for call in nodes_of(ast.Call, *program.trees) if last_name(call.func) in names]
    return with_sources([argument for call in calls for argument in arguments_of(call)], program)


def _is_a_counter(value: ast.expr) -> bool:
    """Whether it is named like one. A library's loop may set it, where no source shows how."""
    return isinstance(value, (ast.Name, ast.Attribute)) and last_name(value).endswith(_COUNTERS)


def _is_scalar_variable(variable: ast.Name, program: Program, followed: frozenset[str]) -> bool:
    tree = program.tree_of(variable)
    loops = [one for one in nodes_of(ast.For, tree) if variable.id in local_names(one.target)]
    if not all(ast.unparse(loop.iter).startswith("range(") for loop in loops):
        return False
    sources = [use.value for use in _sources_of(variable, tree, program)]
    followed |= {variable.id}
    return bool(loops or sources) and all(is_scalar(one, program, followed) for one in sources)


def is_scalar(value: ast.expr, program: Program, followed: frozenset[str] = frozenset()) -> bool:
    """Whether the value is known to be a number, a string, a bool or None.

    `followed` are the variables whose values are being judged already.
    """
    if isinstance(value, (ast.Constant, ast.JoinedStr)) or _is_a_counter(value):
        return True
    if isinstance(value, ast.Name):
        return value.id in followed or _is_scalar_variable(value, program, followed)
    called = last_name(value.func) if isinstance(value, ast.Call) else ""
    if called in GIVING_A_SCALAR:
        return True
    if isinstance(value, ast.Call) and called in _KEEPING_A_SCALAR:
        parts = value.args
    elif isinstance(value, ast.IfExp):
        parts = [value.body, value.orelse]
    elif isinstance(value, _OPERATIONS):
        parts = [part for part in ast.iter_child_nodes(value) if isinstance(part, ast.expr)]
    else:
        return False
    return bool(parts) and all(is_scalar(part, program, followed) for part in parts)
