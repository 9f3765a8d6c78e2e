"""Changing what a class puts into its pickle, and what it makes of that in a worker.

It runs in the supervisor.
"""

import ast
import re
from textwrap import indent
from typing import Any

from loaderdoctor.model.code import Place
from loaderdoctor.model.remedies import (
    AddSetstate,
    GuardGetattr,
    RebuildInWorker,
    SendClassAttribute,
)
from loaderdoctor.repairing.edits.base import Context, Proposals, UserClass, is_on_self, uses_of
from loaderdoctor.repairing.source import NoRepair, statements
from loaderdoctor.repairing.syntax import local_names, names_in, nodes_of
from loaderdoctor.rules.shared.snippets import GETATTR_GUARD

_A_COPY = re.compile(r"\.copy\(|^copy\(|^dict\(|^\{")
_NOT_REPEATABLE = re.compile(
    r"rand|shuffle|permut|choice|sample|time|uuid|temp|open|File|Writer|connect", re.IGNORECASE
)
"""Such a line gives something else when it is run again, or may empty a file."""


def _add_to_getstate(cls: UserClass, place: Place, lines: str) -> None:
    """Add `lines`, which change `state`, to the class's __getstate__. One is made if need be."""
    name = cls.node.name
    defined = {*place.inherited_hooks, *local_names(cls.node)}
    if defined & {"__reduce__", "__reduce_ex__", "__slots__"}:
        raise NoRepair(f"{name} has __reduce__ or __slots__, which decide its pickle")
    method = cls.methods.get("__getstate__")
    if not method:
        inherits = "__getstate__" in place.inherited_hooks
        copy = "dict(super().__getstate__())" if inherits else "self.__dict__.copy()"
        body = indent(f"state = {copy}\n{lines}\nreturn state", "    ")
        cls.source.add_method(cls.node, f"def __getstate__(self):\n{body}")
        return
    last = method.body[-1]
    returns = nodes_of(ast.Return, method)
    variable = getattr(getattr(last, "value", None), "id", None)
    made = [
        assignment.value
        for assignment in nodes_of(ast.Assign, method)
        if ast.unparse(assignment.targets[0]) == variable
    ]
    if returns != [last] or len(made) != 1 or not _A_COPY.search(ast.unparse(made[0])):
        raise NoRepair(f"{name}.__getstate__ does not plainly return a copy of its attributes")
    cls.source.insert_before(last, re.sub(r"\bstate(?=[\[.])", str(variable), lines))


def _add_to_setstate(cls: UserClass, place: Place, lines: str) -> None:
    """Add `lines` to the end of the class's __setstate__. One is made if need be."""
    if method := cls.methods.get("__setstate__"):
        if nodes_of(ast.Return, method):
            raise NoRepair(f"{cls.node.name}.__setstate__ may return early")
        cls.source.insert_after(method.body[-1], lines)
        return
    inherits = "__setstate__" in place.inherited_hooks
    restore = "super().__setstate__(state)" if inherits else "self.__dict__.update(state)"
    body = indent(f"{restore}\n{lines}", "    ")
    cls.source.add_method(cls.node, f"def __setstate__(self, state):\n{body}")


def _kept_on_self(cls: UserClass, before: ast.stmt) -> dict[str, str]:
    """The variables of __init__ that `self.x = x` has kept by then, and that never change."""
    method = cls.methods["__init__"]
    kept = {}
    for statement in method.body[: method.body.index(before)]:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name):
            target = statement.targets[0]
            is_only = (
                isinstance(target, ast.Attribute)
                and is_on_self(target)
                and len(cls.statements_setting(target.attr)) == 1
            )
            if is_only and local_names(method).count(statement.value.id) == 1:
                kept[statement.value.id] = ast.unparse(target)
    return kept


def _with_names(code: str, names: dict[str, str]) -> str:
    """An expression with other text for some of its variables."""
    if "\n" in code:
        code = ast.unparse(ast.parse(f"({code})", mode="eval"))
    found = [name for name in nodes_of(ast.Name, ast.parse(code, mode="eval")) if name.id in names]
    data = code.encode()
    for node in sorted(found, key=lambda name: -name.col_offset):
        data = data[: node.col_offset] + names[node.id].encode() + data[node.end_col_offset :]
    return data.decode()


def _made_again(cls: UserClass, attribute: str) -> str:
    """The expression that __init__ makes it with, in terms of the other attributes."""
    made = cls.statements_setting(attribute)
    init = cls.methods.get("__init__")
    if (
        not init
        or len(made) != 1
        or made[0] not in init.body
        or not isinstance(getattr(made[0], "value", None), ast.Call)
    ):
        raise NoRepair(f"no single line of {cls.node.name}.__init__ makes it")
    parents = (cls.source.parents[use] for use in uses_of(attribute, cls.node))
    is_changed = any(isinstance(getattr(parent, "ctx", None), ast.Store) for parent in parents)
    kept = _kept_on_self(cls, made[0])
    code = cls.source.text(made[0].value)
    needs = names_in([made[0].value]) & set(local_names(init)) - {"self", *kept}
    if needs or is_changed or len(uses_of(attribute, init)) > 1 or _NOT_REPEATABLE.search(code):
        raise NoRepair("running the line that makes it again may not give the same thing")
    return _with_names(code, kept)


