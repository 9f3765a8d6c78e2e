"""Whether the line that made a handle can simply be run again in each process.

Printed code gets pasted, so any doubt means that there is none.
"""

import ast
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from loaderdoctor.model.secrets import redact
from loaderdoctor.objects.source import Assignment, assignments, syntax_of

_PICKLE_HOOKS = (
    "__getstate__",
    "__reduce__",
    "__reduce_ex__",
    "__setstate__",
    "__slots__",
    "__setattr__",
)
_PURE_CALLS = {"str", "int", "float", "tuple", "join", "Path", "fspath", "format", "expanduser"}
_MAKES_HANDLE = re.compile(r"open|File|connect|cursor|IO$|Temporary|socket|Capture|load$")
_WRITING_MODE = re.compile(r"[bt]?[wxa][-+bt]*(:\w*)?|r[bt]?\+b?")
_WRITING_NAME = re.compile(r"mode|flags|O_(WRONLY|RDWR|CREAT|APPEND|TRUNC)")
_CHANGING = (ast.Expr, ast.AugAssign, ast.Delete)
_KEEPS_A_POSITION = ("open", "socket", "connection")
"""A later line that reads from one of these, such as past a header, would not be repeated."""
_READ_BY_KEY = ("lmdb.open", "tarfile.open")
CLOSING_METHODS = ("__del__", "__exit__", "close")


class Opener(NamedTuple):
    expression: str
    local_names: tuple[str, ...]
    has_os: bool


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _is_repeatable(value: ast.expr) -> bool:
    """One call that makes something, with parts of it perhaps taken, from plain arguments."""
    if isinstance(value, (ast.ListComp, ast.DictComp)):
        element = value.elt if isinstance(value, ast.ListComp) else value.value
        calls = [one for one in ast.walk(value) if isinstance(one, ast.Call)]
        others = set(calls) - set(ast.walk(element))
        return _is_repeatable(element) and all(_called(one) in _PURE_CALLS for one in others)
    chain, node = [], value
    while isinstance(node, (ast.Call, ast.Subscript, ast.Attribute)):
        chain.append(node)
        node = node.func if isinstance(node, ast.Call) else node.value
    calls = [one for one in ast.walk(value) if isinstance(one, ast.Call)]
    if not chain or any(one not in chain and _called(one) not in _PURE_CALLS for one in calls):
        return False
    inside = [
        node for one in calls for part in (*one.args, *one.keywords) for node in ast.walk(part)
    ]
    texts = (node.value for node in inside if isinstance(node, ast.Constant))
    writes = any(type(text) is str and _WRITING_MODE.fullmatch(text) for text in texts)
    names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in inside)
    has_mode = any(map(_WRITING_NAME.search, names))
    return not (writes or has_mode or any("Temporary" in _called(one) for one in calls))


def _readers_seek(classes: Sequence[ast.ClassDef], target: str) -> bool:
    """Whether each method starts with a seek, so that where __init__ left the file is no matter."""
    seeks = []
    for method in (one for cls in classes for one in cls.body if isinstance(one, ast.FunctionDef)):
        lines = method.body
        while lines := [one for one in lines if re.search(rf"{target}\b", ast.unparse(one))]:
            if not isinstance(lines[0], ast.With):
                break
            lines = lines[0].body
        if lines and method.name not in ("__init__", *CLOSING_METHODS):
            call = getattr(lines[0], "value", None)
            seeks.append(
                isinstance(call, ast.Call)
                and ast.unparse(call.func) == f"{target}.seek"
                and len(call.args) + len(call.keywords) == 1
                and f"{target}." not in ast.unparse(call).partition("(")[2]
            )
    return bool(seeks) and all(seeks)


