"""Changing what a class puts into its pickle, and what it makes of that in a worker."""

import ast
import re
from textwrap import indent

from loaderdoctor.model.code import Place
from loaderdoctor.model.remedies import (
    AddSetstate,
    GuardGetattr,
    LeaveOutOfPickle,
    RebuildInWorker,
    SendClassAttribute,
)
from loaderdoctor.objects.openers import local_names
from loaderdoctor.repairing.edits.base import Context, Proposals, UserClass, is_on_self, uses_of
from loaderdoctor.repairing.source import NoRepair, names_in, nodes_of, statements
from loaderdoctor.rules.shared.snippets import getstate_code

_A_COPY = re.compile(r"\.copy\(|^copy\(|^dict\(|^\{")
_OUTSIDE_WORKERS = ("__init__", "__del__", "__repr__", "__str__", "__getstate__", "close")
_ONE_STEP = re.compile(r"\.(\w+)|\['(\w+)'\]")
_RANDOM = re.compile(r"rand|shuffle|permut|choice|sample|time|uuid|temp", re.IGNORECASE)


def add_to_getstate(cls: UserClass, place: Place, lines: str) -> None:
    """`lines` change `state`."""
    name = cls.node.name
    if {"__reduce__", "__reduce_ex__", "__slots__"} & {
        *place.inherited_hooks,
        *local_names(cls.node),
    }:
        raise NoRepair(f"{name} has __reduce__ or __slots__, which decide its pickle")
    if not (method := cls.methods.get("__getstate__")):
        inherits = "__getstate__" in place.inherited_hooks
        copy = "dict(super().__getstate__())" if inherits else "self.__dict__.copy()"
        cls.source.add_method(cls.node, getstate_code(lines, copy))
        return
    last, returns = method.body[-1], nodes_of(ast.Return, method)
    variable = getattr(getattr(last, "value", None), "id", None)
    made = [
        one.value for one in nodes_of(ast.Assign, method) if ast.unparse(one.targets[0]) == variable
    ]
    if returns != [last] or len(made) != 1 or not _A_COPY.search(ast.unparse(made[0])):
        raise NoRepair(f"{name}.__getstate__ does not plainly return a copy of its attributes")
    cls.source.insert_before(last, re.sub(r"\bstate(?=[\[.])", str(variable), lines))


def _add_to_setstate(cls: UserClass, place: Place, lines: str) -> None:
    if method := cls.methods.get("__setstate__"):
        if nodes_of(ast.Return, method):
            raise NoRepair(f"{cls.node.name}.__setstate__ may return early")
        cls.source.insert_after(method.body[-1], lines)
        return
    inherits = "__setstate__" in place.inherited_hooks
    restore = "super().__setstate__(state)" if inherits else "self.__dict__.update(state)"
    body = indent(f"{restore}\n{lines}", "    ")
    cls.source.add_method(cls.node, f"def __setstate__(self, state):\n{body}")


def _is_read_in_workers(cls: UserClass, attribute: str, member: str | None) -> bool:
    """By what the source says, since a rare sample may need what the checked ones did not."""
    name, source = member or attribute, cls.source
    methods = [
        one for one in nodes_of(ast.FunctionDef, *cls.family) if one.name not in _OUTSIDE_WORKERS
    ]
    trees: list[ast.AST] = list(methods)
    for use in uses_of(attribute, *methods) if member else ():
        above = source.parents.get(use)
        is_named = isinstance(above, ast.Attribute) and above.attr not in (
            "items",
            "values",
            "__dict__",
        )
        if not is_named and not isinstance(getattr(above, "slice", None), ast.Constant):
            # The whole of it is handed on, so any function may read the member.
            others = cls.project.others_mentioning(source, name)
            trees += [source.tree, *(tree for _, tree in others)]
    # Another class may reach into this one as it reads.
    readers = nodes_of(ast.FunctionDef, source.tree)
    outside = [
        one for one in readers if re.search("getitem|iter__|next__|call__|collate", one.name)
    ]
    uses = [
        *uses_of(name, *trees),
        *(one for one in uses_of(name, *outside) if not is_on_self(one)),
    ]
    is_text = any(one.value == name for one in nodes_of(ast.Constant, *trees))
    return is_text or any(isinstance(one.ctx, ast.Load) for one in uses)


def _makes_another_culprit(place: Place, context: Context) -> bool:
    """As a connection makes a cursor. Workers will need it once they make their own."""
    cls, holder = context.owner_of(place), place.path.rpartition(".")[0]
    others = (path.removeprefix(f"{holder}.") for path in context.culprits - {place.path})
    made = (line for name in others for line in cls.assignments(name))
    return bool(uses_of(str(place.attribute), *made))


