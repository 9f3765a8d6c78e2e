"""Finds the line of the user's source that made an object. Any process may use it."""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeGuard

from loaderdoctor.model.code import Frame
from loaderdoctor.objects.frames import frame_at
from loaderdoctor.objects.ownership import file_of_module, is_user_class, is_user_file, user_modules


class Assignment(NamedTuple):
    """A statement of the user's that sets an attribute or a global."""

    line: Frame
    value: ast.expr
    """The right-hand side."""
    statement: ast.stmt
    code: CodeType | None = None
    """The method that it is in."""


@functools.lru_cache(maxsize=64)
def syntax_of(file: str) -> ast.Module:
    """The file's syntax tree, which is empty if the file cannot be read or parsed."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each single target of an assignment with its value, as in `a, b = 1, 2`.

    Where the two sides do not pair up, each target gets the whole right-hand side.
    """
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield target, value
        return
    values = getattr(value, "elts", [])
    paired = values if len(values) == len(target.elts) else repeat(value)
    for element, its_value in zip(target.elts, paired, strict=False):
        yield from _pairs(element, its_value)


def assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, ast.stmt]]:
    """Yield each target that is assigned anywhere in the tree, with its value and statement."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            left_sides = node.targets if isinstance(node, ast.Assign) else [node.target]
            for left_side in left_sides:
                for target, value in _pairs(left_side, node.value):
                    yield target, value, node


def first_real(found: list[Assignment]) -> Frame | None:
    """The line of the first assignment that is no placeholder such as None, or else the first."""
    for assignment in found:
        if not isinstance(assignment.value, ast.Constant):
            return assignment.line
    return found[0].line if found else None


def _is_empty(value: ast.expr) -> bool:
    """Whether the expression is None or an empty dict."""
    return ast.unparse(value) in ("None", "{}", "dict()", "OrderedDict()")


def _last_line(code: CodeType) -> int:
    return max(line or 0 for *_, line in code.co_lines())


def is_filled_on_use(found: list[Assignment]) -> bool:
    """Whether __init__ only sets an attribute to None or an empty dict, and then leaves it."""
    in_init = [
        assignment
        for assignment in found
        if assignment.code and assignment.code.co_name == "__init__"
    ]
    if len(in_init) != 1:
        return False
    _, value, statement, code = in_init[0]
    if not _is_empty(value) or code is None:
        return False
    rest_of_init = linecache.getlines(code.co_filename)[statement.lineno : _last_line(code)]
    target = ast.unparse(statement).partition(" =")[0].partition(":")[0]
    # A later mention of the attribute, or a call of any method, may fill it.
    return not re.search(rf"{re.escape(target)}\b|self\.\w+\(", "".join(rest_of_init))


def _methods(cls: type) -> Iterator[CodeType]:
    """Yield the code of each method and property that the user wrote for a class or its bases."""
    for base in filter(is_user_class, cls.__mro__):
        for member in vars(base).values():
            function = member.fget if type(member) is property else member
            if type(function) is FunctionType:
                yield inspect.unwrap(function).__code__


def attribute_assignments(cls: type, name: str) -> list[Assignment]:
    """The statements in the class's methods that set an attribute of that name."""
    found = []
    for code in _methods(cls):
        last_line = _last_line(code)
        for target, value, statement in assignments(syntax_of(code.co_filename)):
            inside = code.co_firstlineno <= statement.lineno <= last_line
            if inside and isinstance(target, ast.Attribute) and target.attr == name:
                frame = frame_at(code.co_filename, statement.lineno, code.co_name)
                found.append(Assignment(frame, value, statement, code))
    return found


def global_assignments(module: Any, name: str) -> list[Assignment]:
    """The statements in the module's file that set a variable or attribute of that name."""
    file = vars(module).get("__file__") or ""
    return [
        Assignment(frame_at(file, statement.lineno, "<module>"), value, statement)
        for target, value, statement in assignments(syntax_of(file))
        if name in (getattr(target, "id", None), getattr(target, "attr", None))
    ]


def only_assignment_to(holder: str, edge: str) -> Frame | None:
    """The one line of the user's that sets a member, such as `args.run = ...`.

    Placeholders such as None do not count. If several lines may have done it, there is none.
    """
    wanted = re.compile(rf"(?:.*\.)?{re.escape(holder + edge)}")
    lines = set()
    for name in user_modules():
        file = file_of_module(name)
        for target, value, statement in assignments(syntax_of(file)):
            if wanted.fullmatch(ast.unparse(target)) and not isinstance(value, ast.Constant):
                lines.add(frame_at(file, statement.lineno, "<module>"))
    return lines.pop() if len(lines) == 1 else None


def definition(obj: Any) -> Frame | None:
    """Where one of the user's functions or classes is defined."""
    if type(obj) is FunctionType:
        file, line = obj.__code__.co_filename, obj.__code__.co_firstlineno
        return frame_at(file, line, obj.__name__) if is_user_file(file) else None
    if not is_user_class(obj):
        return None
    files = [getattr(inspect.getmodule(obj), "__file__", "")]
    if methods := list(_methods(obj)):
        files.insert(0, methods[0].co_filename)
    for file in files:
        for node in ast.walk(syntax_of(file or "")):
            if isinstance(node, ast.ClassDef) and node.name == obj.__name__:
                return frame_at(file, node.lineno, obj.__name__)
    return None


def method_definition(obj: object, name: str) -> Frame | None:
    """The line that defines the object's method, if that is the user's."""
    method = next((vars(cls)[name] for cls in type(obj).__mro__ if name in vars(cls)), None)
    return definition(method) if type(method) is FunctionType else None


def is_main_guard(statement: ast.stmt) -> TypeGuard[ast.If]:
    """Whether it is `if __name__ == "__main__":`, or another `if` that tests `__name__`."""
    if not isinstance(statement, ast.If):
        return False
    names = (node.id for node in ast.walk(statement.test) if isinstance(node, ast.Name))
    return "__name__" in names
