"""Finding the line of the user's source that made an object."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from loaderdoctor.model.code import Frame
from loaderdoctor.model.secrets import redact
from loaderdoctor.objects.frames import frame_at
from loaderdoctor.objects.ownership import is_user_class, is_user_file


class Assignment(NamedTuple):
    line: Frame
    expression: str | None
    """The right-hand side, if it makes something."""
    local_names: tuple[str, ...]


@functools.lru_cache(maxsize=64)
def syntax_of(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, int]]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                    yield name, node.value, node.lineno


def _best(found: list[tuple[ast.expr, Frame, tuple[str, ...]]]) -> Assignment | None:
    """The first assignment of something other than a placeholder such as None."""
    if not found:
        return None
    value, line, variables = min(found, key=lambda one: isinstance(one[0], ast.Constant))
    nodes = list(ast.walk(value))
    names = (node.id for node in nodes if isinstance(node, ast.Name) and node.id in variables)
    makes = any(isinstance(node, ast.Call) for node in nodes)
    return Assignment(
        line, redact(ast.unparse(value)) if makes else None, tuple(dict.fromkeys(names))
    )


def _methods(cls: type) -> Iterator[CodeType]:
    for base in filter(is_user_class, cls.__mro__):
        for member in vars(base).values():
            function = member.fget if type(member) is property else member
            if type(function) is FunctionType:
                yield inspect.unwrap(function).__code__


def attribute_assignment(cls: type, name: str) -> Assignment | None:
    found = []
    for code in _methods(cls):
        last_line = max(line or 0 for *_, line in code.co_lines())
        for target, value, line in _assignments(syntax_of(code.co_filename)):
            inside = code.co_firstlineno <= line <= last_line
            if inside and isinstance(target, ast.Attribute) and target.attr == name:
                frame = frame_at(code.co_filename, line, code.co_name)
                found.append((value, frame, code.co_varnames[1:] + code.co_cellvars))
    return _best(found)


def global_assignment(module: Any, name: str) -> Assignment | None:
    file = vars(module).get("__file__") or ""
    return _best(
        [
            (value, frame_at(file, line, "<module>"), ())
            for target, value, line in _assignments(syntax_of(file))
            if name in (getattr(target, "id", None), getattr(target, "attr", None))
        ]
    )


def definition(obj: Any) -> Frame | None:
    """Where one of the user's functions or classes is defined."""
    if type(obj) is FunctionType:
        file, line = obj.__code__.co_filename, obj.__code__.co_firstlineno
        return frame_at(file, line, obj.__name__) if is_user_file(file) else None
    if not is_user_class(obj):
        return None
    files = [getattr(inspect.getmodule(obj), "__file__", "")]
    for file in [code.co_filename for code in _methods(obj)][:1] + files:
        for node in ast.walk(syntax_of(file or "")):
            if isinstance(node, ast.ClassDef) and node.name == obj.__name__:
                return frame_at(file, node.lineno, obj.__name__)
    return None
