"""Which of a project's code may run in a worker, and which runs when a file is imported.

It goes by bare names, and so errs towards too much. It runs in the supervisor.
"""

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.source import DEFINITIONS, last_name, names_in, nodes_of

_READING_METHODS = {"__getitem__", "__getitems__", "__iter__", "__call__"}
_OF_TRAINING = {"DataLoader", "backward"}
"""A function that has one of these names runs in a worker only if a worker calls it."""


class Binding(NamedTuple):
    """A variable of a module or a class, and a statement that sets it or a part of it at import."""

    name: str
    statement: ast.stmt
    is_in_class: bool


def names_loaded(*nodes: ast.AST) -> set[str]:
    """The variables and attributes that the code reads, by their bare names."""
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes_of((ast.Name, ast.Attribute), *nodes)
        if isinstance(node.ctx, ast.Load)
    }


def names_called(*nodes: ast.AST) -> set[str]:
    return {last_name(call.func) for call in nodes_of(ast.Call, *nodes)}


def statements_at_import(holder: ast.Module | ast.ClassDef) -> Iterator[ast.stmt]:
    """The statements of a module or a class, without its definitions and its main guard."""
    for statement in holder.body:
        if not isinstance(statement, DEFINITIONS) and not is_main_guard(statement):
            yield statement


class Program:
    """The files that a loader is made from, and the `callers` that import those."""

    def __init__(self, imported: list[ast.Module], callers: list[ast.Module]) -> None:
        self.imported = imported
        self.trees = imported + callers
        self.functions = nodes_of(ast.FunctionDef, *self.trees)
        self.classes = nodes_of(ast.ClassDef, *self.trees)

    @cached_property
    def bindings(self) -> list[Binding]:
        """What a spawned worker makes anew as it imports the files."""
        holders: list[ast.Module | ast.ClassDef] = [*self.trees, *self.classes]
        return [
            Binding(name, statement, is_in_class=isinstance(holder, ast.ClassDef))
            for holder in holders
            for statement in statements_at_import(holder)
            for name in _names_set(statement)
        ]

    def _methods_called_unseen(self) -> Iterator[ast.FunctionDef]:
        """The methods that Python or a library may call in a worker, though no code names them.

        Of a caller's classes, only its datasets and transforms count.
        """
        own = nodes_of(ast.ClassDef, *self.imported)
        own_names = {cls.name for cls in own}
        for cls in self.classes:
            methods = nodes_of(ast.FunctionDef, cls)
            bases = names_loaded(*cls.bases) - {"object"}
            reads = any(method.name in _READING_METHODS for method in methods)
            if reads or bases & own_names or (bases and cls in own):
                yield from methods
            elif cls in own:
                yield from (method for method in methods if method.name.startswith("__"))

    def _functions_handed_on(self) -> list[ast.FunctionDef]:
        """The functions that are used as values, as a transform or a collate_fn is."""
        trees = self.imported
        definitions = nodes_of((ast.FunctionDef, ast.ClassDef), *trees)
        called = {call.func for call in nodes_of(ast.Call, *trees)}
        called |= {decorator for node in definitions for decorator in node.decorator_list}
        values = (
            node for node in nodes_of((ast.Name, ast.Attribute), *trees) if node not in called
        )
        names = set(map(last_name, values))
        return [function for function in self.functions if function.name in names]

    def with_what_it_uses(self, code: list[ast.AST]) -> list[ast.AST]:
        """The code, with the functions, constructors and bindings that it names, and so on."""
        named: list[tuple[str, ast.AST]] = [
            (function.name, function) for function in self.functions
        ]
        named += [(binding.name, binding.statement) for binding in self.bindings]
        for cls in self.classes:
            named += [(cls.name, method) for method in cls.body if _is_constructor(method)]
        found = dict.fromkeys(code)
        new = code
        while new:
            names = names_loaded(*new) - {"__init__"}
            new = [node for name, node in named if name in names and node not in found]
            found |= dict.fromkeys(new)
        return list(found)

    @cached_property
    def worker_code(self) -> list[ast.AST]:
        """The code that may run in a worker, and the statements that make what it reads."""
        methods = list(self._methods_called_unseen())
        return self.with_what_it_uses(
            [
                function
                for function in methods + self._functions_handed_on()
                if not _is_constructor(function) and not names_loaded(function) & _OF_TRAINING
            ]
        )

    @cached_property
    def read_by_workers(self) -> set[str]:
        """The names that `worker_code` reads, and what those stand for in an import."""
        names = names_loaded(*self.worker_code)
        aliases = nodes_of(ast.alias, *self.trees)
        return names | {alias.name for alias in aliases if alias.asname in names}

    @cached_property
    def import_code(self) -> list[ast.AST]:
        """The code that importing the loader's files runs, and the functions that this calls."""
        code: list[ast.AST] = []
        for tree in self.imported:
            code += statements_at_import(tree)
            for node in tree.body:
                code += getattr(node, "decorator_list", [])
        called = names_called(*code)
        return code + [function for function in self.functions if function.name in called]


def _is_constructor(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name in ("__init__", "__post_init__")


def _names_set(statement: ast.stmt) -> set[str]:
    """The variables that the statement sets, or sets an item or an attribute of."""
    if isinstance(statement, ast.AnnAssign) and not statement.value:
        return set()
    own_variables = names_in(nodes_of(ast.comprehension, statement), ast.Store)
    members = nodes_of((ast.Attribute, ast.Subscript), statement)
    changed = [member.value for member in members if isinstance(member.ctx, ast.Store)]
    return (names_in([statement], ast.Store) | names_in(changed)) - own_variables