def leave_out(remedy: LeaveOutOfPickle, context: Context) -> Proposals:
    place, cls = remedy.place, context.class_at(remedy.place.owner_at)
    attribute = str(place.attribute)
    step = _ONE_STEP.fullmatch(place.path.rpartition(f".{attribute}")[2])
    if not (place.directly_held or step):
        raise NoRepair(f"it lies deep inside {place.owner}.{attribute}")
    member = None if place.directly_held or not step else step[1] or step[2]
    if _is_read_in_workers(cls, attribute, member) or _is_read_in_workers(
        context.owner_of(place), attribute, member
    ):
        raise NoRepair("workers may need it, and your code does not say how to make it again")
    if not member and _makes_another_culprit(place, context):
        raise NoRepair("another attribute that workers need is made from it")
    held = attribute + (step[0] if step and member else "")
    lines = [f"# Workers never use {held}, and it cannot be sent to them."]
    if step and member:
        holder = f'vars(state["{attribute}"])' if step[1] else f'state["{attribute}"]'
        lines.append(f'state["{attribute}"] = {cls.source.imported("copy")}.copy(self.{attribute})')
        lines.append(f'{holder}.pop("{member}", None)')
    else:
        lines.append(f'state.pop("{attribute}", None)')
    add_to_getstate(cls, place, "\n".join(lines))
    yield cls.proposal(f"Keep {held} out of what {cls.node.name} sends to workers.")


def kept_on_self(cls: UserClass, before: ast.stmt) -> dict[str, str]:
    """The variables of __init__ that `self.x = x` has kept by then, and that never change."""
    method, kept = cls.methods["__init__"], {}
    for one in method.body[: method.body.index(before)]:
        if isinstance(one, ast.Assign) and isinstance(one.value, ast.Name):
            target = one.targets[0]
            is_only = (
                isinstance(target, ast.Attribute)
                and is_on_self(target)
                and len(cls.assignments(target.attr)) == 1
            )
            if is_only and local_names(method).count(one.value.id) == 1:
                kept[one.value.id] = ast.unparse(target)
    return kept


def with_names(code: str, names: dict[str, str]) -> str:
    """An expression with other text for some of its variables."""
    code = code if "\n" not in code else ast.unparse(ast.parse(f"({code})", mode="eval"))
    found = [one for one in nodes_of(ast.Name, ast.parse(code, mode="eval")) if one.id in names]
    data = code.encode()
    for node in sorted(found, key=lambda one: -one.col_offset):
        data = data[: node.col_offset] + names[node.id].encode() + data[node.end_col_offset :]
    return data.decode()


def _made_again(cls: UserClass, attribute: str) -> str:
    """The expression that __init__ makes it with, in terms of the other attributes."""
    made, init = cls.assignments(attribute), cls.methods.get("__init__")
    if (
        not init
        or len(made) != 1
        or made[0] not in init.body
        or not isinstance(made[0].value, ast.Call)
    ):
        raise NoRepair(f"no single line of {cls.node.name}.__init__ makes it")
    changed = (cls.source.parents[one] for one in uses_of(attribute, cls.node))
    is_changed = any(isinstance(getattr(one, "ctx", None), ast.Store) for one in changed)
    kept, code = kept_on_self(cls, made[0]), cls.source.text(made[0].value)
    needs = names_in([made[0].value]) & set(local_names(init)) - {"self", *kept}
    if needs or is_changed or len(uses_of(attribute, init)) > 1 or _RANDOM.search(code):
        raise NoRepair("running the line that makes it again may not give the same thing")
    return with_names(code, kept)


