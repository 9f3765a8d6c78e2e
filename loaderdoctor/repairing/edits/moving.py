"""Moving a lambda, a local function or a local class to where a worker can import it.

It runs in the supervisor.
"""

import ast
import re
from itertools import chain, count
from typing import Any

import libcst as cst

from loaderdoctor.model.remedies import MoveToModule
from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.edits.base import Context, Proposal, Proposals
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair, SourceFile, statements
from loaderdoctor.repairing.syntax import (
    DEFINITIONS,
    Definition,
    local_names,
    names_in,
    nodes_of,
    own_nodes,
)

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.While, *_COMPREHENSIONS)
_NAMES_FOR_KEYWORDS = {"collate_fn": "collate", "worker_init_fn": "init_worker"}
_FOR_A_CLASS = (
    "All calls will share one class, with its attributes, and it will be made when the module is "
    "imported."
)
_FOR_A_CLOSURE = "A deep copy will copy the values that it captured."


def _scopes(source: SourceFile, node: ast.AST) -> list[ast.AST]:
    """The scopes around `node` whose names a new process lacks: functions, and the main guard."""
    top = source.top_level(node)
    is_guard = is_main_guard(top)
    around = list(source.around(node))
    kinds = (ast.FunctionDef, ast.Lambda, *_COMPREHENSIONS)
    innermost = next(outer for outer in around if isinstance(outer, (*DEFINITIONS, ast.Module)))
    in_class_body = isinstance(innermost, ast.ClassDef)
    scopes: list[ast.AST] = [scope for scope in around if isinstance(scope, kinds)]
    return [*scopes, top] if is_guard or in_class_body else scopes


