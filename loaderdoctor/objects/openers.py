"""Whether the line that made a handle can simply be run again in each process.

Printed code gets pasted, so any doubt means that there is none.
"""

import ast
import re
import sys
from typing import NamedTuple

from loaderdoctor.model.secrets import redact
from loaderdoctor.objects.source import Assignment, assignments, syntax_of

_PICKLE_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__", "__slots__", "__setattr__")
_PURE_CALLS = {"str", "int", "float", "tuple", "join", "Path", "fspath", "format", "expanduser"}
_MAKES_HANDLE = re.compile(r"open|File|connect|cursor|IO$|Temporary|socket|Capture|load$")
_WRITING_MODE = re.compile(r"[bt]?[wxa][-+bt]*(:\w*)?|r[bt]?\+b?")
_KEEPS_A_POSITION = ("open", "socket")
"""A later line that reads from one of these, such as past a header, would not be repeated."""


class Opener(NamedTuple):
    expression: str
    local_names: tuple[str, ...]
    has_os: bool


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _is_repeatable(call: ast.Call) -> bool:
    inside = [node for node in ast.walk(call) if node is not call]
    if any(isinstance(node, ast.Call) and _called(node) not in _PURE_CALLS for node in inside):
        return False
    texts = (node.value for node in inside if isinstance(node, ast.Constant))
    writes = any(type(text) is str and _WRITING_MODE.fullmatch(text) for text in texts)
    has_mode = any(isinstance(node, ast.Name) and "mode" in node.id for node in inside)
    return not (writes or has_mode or "Temporary" in _called(call))


def _is_set_up_later(method: ast.AST, made: Assignment, target: str) -> bool:
    assert isinstance(made.value, ast.Call)
    any_use_counts = _called(made.value) in _KEEPS_A_POSITION
    for statement in ast.walk(method):
        if not isinstance(statement, ast.stmt) or statement in (method, made.statement):
            continue
        # `self.count = len(self.file)` only reads. A call on its own line changes something.
        only_reads = isinstance(statement, ast.Assign) and not any_use_counts
        parts = statement.targets if only_reads else [statement]  # type: ignore[attr-defined]
        nodes = (node for part in parts for node in ast.walk(part))
        if any(isinstance(node, ast.Attribute) and ast.unparse(node) == target for node in nodes):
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


def opener_of(cls: type, name: str, found: list[Assignment]) -> Opener | None:
    """The repair makes `name` a property, and gives the class a __getstate__."""
    hooked = (
        hook in vars(base)
        for base in cls.__mro__
        for hook in _PICKLE_HOOKS
        if base.__module__ not in ("builtins", "typing", "abc")
    )
    if len(found) != 1 or any(hooked):
        return None
    made, call, code = found[0], found[0].value, found[0].code
    if not (code and code.co_name == "__init__" and isinstance(call, ast.Call)):
        return None
    target, expression = f"self.{name}", ast.unparse(call)
    methods = (
        one for one in ast.walk(syntax_of(code.co_filename)) if isinstance(one, ast.FunctionDef)
    )
    method = next((one for one in methods if made.statement in one.body), None)
    targets = getattr(made.statement, "targets", None) or [made.statement.target]  # type: ignore[attr-defined]
    if not method or list(map(ast.unparse, targets)) != [target] or not _is_repeatable(call):
        return None
    variables = {*code.co_varnames[1:], *code.co_cellvars, *code.co_freevars} - {"self"}
    used = [
        node.id for node in ast.walk(call) if isinstance(node, ast.Name) and node.id in variables
    ]
    is_local_call = ast.unparse(call.func).partition(".")[0] in variables
    if is_local_call or _unsendable_locals(method) & set(used) or redact(expression) != expression:
        return None
    if _is_set_up_later(method, made, target):
        return None
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    has_os = vars(sys.modules[owner.__module__]).get("os") is sys.modules["os"]
    return Opener(expression, tuple(dict.fromkeys(used)), has_os)