def _is_set_up_later(
    method: ast.AST, made: ast.stmt, value: ast.expr, target: str, readers_seek: bool = False
) -> bool:
    called = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
    any_use_counts = called.endswith(_KEEPS_A_POSITION) and called not in _READ_BY_KEY
    any_use_counts = any_use_counts and not readers_seek
    for statement in ast.walk(method):
        if not isinstance(statement, ast.stmt) or statement in (method, made):
            continue
        if readers_seek and re.match(rf"{target}\.(seek|read|readline)\(", ast.unparse(statement)):
            continue
        # `self.count = len(self.file)` only reads. A call on its own line changes something.
        parts: list[ast.AST] = (
            [statement] if any_use_counts or isinstance(statement, _CHANGING) else []
        )
        # `with self.file:` closes it, but `with self.env.begin():` does not.
        contexts = (item.context_expr for item in getattr(statement, "items", ()))
        parts += [one for one in contexts if not ast.unparse(one).startswith(f"{target}.")]
        parts += getattr(statement, "targets", ())
        nodes = (node for part in parts for node in ast.walk(part))
        if any(
            isinstance(node, (ast.Attribute, ast.Name)) and ast.unparse(node) == target
            for node in nodes
        ):
            return True
    return False


def _unsendable_locals(method: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(method):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.withitem) and node.optional_vars:
            names.add(ast.unparse(node.optional_vars))
    for target, value, _ in assignments(method):
        if isinstance(value, ast.Call) and _MAKES_HANDLE.search(_called(value)):
            names.add(ast.unparse(target))
    return names


def local_names(function: ast.AST) -> list[str]:
    """With a name for each time that it is bound."""
    names = []
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.arg):
            names.append(node.arg)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node is not function:
            names.append(node.name)
    return names


def _with_local_handle_opened(method: ast.FunctionDef, value: ast.expr) -> ast.expr:
    """`file["rows"]` becomes `h5py.File(path)["rows"]`."""
    if not (isinstance(value, ast.Subscript) and isinstance(value.value, ast.Name)):
        return value
    name = value.value.id
    for target, opened, statement in assignments(method):
        is_only = getattr(target, "id", None) == name and local_names(method).count(name) == 1
        if (
            is_only
            and name in _unsendable_locals(method)
            and not _is_set_up_later(method, statement, opened, name)
        ):
            return ast.Subscript(opened, value.slice, ast.Load())
    return value


def repeatable_opener(
    classes: Sequence[ast.ClassDef], method: ast.FunctionDef, statement: ast.stmt, name: str
) -> tuple[str, tuple[str, ...]] | None:
    """For `self.name = ...` in __init__: the expression, and the local variables in it.

    `classes` are those whose methods may use it.
    """
    target = f"self.{name}"
    targets = getattr(statement, "targets", None) or [statement.target]  # type: ignore[attr-defined]
    if (
        method.name != "__init__"
        or statement not in method.body
        or list(map(ast.unparse, targets)) != [target]
    ):
        return None
    value = _with_local_handle_opened(method, statement.value)  # type: ignore[attr-defined]
    seeks = _readers_seek(classes, target)
    if not _is_repeatable(value) or _is_set_up_later(method, statement, value, target, seeks):
        return None
    expression = ast.unparse(value)
    variables = set(local_names(method)) - {"self", *local_names(value)}
    used = [
        node.id for node in ast.walk(value) if isinstance(node, ast.Name) and node.id in variables
    ]
    is_of_a_local = re.split(r"\W", expression)[0] in variables
    if is_of_a_local or _unsendable_locals(method) & set(used) or redact(expression) != expression:
        return None
    return expression, tuple(dict.fromkeys(used))


def pickle_hooks(classes: Sequence[type]) -> tuple[str, ...]:
    own = [one for one in classes if one.__module__ not in ("builtins", "typing", "abc")]
    return tuple(hook for hook in _PICKLE_HOOKS if any(hook in vars(one) for one in own))


def opener_of(cls: type, name: str, found: list[Assignment]) -> Opener | None:
    """The repair makes `name` a property, and gives the class a __getstate__."""
    hooks = set(pickle_hooks(cls.__mro__)) - {"__setstate__"}
    if (
        len(found) != 1
        or hooks
        or not (code := found[0].code)
        or set(code.co_freevars) - {"__class__"}
    ):
        return None
    nodes, statement = list(ast.walk(syntax_of(code.co_filename))), found[0].statement
    names = {one.__name__ for one in cls.__mro__}
    classes = [one for one in nodes if isinstance(one, ast.ClassDef) and one.name in names]
    method = next(
        (one for one in nodes if isinstance(one, ast.FunctionDef) and statement in one.body), None
    )
    if not method or not (opener := repeatable_opener(classes, method, statement, name)):
        return None
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    return Opener(*opener, vars(sys.modules[owner.__module__]).get("os") is sys.modules["os"])