def _bindings(scope: ast.AST, name: str) -> list[ast.AST]:
    """The nodes that bind or delete `name` in the scope itself."""

    def binds(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id == name and not isinstance(node.ctx, ast.Load)
        return isinstance(node, (ast.arg, ast.alias, *DEFINITIONS)) and name in (
            getattr(node, "arg", None),
            getattr(node, "asname", None) or getattr(node, "name", "").partition(".")[0],
        )

    return list(filter(binds, own_nodes(scope)))


def _nearest_bindings(source: SourceFile, node: ast.AST, name: str) -> list[ast.AST]:
    """The bindings of `name` in the innermost scope around `node` that has any."""
    for scope in _scopes(source, node):
        if bindings := _bindings(scope, name):
            return bindings
    return []


def _captured(source: SourceFile, node: Definition | ast.Lambda) -> list[str]:
    """The variables that `node` takes from the scopes around it.

    It raises NoRepair if one may change: a partial reads them when it is made, and a closure when
    it is called.
    """
    uses_super = "super" in names_in([node]) and not isinstance(node, ast.ClassDef)
    if nodes_of(ast.Nonlocal, source.top_level(node)) or uses_super:
        raise NoRepair("it shares variables with the function around it")
    captured = []
    loops = [outer for outer in source.around(node) if isinstance(outer, _LOOPS)]
    for name in sorted(names_in([node]) - set(local_names(node))):
        bindings = _nearest_bindings(source, node, name)
        for binding in bindings:
            in_loop = any(loop in source.around(binding) for loop in loops)
            is_earlier = (
                isinstance(binding, ast.arg)
                or (source.statement_of(binding).end_lineno or 0) < node.lineno
            )
            if in_loop or not is_earlier:
                raise NoRepair(f"it reads `{name}`, which is set again after it is made")
        if bindings:
            captured.append(name)
    header = [getattr(node, "args", None), getattr(node, "returns", None)]
    header_names = nodes_of(ast.Name, *(part for part in header if part))
    if any(_nearest_bindings(source, node, variable.id) for variable in header_names):
        raise NoRepair("its defaults come from the function around it")
    return captured


def _with_parameters(function: Any, names: list[str]) -> Any:
    """The LibCST function with more parameters, which are keyword-only where they must be."""
    old = function.params
    new = [cst.Param(cst.Name(name)) for name in names]
    if not names:
        return function
    has_star = isinstance(old.star_arg, (cst.Param, cst.ParamStar))
    if has_star or any(parameter.default for parameter in old.params):
        return function.with_changes(
            params=old.with_changes(kwonly_params=[*old.kwonly_params, *new])
        )
    return function.with_changes(params=old.with_changes(params=[*old.params, *new]))


def _bound(source: SourceFile, name: str, captured: list[str]) -> str:
    """Code for the function `name`, in a partial with the captured variables if there are any."""
    if not captured:
        return name
    arguments = ", ".join(f"{variable}={variable}" for variable in captured)
    return f"{source.imported('functools', 'partial')}({name}, {arguments})"


def _name_for(source: SourceFile, node: ast.Lambda) -> str:
    """A name for the function that replaces a lambda, from how it is used or what it calls."""
    above = source.parents[node]
    statement = source.statement_of(node)
    targets = [
        re.split(r"\W+", ast.unparse(target).strip("']"))[-1]
        for target in getattr(statement, "targets", ())
    ]
    if isinstance(above, ast.Call) and ast.unparse(above.func).endswith("defaultdict"):
        name = f"default_{targets[0]}" if targets else "default_value"
    elif isinstance(above, ast.keyword) and above.arg and above.arg != "lambd":
        name = _NAMES_FOR_KEYWORDS.get(above.arg, f"apply_{above.arg}")
    elif above is statement and targets:
        sets_attribute = "." in ast.unparse(statement).partition("=")[0]
        name = targets[0] if sets_attribute else f"apply_{targets[0]}"
    else:
        called = ""
        if isinstance(node.body, ast.Call):
            called = re.split(r"\W", ast.unparse(node.body.func))[-1]
        parameters = (parameter.arg for parameter in node.args.args if len(parameter.arg) > 1)
        name = f"{called.strip('_') or 'transform'}_{next(parameters, 'sample')}"
    return name if f"_{name}".isidentifier() else "function"


def _is_used(project: Project, source: SourceFile, name: str) -> bool:
    trees = project.trees_mentioning(source, name)
    return any(re.search(rf"\b{name}\b", ast.unparse(tree)) for tree in trees)


def _free_name(project: Project, source: SourceFile, wanted: str) -> str:
    """A name like `wanted` that no file of the project has.

    An underscore keeps it from `import *`.
    """
    stem = f"_{wanted.lstrip('_')}"
    names = chain([stem], (f"{stem}_{number}" for number in count(2)))
    return next(name for name in names if not _is_used(project, source, name))


def _require_same_meaning_elsewhere(source: SourceFile, node: ast.AST) -> None:
    """Raise NoRepair if the code would mean something else at the top level, or in a worker."""
    words = names_in([node]) | {attribute.attr for attribute in nodes_of(ast.Attribute, node)}
    is_mangled = any(word.startswith("__") and not word.endswith("__") for word in words)
    if (
        is_mangled
        or not words.isdisjoint(("locals", "eval", "exec"))
        or "__class__" in names_in([node])
    ):
        raise NoRepair("it would mean something else outside the code around it")
    rebound = {name for statement in nodes_of(ast.Global, source.tree) for name in statement.names}
    for name in sorted(names_in([node]) - set(local_names(node))):
        if name in rebound or len(_bindings(source.tree, name)) > 1:
            raise NoRepair(
                f"it reads the global `{name}`, whose changes a spawned worker would miss"
            )


def _move_lambda(source: SourceFile, node: ast.Lambda, name: str, captured: list[str]) -> None:
    """Replace the lambda with a top-level function, or with a method if it captures only self."""
    body = source.text(node.body)
    parameters = ast.unparse(node.args)
    if "\n" in body:
        body = ast.unparse(node.body)
    if isinstance(node.body, ast.NamedExpr):
        body = f"({body})"
    method = source.function_around(node)
    cls = source.top_level(node)
    if captured == ["self"] and isinstance(cls, ast.ClassDef) and method in cls.body:
        with_self = f"self, {parameters}" if parameters else "self"
        source.add_method(cls, f"def {name}({with_self}):\n    return {body}")
        source.replace(node, f"self.{name}")
        return
    (function,) = statements(f"def {name}({parameters}):\n    return {body}")
    source.add_definition(node, _with_parameters(function, captured))
    source.replace(node, _bound(source, name, captured))


def _move_definition(source: SourceFile, node: Definition, name: str, captured: list[str]) -> None:
    """Move a local function or class to the top level, under `name`.

    Its old name is bound where it stood, so the code around it is left as it is.
    """
    if captured and (isinstance(node, ast.ClassDef) or node.decorator_list):
        raise NoRepair(f"{node.name} depends on `{captured[0]}` of the function around it")
    if node.name in names_in(node.body):
        raise NoRepair(f"{node.name} refers to itself")
    concrete = source.concrete(node).with_changes(name=cst.Name(name))
    source.add_definition(node, _with_parameters(concrete, captured) if captured else concrete)
    binding = f"{node.name} = {_bound(source, name, captured)}"
    source.edit(node, lambda old: statements(binding))


def _moved(project: Project, source: SourceFile, node: Definition | ast.Lambda) -> Proposal:
    """The proposal that moves one lambda, function or class to the top level."""
    captured = _captured(source, node)
    _require_same_meaning_elsewhere(source, node)
    changes = _FOR_A_CLOSURE if captured else ""
    if isinstance(node, ast.ClassDef):
        changes = _FOR_A_CLASS
    if isinstance(node, ast.Lambda):
        name = _free_name(project, source, _name_for(source, node))
        _move_lambda(source, node, name, captured)
        summary = f"Replace the lambda with the function {name}."
    else:
        _move_definition(source, node, _free_name(project, source, node.name), captured)
        summary = f"Move {node.name} to the top level of its module."
    return Proposal(summary, project.with_edits(source), changes)


def _lambdas_on_line(source: SourceFile, line: int) -> list[ast.Lambda]:
    return [node for node in nodes_of(ast.Lambda, source.tree) if node.lineno == line]


def move_to_module(remedy: MoveToModule, context: Context) -> Proposals:
    """Propose moving the lambda, function or class to the top level of its module."""
    source = context.project.source(remedy.defined_at)
    line = remedy.defined_at.line
    if remedy.defined_at.function == "<lambda>":
        # Python keeps a lambda's line but not its column, so each on the line is tried.
        for number in range(len(_lambdas_on_line(source, line))):
            source = context.project.source(remedy.defined_at)  # Without the last one's edits.
            yield _moved(context.project, source, _lambdas_on_line(source, line)[number])
        return
    node = source.definition_at(line)
    if not _scopes(source, node):
        raise NoRepair(f"{node.name} is at the top level already")
    yield _moved(context.project, source, node)
