"""Finds what binds each variable of a program, by Python's rules of scope.

It runs in the supervisor.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loaderdoctor.repairing.syntax import DEFINITIONS, last_name, nodes_of, own_nodes

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    return node.name if isinstance(node, DEFINITIONS) else None


class Scopes:
    """The binders of a variable are its assignments' targets, parameters, imports and definitions.

    What a file imports from another of the user's is looked up by its bare name, in all of them.
    """

    def __init__(self, trees: Sequence[ast.Module], own_modules: set[str]) -> None:
        """`own_modules` has the names of the user's modules and packages."""
        self._trees = trees
        self._own_modules = own_modules
        self.parents = {
            child: node
            for node in nodes_of(ast.AST, *trees)
            for child in ast.iter_child_nodes(node)
        }
        self.uses_by_name: dict[str, list[ast.Name | ast.Attribute]] = defaultdict(list)
        for use in nodes_of((ast.Name, ast.Attribute), *trees):
            self.uses_by_name[last_name(use)].append(use)
        self._uses: dict[ast.AST, list[ast.Name]] = defaultdict(list)
        self._binders: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        for scope in nodes_of((ast.Module, ast.ClassDef, *_FUNCTIONS), *trees):
            nodes = list(own_nodes(scope))
            of_module = {name for one in nodes if isinstance(one, ast.Global) for name in one.names}
            for node in nodes:
                if name := _name_bound_by(node):
                    holder = self._module_of(scope) if name in of_module else scope
                    self._binders[holder, name].append(node)
        for variable in nodes_of(ast.Name, *trees):
            for binder in self.binders_of(variable):
                self._uses[binder].append(variable)

    def uses_of(self, binder: ast.Name | ast.arg) -> list[ast.Name]:
        return self._uses[binder]

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, from its parent up to its module."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def _module_of(self, node: ast.AST) -> ast.AST:
        return [node, *self.above(node)][-1]

    def class_around(self, node: ast.AST) -> ast.ClassDef | None:
        return next((one for one in self.above(node) if isinstance(one, ast.ClassDef)), None)

    def _scopes_seen_from(self, node: ast.AST) -> Iterator[ast.AST]:
        """The scopes that a variable is looked up in. A method does not see its class's."""
        is_in_a_function = False
        for holder in self.above(node):
            if isinstance(holder, _FUNCTIONS):
                is_in_a_function = True
                yield holder
            elif isinstance(holder, ast.Module) or (
                isinstance(holder, ast.ClassDef) and not is_in_a_function
            ):
                yield holder

    def bound_in(self, scope: ast.AST, name: str) -> list[ast.AST]:
        return self._binders.get((scope, name), [])

    def bound_in_any_module(self, name: str) -> list[ast.AST]:
        return [binder for tree in self._trees for binder in self.bound_in(tree, name)]

    def binders_of(self, variable: ast.Name) -> list[ast.AST]:
        """It is empty for a builtin. A name that only `import *` can give has those imports."""
        for scope in self._scopes_seen_from(variable):
            if binders := self.bound_in(scope, variable.id):
                return self._with_what_they_import(binders)
        if hasattr(builtins, variable.id):
            return []
        return self.bound_in_any_module(variable.id) or self.bound_in_any_module("*")

    def _with_what_they_import(self, binders: list[ast.AST]) -> list[ast.AST]:
        found = list(binders)
        for binder in found:  # The list grows as it is read.
            is_taken = isinstance(self.parents[binder], ast.ImportFrom)
            if isinstance(binder, ast.alias) and is_taken and not self._library_path(binder):
                found += [one for one in self.bound_in_any_module(binder.name) if one not in found]
        return found

    def _library_path(self, alias: ast.alias) -> str | None:
        """The full name of what the import gives, or None if that is the user's."""
        statement = self.parents[alias]
        if isinstance(statement, ast.ImportFrom):
            path = f"{statement.module}.{alias.name}"
            if statement.level:
                return None
        else:
            path = alias.name if alias.asname else alias.name.partition(".")[0]
        return None if path.partition(".")[0] in self._own_modules else path

    def library_paths(self, node: ast.AST) -> list[str]:
        """The full names that a dotted name may stand for, as "numpy.load" for `np.load`."""
        if isinstance(node, ast.Attribute):
            return [f"{path}.{node.attr}" for path in self.library_paths(node.value)]
        if not isinstance(node, ast.Name):
            return []
        imports = (one for one in self.binders_of(node) if isinstance(one, ast.alias))
        return [path.replace("*", node.id) for path in map(self._library_path, imports) if path]