def rebuild(remedy: RebuildInWorker, context: Context) -> Proposals:
    """Propose that __setstate__ makes the attribute again, as __init__ did."""
    place = remedy.place
    cls = context.owner_of(place)
    name = str(place.attribute)
    if not place.directly_held:
        raise NoRepair(f"it lies deep inside {place.owner}.{name}")
    _add_to_setstate(cls, place, f"self.{name} = {_made_again(cls, name)}")
    yield cls.proposal(f"Make {cls.node.name}.{name} again in each worker.")


def send_class_attribute(remedy: SendClassAttribute, context: Context) -> Proposals:
    """Propose that __getstate__ adds the class attribute to each instance's state."""
    cls = context.class_at(remedy.place.owner_at)
    name = str(remedy.place.attribute)
    readers = [method for method in cls.methods.values() if method.name != "__init__"]
    if not all(map(is_on_self, uses_of(name, *readers))):
        raise NoRepair("it is read through the class, and not through self")
    comment = "# Pickle leaves out class attributes, and this one is set at run time."
    _add_to_getstate(cls, remedy.place, f'{comment}\nstate["{name}"] = self.{name}')
    yield cls.proposal(f"Send {cls.node.name}.{name} to workers with each instance.")


def guard_getattr(remedy: GuardGetattr, context: Context) -> Proposals:
    """Propose that __getattr__ raises AttributeError for the names that pickle asks for."""
    cls = context.class_at(remedy.class_at)
    method = cls.methods.get("__getattr__")
    if method and len(method.args.args) == 2 and method.args.args[0].arg == "self":
        name = method.args.args[1].arg
        comment = "# Pickle asks for these, even before the attributes are restored."
        cls.source.insert_first(method, f"{comment}\n{GETATTR_GUARD.format(name=name)}")
    else:
        aliases = (
            statement
            for statement in cls.node.body
            if re.fullmatch(r"__getattr__ = dict\.(__getitem__|get)", ast.unparse(statement))
        )
        alias = next(aliases, None)
        if not isinstance(alias, ast.Assign):
            raise NoRepair(f"{cls.node.name} does not define __getattr__ itself")
        lookup = f"return {ast.unparse(alias.value)}(self, name)"
        body = indent(f"{GETATTR_GUARD.format(name='name')}\n{lookup}", "    ")
        code = f"def __getattr__(self, name):\n{body}"
        blank_lines = 0 if alias is cls.node.body[0] else 1
        cls.source.edit(alias, lambda old: statements(code, blank_lines))
    yield cls.proposal(f"Make {cls.node.name}.__getattr__ safe to call while it is unpickled.")


def _attributes_in_state(cls: UserClass) -> tuple[str, list[str]]:
    """The target to which the class's state can be assigned, and its attributes sent as lists.

    For `return self.a, self.b.tolist()`, they are "self.a, self.b" and ["self.b"].
    """
    method = cls.methods.get("__getstate__")
    returns = nodes_of(ast.Return, method) if method else []
    returned: list[Any] = [statement.value or ast.Constant(None) for statement in returns]
    is_sequence = len(returned) == 1 and isinstance(returned[0], (ast.List, ast.Tuple))
    parts = returned[0].elts if is_sequence else returned
    found = [re.fullmatch(r"(self\.\w+)(\.tolist\(\))?", ast.unparse(part)) for part in parts]
    if len(returned) != 1 or not all(found):
        raise NoRepair(f"{cls.node.name}.__getstate__ returns more than plain attributes")
    matches = [match for match in found if match]
    lists = [match[1] for match in matches if match[2]]
    target = ", ".join(match[1] for match in matches)
    if is_sequence and len(matches) == 1:
        target += ","
    return target, lists


def add_setstate(remedy: AddSetstate, context: Context) -> Proposals:
    """Propose the __setstate__ that restores what the class's __getstate__ returns.

    A list may have come from an array or from a tensor, so both are tried.
    """
    for module, function in (("numpy", "array"), ("torch", "tensor")):
        cls = context.class_at(remedy.class_at)
        target, lists = _attributes_in_state(cls)
        lines = [f"{target} = state"]
        for attribute in lists:
            lines.append(f"{attribute} = {cls.source.imported(module)}.{function}({attribute})")
        code = "def __setstate__(self, state):\n" + indent("\n".join(lines), "    ")
        cls.source.insert_after(cls.methods["__getstate__"], code, blank_lines=1)
        yield cls.proposal(f"Give {cls.node.name} the __setstate__ that its __getstate__ needs.")
        if not lists:
            return
