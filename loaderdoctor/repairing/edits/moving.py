"""Moving a lambda, a local function or a local class to where a worker can import it."""

import ast
import builtins
import keyword
import re
from typing import Any

import libcst as cst

from loaderdoctor.model.remedies import MoveToModule
from loaderdoctor.objects.openers import local_names
from loaderdoctor.repairing.edits.base import Context, Proposal, Proposals
from loaderdoctor.repairing.source import (
    DEFINITIONS,
    NoRepair,
    SourceFile,
    names_in,
    nodes_of,
    own_nodes,
    statements,
)

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _scopes(source: SourceFile, node: ast.AST) -> list[ast.AST]:
    """Where names are bound that a new process lacks: functions, and the main guard."""
    top = source.top_level(node)
    is_guard = isinstance(top, ast.If) and "__main__" in ast.unparse(top.test)
    around = list(source.around(node))
    kinds = (ast.FunctionDef, ast.Lambda, *_LOOPS[2:])
    in_class_body = isinstance(
        next(one for one in around if isinstance(one, (*DEFINITIONS, ast.Module))), ast.ClassDef
    )
    return [one for one in around if isinstance(one, kinds)] + [top] * (is_guard or in_class_body)


def _bindings(scope: ast.AST, name: str) -> list[Any]:
    def binds(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id == name and not isinstance(node.ctx, ast.Load)
        return isinstance(node, (ast.arg, ast.alias, *DEFINITIONS)) and name in (
            getattr(node, "arg", None),
            getattr(node, "asname", None) or getattr(node, "name", "").partition(".")[0],
        )

    return list(filter(binds, own_nodes(scope)))


def _captured(source: SourceFile, node: Any) -> list[str]:
    """They must not change: a partial reads them when it is made, and a closure when called."""
    if (
        nodes_of(ast.Nonlocal, source.top_level(node))
        or "super" in names_in([node])
        and not isinstance(node, ast.ClassDef)
    ):
        raise NoRepair("it shares variables with the function around it")
    captured, loops = [], [one for one in source.around(node) if isinstance(one, _LOOPS)]
    for name in sorted(names_in([node]) - set(local_names(node))):
        found = next(filter(None, (_bindings(scope, name) for scope in _scopes(source, node))), [])
        for binding in found:
            in_loop = any(loop in source.around(binding) for loop in loops)
            is_earlier = (
                isinstance(binding, ast.arg)
                or source.statement_of(binding).end_lineno < node.lineno
            )
            if in_loop or not is_earlier:
                raise NoRepair(f"it reads `{name}`, which is set again after it is made")
        captured += [name] * bool(found)
    header = [getattr(node, "args", None), getattr(node, "returns", None)]
    defaults = [one for part in header if part for one in nodes_of(ast.Name, part)]
    if any(_bindings(scope, one.id) for one in defaults for scope in _scopes(source, node)):
        raise NoRepair("its defaults come from the function around it")
    return captured


def _with_parameters(function: Any, names: list[str]) -> Any:
    old = function.params
    new = [cst.Param(cst.Name(name)) for name in names]
    if not names:
        return function
    if isinstance(old.star_arg, (cst.Param, cst.ParamStar)) or any(
        one.default for one in old.params
    ):
        return function.with_changes(
            params=old.with_changes(kwonly_params=[*old.kwonly_params, *new])
        )
    return function.with_changes(params=old.with_changes(params=[*old.params, *new]))


def _bound(source: SourceFile, name: str, captured: list[str]) -> str:
    if not captured:
        return name
    arguments = ", ".join(f"{one}={one}" for one in captured)
    return f"{source.imported('functools', 'partial')}({name}, {arguments})"


def _name_for(source: SourceFile, node: ast.Lambda) -> str:
    above, statement = source.parents[node], source.statement_of(node)
    targets = [
        re.split(r"\W+", ast.unparse(one).strip("']"))[-1]
        for one in getattr(statement, "targets", ())
    ]
    called = (
        re.split(r"\W", ast.unparse(node.body.func))[-1] if isinstance(node.body, ast.Call) else ""
    )
    subject = next((one.arg for one in node.args.args if len(one.arg) > 1), "")
    if isinstance(above, ast.Call) and ast.unparse(above.func).endswith("defaultdict"):
        name = "_".join(["default", *(targets[:1] or ["value"])])
    elif isinstance(above, ast.keyword) and above.arg and above.arg != "lambd":
        name = {"collate_fn": "collate", "worker_init_fn": "init_worker"}.get(
            above.arg, f"apply_{above.arg}"
        )
    elif above is statement and targets:
        name = (
            targets[0] if "." in ast.unparse(statement).partition("=")[0] else f"apply_{targets[0]}"
        )
    else:
        name = f"{called.strip('_') or 'transform'}_{subject or 'sample'}"
    is_usable = name.isidentifier() and not keyword.iskeyword(name) and not hasattr(builtins, name)
    return source.unused_name(name if is_usable else f"apply_{name}")


def _move_lambda(source: SourceFile, node: ast.Lambda) -> str:
    captured, name = _captured(source, node), _name_for(source, node)
    body, parameters = source.text(node.body), ast.unparse(node.args)
    body = ast.unparse(node.body) if "\n" in body else body
    body = f"({body})" if isinstance(node.body, ast.NamedExpr) else body
    method, cls = source.function_around(node), source.top_level(node)
    if captured == ["self"] and isinstance(cls, ast.ClassDef) and method in cls.body:
        name = f"_{name}"
        if re.search(rf"\b{name}\b", ast.unparse(source.tree)):
            raise NoRepair(f"the name {name} is taken")
        source.add_method(
            cls, f"def {name}({', '.join(filter(None, ('self', parameters)))}):\n    return {body}"
        )
        source.replace(node, f"self.{name}")
        return name
    (function,) = statements(f"def {name}({parameters}):\n    return {body}")
    source.add_definition(node, _with_parameters(function, captured))
    source.replace(node, _bound(source, name, captured))
    return name


def _move_definition(source: SourceFile, node: Any) -> str:
    name, captured = node.name, _captured(source, node)
    if captured and (isinstance(node, ast.ClassDef) or node.decorator_list):
        raise NoRepair(f"{name} depends on `{captured[0]}` of the function around it")
    is_shared = local_names(source.tree).count(name) > 1 or hasattr(builtins, name)
    if is_shared and isinstance(node, ast.ClassDef):
        raise NoRepair(f"the name {name} is taken")
    new_name = source.unused_name(f"_{name}") if is_shared else name
    concrete = source.concrete(node).with_changes(name=cst.Name(new_name))
    source.add_definition(node, _with_parameters(concrete, captured) if captured else concrete)
    bound = _bound(source, new_name, captured)
    scope = _scopes(source, node)[0]
    uses = [
        one
        for one in nodes_of(ast.Name, scope)
        if one.id == name and node not in source.around(one)
    ]
    if is_shared:
        source.edit(node, lambda old: statements(f"{name} = {bound}"))
    else:
        source.remove(node)
        for use in uses if captured else ():
            source.replace(use, bound)
    return new_name


def move_to_module(remedy: MoveToModule, context: Context) -> Proposals:
    source, line = context.project.source(remedy.defined_at), remedy.defined_at.line
    if remedy.defined_at.function == "<lambda>":
        found = [one for one in nodes_of(ast.Lambda, source.tree) if one.lineno == line]
        # Python keeps a lambda's line but not its column, so each on the line is tried.
        for number in range(len(found)):
            source = context.project.source(remedy.defined_at)
            node = [one for one in nodes_of(ast.Lambda, source.tree) if one.lineno == line][number]
            name = _move_lambda(source, node)
            yield Proposal(
                f"Replace the lambda with the function {name}.", context.project.with_edits(source)
            )
        return
    node = source.definition_at(line)
    if not _scopes(source, node):
        raise NoRepair(f"{node.name} is at the top level already")
    name = _move_definition(source, node)
    yield Proposal(
        f"Move {name} to the top level of its module.", context.project.with_edits(source)
    )
