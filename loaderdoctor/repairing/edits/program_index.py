"""The files of a program, and what they define, import and call. It runs in the supervisor."""

import ast
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from loaderdoctor.objects.source import assignments, is_main_guard
from loaderdoctor.repairing.edits.own_imports import Imports
from loaderdoctor.repairing.edits.scopes import Scopes
from loaderdoctor.repairing.project import TAKING_A_CONFIGURED_NAME
from loaderdoctor.repairing.source import module_name_of
from loaderdoctor.repairing.syntax import (
    DEFINITIONS,
    last_name,
    local_names,
    names_called,
    names_in,
    names_loaded,
    nodes_of,
    own_nodes,
    statements_at_import,
)

_TAKING_A_TYPE = ("super", "isinstance", "issubclass")


class Binding(NamedTuple):
    """A variable of a module or a class, and a statement that sets it or a part of it at import."""

    name: str
    statement: ast.stmt


class ProgramIndex:
    """The files that a loader's program has imported, and those of the loader's other callers.

    All are searched alike, since any of those programs may start workers once the repair is made.
    """

    def __init__(
        self,
        imported: dict[Path, ast.Module],
        callers: dict[Path, ast.Module],
        imports: Imports,
        has_all_callers: bool,
    ) -> None:
        self.has_all_callers = has_all_callers
        files = imported | callers
        self.imported_late = [files[path] for path in sorted(imports.late_files())]
        self._own_modules = imports.own_top_names()
        self.callers = list(callers.values())
        self.files = files
        self.module_names = set(map(module_name_of, files))
        self.trees = list(files.values())
        self.functions = nodes_of(ast.FunctionDef, *self.trees)
        self.classes = nodes_of(ast.ClassDef, *self.trees)
        self.main_guards = [one for tree in self.trees for one in tree.body if is_main_guard(one)]

    @cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.trees, self._own_modules)

    def family_of(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The class, with those of the user's that it derives from and that derive from it."""
        bases, derived = [cls], [cls]
        for member in bases:  # The lists grow as they are read.
            names = names_loaded(*member.bases)
            bases += [one for one in self.classes if one.name in names and one not in bases]
        for member in derived:
            heirs = (one for one in self.classes if member.name in names_loaded(*one.bases))
            derived += [one for one in heirs if one not in derived]
        return bases + derived[1:]

    def tree_of(self, variable: ast.Name) -> ast.Module:
        """The file that this use of a variable is in."""
        return self._trees_by_variable[variable]

    @cached_property
    def _trees_by_variable(self) -> dict[ast.Name, ast.Module]:
        return {variable: tree for tree in self.trees for variable in nodes_of(ast.Name, tree)}

    @cached_property
    def values_by_variable(self) -> dict[tuple[ast.Module, str], list[ast.expr]]:
        """What each file assigns to each of its variables."""
        values = defaultdict(list)
        for tree in self.trees:
            for target, value, _ in assignments(tree):
                if isinstance(target, ast.Name):
                    values[tree, target.id].append(value)
        return values

    @cached_property
    def calls_by_name(self) -> dict[str, list[tuple[ast.Call, ast.Module]]]:
        """The calls of each bare name, with the files that they are in."""
        calls = defaultdict(list)
        for tree in self.trees:
            for call in nodes_of(ast.Call, tree):
                calls[last_name(call.func)].append((call, tree))
        return calls

    def with_functions_called(
        self, code: Sequence[ast.AST], left_out: Collection[str] = ()
    ) -> list[ast.AST]:
        """The code, the functions that it calls, and so on, but for those named in `left_out`."""
        found = list(code)
        for caller in found:  # The list grows as it is read.
            called = names_called(caller).difference(left_out)
            found += [one for one in self.functions if one.name in called and one not in found]
        return found

    @cached_property
    def variables(self) -> set[str]:
        """The names of all variables and parameters."""
        parameters = {parameter.arg for parameter in nodes_of(ast.arg, *self.trees)}
        return names_in(self.trees, ast.Store) | parameters

    @cached_property
    def enums(self) -> list[ast.ClassDef]:
        return [cls for cls in self.classes if "Enum" in " ".join(map(ast.unparse, cls.bases))]

    @cached_property
    def line_count(self) -> int:
        return sum(tree.body[-1].end_lineno or 0 for tree in self.trees if tree.body)

    @cached_property
    def class_names(self) -> set[str]:
        """How the code may spell one of its classes."""
        own = {cls.name for cls in self.classes}
        return self._with_aliases(own | {"cls", "__class__"})

    @cached_property
    def holder_names(self) -> set[str]:
        """How the code may spell a module or a class, whose members a pickle leaves behind."""
        return self._with_aliases(self.module_names) | self.class_names

    @cached_property
    def _names_by_library(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = defaultdict(set)
        for statement in nodes_of((ast.Import, ast.ImportFrom), *self.trees):
            for alias in statement.names:
                library = (getattr(statement, "module", None) or alias.name).partition(".")[0]
                if library not in self._own_modules and not getattr(statement, "level", 0):
                    names[library].update(local_names(alias))
        return dict(names)

    def names_from_libraries(self, libraries: Collection[str]) -> set[str]:
        """The names that the code imports from these libraries."""
        return {name for library in libraries for name in self._names_by_library.get(library, ())}

    def names_from_libraries_but(self, known: set[str]) -> set[str]:
        """The names that the code imports from libraries other than the `known` ones."""
        return self.names_from_libraries(self._names_by_library.keys() - known)

    def _with_aliases(self, names: set[str]) -> set[str]:
        return names | {
            str(one.asname) for one in self._aliases if one.name.split(".")[-1] in names
        }

    @cached_property
    def bindings(self) -> list[Binding]:
        """What a spawned worker makes anew as it imports the files."""
        holders: list[ast.Module | ast.ClassDef] = [*self.trees, *self.classes]
        return [
            Binding(name, statement)
            for holder in holders
            for statement in statements_at_import(holder)
            for name in _names_set(statement)
        ]

    @cached_property
    def names_used_as_values(self) -> set[str]:
        """The names that are used for more than a call, a member, a base class or a type."""
        calls = nodes_of(ast.Call, *self.trees)
        harmless: set[ast.AST] = {use.value for use in nodes_of(ast.Attribute, *self.trees)}
        harmless |= {call.func for call in calls}
        harmless |= {base for cls in self.classes for base in cls.bases}
        types = [one.annotation for one in nodes_of((ast.arg, ast.AnnAssign), *self.trees)]
        types += [function.returns for function in self.functions]
        for call in calls:
            if last_name(call.func) in _TAKING_A_TYPE:
                types += call.args
        harmless.update(nodes_of(ast.AST, *filter(None, types)))
        uses = [
            one for one in nodes_of((ast.Name, ast.Attribute), *self.trees) if one not in harmless
        ]
        on_self = [use for use in uses if ast.unparse(use).startswith("self.")]
        fields = {last_name(use) for use in on_self if isinstance(use.ctx, ast.Store)}
        return set(map(last_name, set(uses) - set(on_self))) | set(map(last_name, on_self)) - fields

    @cached_property
    def looks_up_members_by_name(self) -> bool:
        """Whether the code may take a member of a module or a class by a name in a string."""
        if names_in(self.trees) & {"globals", "eval"}:
            return True
        if names_called(*self.trees) & TAKING_A_CONFIGURED_NAME:
            return True
        uses = nodes_of(ast.Attribute, *self.trees)
        holders = [use.value for use in uses if use.attr == "__dict__"]
        for call in nodes_of(ast.Call, *self.trees):
            if last_name(call.func) in ("getattr", "vars"):
                holders += call.args[:1]
        return any(
            last_name(holder) in self.holder_names or "sys.modules" in ast.unparse(holder)
            for holder in holders
        )

    def _with_originals(self, names: set[str]) -> set[str]:
        """The names, and what those stand for that an import has given."""
        return names | {alias.name for alias in self._aliases if alias.asname in names}

    @cached_property
    def _aliases(self) -> list[ast.alias]:
        return [alias for alias in nodes_of(ast.alias, *self.trees) if alias.asname]


def _names_set(statement: ast.stmt) -> set[str]:
    """The variables that the statement sets, or sets an item or an attribute of.

    What it defines or imports counts too, if a condition chooses that.
    """
    if isinstance(statement, ast.AnnAssign) and not statement.value:
        return set()
    own_variables = names_in(nodes_of(ast.comprehension, statement), ast.Store)
    members = nodes_of((ast.Attribute, ast.Subscript), statement)
    changed = [member.value for member in members if isinstance(member.ctx, ast.Store)]
    names = (names_in([statement], ast.Store) | names_in(changed)) - own_variables
    for choice in nodes_of(ast.If, statement):
        chosen = (node for node in own_nodes(choice) if isinstance(node, (ast.alias, *DEFINITIONS)))
        names.update(getattr(node, "asname", None) or node.name for node in chosen)
    return names
