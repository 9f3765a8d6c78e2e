"""Finds nodes and names in the `ast` of a user's file. It runs in the supervisor."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import TypeVar, overload

from loaderdoctor.objects.source import is_main_guard

Located = ast.stmt | ast.expr
"""An `ast` node that has a position in its file."""
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BINDING_NAMES = (ast.Name, ast.arg, ast.alias, ast.FunctionDef, ast.ClassDef)
_Kinds = type[ast.AST] | tuple[type[ast.AST], ...]
_Node = TypeVar("_Node", bound=ast.AST)
_OtherNode = TypeVar("_OtherNode", bound=ast.AST)


def _walked_nodes_of(kind: _Kinds, tree: ast.AST) -> list[ast.AST]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def _kept_nodes_of(kind: _Kinds, tree: ast.AST) -> list[ast.AST]:
    """The searches ask the same of each file and function many times, and none changes a tree."""
    kept: dict[_Kinds, list[ast.AST]] = vars(tree).setdefault("nodes_by_kind", {})
    if not kept:
        kept[ast.AST] = list(ast.walk(tree))
    if kind not in kept:
        kept[kind] = [node for node in kept[ast.AST] if isinstance(node, kind)]
    return kept[kind]


@overload
def nodes_of(kind: type[_Node], *trees: ast.AST) -> list[_Node]: ...
@overload
def nodes_of(
    kind: tuple[type[_Node], type[_OtherNode]], *trees: ast.AST
) -> list[_Node | _OtherNode]: ...
@overload
def nodes_of(kind: tuple[type[ast.AST], ...], *trees: ast.AST) -> list[ast.AST]: ...
def nodes_of(kind: _Kinds, *trees: ast.AST) -> Sequence[ast.AST]:
    """The nodes of that kind, or of those kinds, anywhere in the trees."""
    found: list[ast.AST] = []
    for tree in trees:
        is_large = isinstance(tree, (ast.Module, *DEFINITIONS))
        found += _kept_nodes_of(kind, tree) if is_large else _walked_nodes_of(kind, tree)
    return found


def nodes_that_run(*code: ast.AST) -> list[ast.AST]:
    """Each node of the code, apart from those of its annotations."""
    types = [node.annotation for node in nodes_of((ast.arg, ast.AnnAssign), *code)]
    types += [function.returns for function in nodes_of(ast.FunctionDef, *code)]
    of_types = set(nodes_of(ast.AST, *filter(None, types)))
    return [node for node in nodes_of(ast.AST, *code) if node not in of_types]


def spans_line(node: Located, line: int) -> bool:
    """Whether that line of the file is one of the node's."""
    return node.lineno <= line <= (node.end_lineno or 0)


def last_name(node: ast.AST) -> str:
    """The last part of a dotted name, such as "close" for `self.file.close`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return ast.unparse(node).rpartition(".")[2]


def method_names(cls: ast.ClassDef) -> set[str]:
    return {method.name for method in nodes_of(ast.FunctionDef, cls)}


def own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """The nodes in a function or module, but not those inside its functions and classes."""
    for child in ast.iter_child_nodes(function):
        yield child
        if not isinstance(child, (*DEFINITIONS, ast.Lambda)):
            yield from own_nodes(child)


def statements_at_import(holder: ast.Module | ast.ClassDef) -> Iterator[ast.stmt]:
    """The statements of a module or a class, without its definitions and its main guard."""
    for statement in holder.body:
        if not isinstance(statement, DEFINITIONS) and not is_main_guard(statement):
            yield statement


def names_in(nodes: Sequence[ast.AST], context: type = ast.Load) -> set[str]:
    """The variables that the nodes read, or use in another `context`, such as ast.Store."""
    return {name.id for name in nodes_of(ast.Name, *nodes) if isinstance(name.ctx, context)}


def names_loaded(*nodes: ast.AST) -> set[str]:
    """The variables and attributes that the code reads, by their bare names."""
    augmented = {statement.target for statement in nodes_of(ast.AugAssign, *nodes)}
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes_of((ast.Name, ast.Attribute), *nodes)
        if isinstance(node.ctx, ast.Load) or node in augmented
    }


def names_called(*nodes: ast.AST) -> set[str]:
    return {last_name(call.func) for call in nodes_of(ast.Call, *nodes)}


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def local_names(function: ast.AST) -> list[str]:
    """The names that are bound anywhere in the node, each as often as it is bound."""
    names = []
    for node in nodes_of(_BINDING_NAMES, function):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.arg):
            names.append(node.arg)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node is not function:
            names.append(node.name)
    return names


def module_level_names(tree: ast.Module) -> set[str]:
    """The names that the module binds, outside its functions and classes or through `global`."""
    names = {name for node in nodes_of(ast.Global, tree) for name in node.names}
    for node in own_nodes(tree):
        if isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, (ast.Name, ast.alias)):
            names.update(local_names(node))
    return names


def names_imported(*code: ast.AST) -> set[str]:
    """The words in the code's import statements."""
    imports = map(ast.unparse, nodes_of((ast.Import, ast.ImportFrom), *code))
    return set(re.findall(r"\w+", " ".join(imports)))


def dotted_names_called(*nodes: ast.AST) -> list[str]:
    """What the code calls, as it is spelled, such as "wandb.init"."""
    return [ast.unparse(call.func) for call in nodes_of(ast.Call, *nodes)]