def rebuild(remedy: RebuildInWorker, context: Context) -> Proposals:
    place = remedy.place
    cls, name = context.owner_of(place), str(place.attribute)
    if not place.directly_held:
        raise NoRepair(f"it lies deep inside {place.owner}.{name}")
    source, own, sent = cls.source, f"self.{name}", f'state["{name}"]'
    if place.kind == "dict-view":
        for made in cls.assignments(name):
            if ast.unparse(made.value).endswith((".keys()", ".values()", ".items()")):
                source.replace(made.value, f"list({source.text(made.value)})")
                yield cls.proposal(
                    f"Keep a list in {cls.node.name}.{name}, and not a view of a dict."
                )
        return
    if place.kind == "module":
        kind, key = source.imported("types", "ModuleType"), f"_{name.lstrip('_')}_name"
        dump = f'if isinstance(state.get("{name}"), {kind}):\n'
        dump += f'    state["{key}"] = state.pop("{name}").__name__'
        importlib = source.imported("importlib")
        load = f'if "{key}" in vars(self):\n'
        load += f'    {own} = {importlib}.import_module(vars(self).pop("{key}"))'
    elif place.kind == "torch-generator":
        torch = source.imported("torch")
        dump = (
            "# A torch.Generator does not survive the trip to a spawned worker.\n"
            f'if isinstance(state.get("{name}"), {torch}.Generator):\n'
            f"    {sent} = bytes({own}.get_state().tolist())"
        )
        load = (
            f'if isinstance(vars(self).get("{name}"), bytes):\n'
            f"    saved = {torch}.tensor(list({own}), dtype={torch}.uint8)\n"
            f"    {own} = {torch}.Generator()\n    {own}.set_state(saved)"
        )
    else:
        load = f"{own} = {_made_again(cls, name)}"
        dump = f'state.pop("{name}", None)' if place.kind == "lock" else ""
    if dump:
        add_to_getstate(cls, place, dump)
    _add_to_setstate(cls, place, load)
    yield cls.proposal(f"Make {cls.node.name}.{name} again in each worker.")


def send_class_attribute(remedy: SendClassAttribute, context: Context) -> Proposals:
    cls, name = context.class_at(remedy.place.owner_at), str(remedy.place.attribute)
    readers = [one for one in cls.methods.values() if one.name != "__init__"]
    if not all(map(is_on_self, uses_of(name, *readers))):
        raise NoRepair("it is read through the class, and not through self")
    comment = "# Pickle leaves out class attributes, and this one is set at run time."
    add_to_getstate(cls, remedy.place, f'{comment}\nstate["{name}"] = self.{name}')
    yield cls.proposal(f"Send {cls.node.name}.{name} to workers with each instance.")


def guard_getattr(remedy: GuardGetattr, context: Context) -> Proposals:
    cls = context.class_at(remedy.class_at)
    method = cls.methods.get("__getattr__")
    if method and len(method.args.args) == 2 and method.args.args[0].arg == "self":
        name = method.args.args[1].arg
        comment = "# Pickle asks for special methods, even before the attributes are restored."
        guard = f"if {remedy.guard.format(name=name)}:\n    raise AttributeError({name})"
        cls.source.insert_first(method, f"{comment}\n{guard}")
    else:
        lines = (one for one in cls.node.body if isinstance(one, ast.Assign))
        alias = next(
            (one for one in lines if ast.unparse(one) == "__getattr__ = dict.__getitem__"), None
        )
        if not alias:
            raise NoRepair(f"{cls.node.name} does not define __getattr__ itself")
        guard = 'if name.startswith("__"):\n        raise AttributeError(name)'
        code = f"def __getattr__(self, name):\n    {guard}\n    return self[name]"
        cls.source.edit(alias, lambda old: statements(code, alias is not cls.node.body[0]))
    yield cls.proposal(f"Make {cls.node.name}.__getattr__ safe to call while it is unpickled.")


def add_setstate(remedy: AddSetstate, context: Context) -> Proposals:
    """A list may have come from an array or from a tensor, so both are tried."""
    for module, function in (("numpy", "array"), ("torch", "tensor")):
        cls = context.class_at(remedy.class_at)
        method = cls.methods.get("__getstate__")
        returned = [one.value for one in nodes_of(ast.Return, method)] if method else []
        is_sequence = len(returned) == 1 and isinstance(returned[0], (ast.List, ast.Tuple))
        parts = map(ast.unparse, returned[0].elts if is_sequence else returned)
        found = [re.fullmatch(r"(self\.\w+)(\.tolist\(\))?", part) for part in parts]
        if not method or len(returned) != 1 or not all(found):
            raise NoRepair(f"{cls.node.name}.__getstate__ returns more than plain attributes")
        matches = list(filter(None, found))
        names = ", ".join(one[1] for one in matches) + "," * (is_sequence and len(matches) == 1)
        lists = [one[1] for one in matches if one[2]]
        lines = [
            f"{names} = state",
            *(f"{one} = {cls.source.imported(module)}.{function}({one})" for one in lists),
        ]
        code = "def __setstate__(self, state):\n" + indent("\n".join(lines), "    ")
        cls.source.insert_after(method, code, blank_lines=1)
        yield cls.proposal(f"Give {cls.node.name} the __setstate__ that its __getstate__ needs.")
        if not lists:
            return
