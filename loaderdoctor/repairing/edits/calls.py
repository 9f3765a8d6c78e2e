"""Matches a call's arguments with a function's parameters. It runs in the supervisor."""

import ast
from collections.abc import Iterator

from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import last_name, nodes_of


def arguments_for(
    parameter: ast.arg, function: ast.FunctionDef, call: ast.Call
) -> Iterator[ast.expr]:
    """What the call may pass for the parameter."""
    parameters = function.args
    positional = [*parameters.posonlyargs, *parameters.args]
    positional = [one for one in positional if one.arg not in ("self", "cls")]
    given = call.args
    if last_name(call.func) == "__init__" and given and last_name(given[0]) == "self":
        given = given[1:]
    if parameter is parameters.vararg or any(isinstance(one, ast.Starred) for one in given):
        yield from given
    elif parameter in positional:
        position = positional.index(parameter)
        yield from given[position : position + 1]
    for keyword in call.keywords:
        if keyword.arg in (parameter.arg, None) or parameter is parameters.kwarg:
            yield keyword.value


def defaults_of(function: ast.FunctionDef) -> dict[ast.arg, ast.expr]:
    parameters = function.args
    positional = reversed([*parameters.posonlyargs, *parameters.args])
    pairs = [
        *zip(positional, reversed(parameters.defaults), strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    return {parameter: default for parameter, default in pairs if default}


def is_called(value: ast.AST, program: Program) -> bool:
    return getattr(program.scopes.parents[value], "func", None) is value


def call_around(value: ast.expr, program: Program) -> ast.Call | None:
    """The call of which the value is the function, or an argument."""
    call = program.scopes.parents[value]
    if isinstance(call, ast.keyword):
        call = program.scopes.parents[call]
    return call if isinstance(call, ast.Call) else None


def calls_of(function: ast.FunctionDef, program: Program) -> list[ast.Call]:
    """By its bare name. Those of a constructor name a class of its family, or lie in one."""
    calls = program.calls_by_name
    cls = program.scopes.class_around(function)
    if not cls or function.name != "__init__":
        return [call for call, _ in calls[function.name]]
    family = program.family_of(cls)
    inside = [call for name in ("__init__", "cls") for call, _ in calls[name]]
    named = [call for member in family for call, _ in calls[member.name]]
    return named + [call for call in inside if program.scopes.class_around(call) in family]


def parameters_given(value: ast.expr, call: ast.Call, program: Program) -> Iterator[ast.arg]:
    """Those of the user's functions that may get this argument of the call."""
    for function in program.functions:
        if function.name == last_name(call.func):
            for parameter in nodes_of(ast.arg, function.args):
                if value in arguments_for(parameter, function, call):
                    yield parameter
