"""Adding one of the helpers in rules/shared/helpers/ to a file of the user's.

Every name that a helper defines or imports starts with an underscore, so `import *` passes none on.

This file runs in the supervisor.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from functools import cache

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.project import IMPORTING_BY_NAME, Project
from loaderdoctor.repairing.source import NoRepair, SourceFile
from loaderdoctor.repairing.syntax import (
    last_name,
    local_names,
    module_level_names,
    names_in,
    nodes_of,
)
from loaderdoctor.rules.shared.snippets import helper_code, helper_names, joined_helpers

_HEADING = "# Added by `loaderdoctor fix`: these helpers get objects to DataLoader workers."
_MAY_BE_A_MODULE = re.compile(r"^m$|mod(?!el)|lib|pkg|package|plugin|import", re.IGNORECASE)
_TAKING_MODULES = ("getmembers", "dir", "run_path", "exec")
_LISTING_FUNCTIONS = ("globals", "locals", "vars", *_TAKING_MODULES)


def _require_free_names(source: SourceFile, statements: list[ast.stmt]) -> None:
    """Raise NoRepair if the file uses one of the helper's names, or hides a built-in it needs."""
    taken = {*local_names(source.tree), *names_in([source.tree])}
    if source.path.name == "__init__.py":  # A package's modules are its attributes too.
        taken |= {member.name.partition(".")[0] for member in source.path.parent.iterdir()}
    hidden = names_in(statements) & set(vars(builtins)) & module_level_names(source.tree)
    clashes = module_level_names(ast.Module(statements, [])) & taken | hidden
    if clashes:
        raise NoRepair(f"{source.path.name} uses the name {min(clashes)} for something else")


def _require_libraries_imported(source: SourceFile, statements: list[ast.stmt]) -> None:
    """Raise NoRepair unless the file imports, at its top, each library that the helper does.

    Another caller of the file may lack a library, or need it to be imported late.
    """
    for statement in statements:
        if isinstance(statement, ast.Import):
            package = statement.names[0].name
            if package not in sys.stdlib_module_names and package not in source.imported_packages():
                raise NoRepair(f"{source.path.name} has no plain import of {package} at its top")


@cache
def _statements_of(helper: str) -> frozenset[str]:
    """The helper's top-level statements, as normalised code."""
    return frozenset(map(ast.unparse, ast.parse(helper_code(helper)).body))


@cache
def _names_of_functions() -> frozenset[str]:
    trees = [ast.parse(helper_code(helper)) for helper in helper_names()]
    return frozenset(function.name for function in nodes_of(ast.FunctionDef, *trees))


def _helpers_in(tree: ast.Module) -> list[ast.stmt]:
    """The module's top-level statements that came from our helpers."""
    defined = (one.name for one in nodes_of(ast.FunctionDef, tree))
    if _names_of_functions().isdisjoint(defined):  # Comparing its code would be slow.
        return []
    of_helpers = set().union(*map(_statements_of, helper_names()))
    found = [statement for statement in tree.body if ast.unparse(statement) in of_helpers]
    return found if nodes_of(ast.FunctionDef, *found) else []  # An import may be the user's.


def without_helpers(tree: ast.Module) -> ast.Module:
    if not (helpers := _helpers_in(tree)):
        return tree
    return ast.Module([statement for statement in tree.body if statement not in helpers], [])


def add_helpers(source: SourceFile, *names: str) -> None:
    """Add those of the named helpers that the file lacks.

    They go after its first imports and any earlier helpers, so before code that needs them.
    """
    present = set(map(ast.unparse, _helpers_in(source.tree)))
    missing = [name for name in names if not _statements_of(name) <= present]
    if not missing:
        return
    code = joined_helpers(missing, present)
    statements = ast.parse(code).body
    _require_libraries_imported(source, statements)
    _require_free_names(source, statements)
    if present:
        source.insert_after(_helpers_in(source.tree)[-1], code, blank_lines=2)
    else:
        source.add_after_imports(f"{_HEADING}\n{code}")


def _may_be_text_of_a_file(code: ast.expr, tree: ast.Module) -> bool:
    """Whether the expression reads or compiles something, or names a variable that was so made."""
    names = names_in([code])
    functions = nodes_of(ast.FunctionDef, tree)
    scope = next((function for function in functions if code in ast.walk(function)), tree)
    values = [value for target, value, _ in assignments(scope) if last_name(target) in names]
    called = {last_name(call.func) for call in nodes_of(ast.Call, code, *values)}
    return bool(called & {"read", "read_text", "read_bytes", "compile"})


def _listings(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """How, and of what, the code goes through all members, rather than look one up by name."""
    looked_up = {subscript.value for subscript in nodes_of(ast.Subscript, tree)}
    in_functions = set(nodes_of(ast.Call, *nodes_of(ast.FunctionDef, tree)))
    for node in set(nodes_of((ast.Call, ast.Attribute), tree)) - looked_up:
        if isinstance(node, ast.Attribute):
            if node.attr == "__dict__":
                yield "vars", ast.unparse(node.value)
            continue
        function = last_name(node.func)
        if function == "exec" and not (node.args and _may_be_text_of_a_file(node.args[0], tree)):
            continue
        if function in _LISTING_FUNCTIONS and not (function == "locals" and node in in_functions):
            yield function, ast.unparse(node.args[0]) if node.args else ""


def names_for_module(source: SourceFile, tree: ast.Module) -> set[str]:
    """How code may spell the file as a module. In the file itself, `globals()` spells it as ""."""
    stem = source.module_name
    aliases = (
        alias for alias in nodes_of(ast.alias, tree) if alias.name.rpartition(".")[2] == stem
    )
    names = {stem, *(alias.asname for alias in aliases if alias.asname)}
    return names | {""} if tree is source.tree else names


def _hands_module_on(tree: ast.Module, names: set[str]) -> bool:
    """Whether the module itself is used as a value, so that any variable may come to hold it."""
    imported = {alias.asname or alias.name for alias in nodes_of(ast.alias, tree)}
    before_a_dot = {attribute.value for attribute in nodes_of(ast.Attribute, tree)}
    uses = (name for name in nodes_of(ast.Name, tree) if name.id in names & imported)
    return any(use not in before_a_dot for use in uses)


def _parameters_of(names: set[str], tree: ast.Module) -> set[str]:
    """The parameters of the tree's functions and classes that have one of the names."""
    definitions = nodes_of((ast.FunctionDef, ast.ClassDef), tree)
    named = (definition for definition in definitions if definition.name in names)
    return {parameter.arg for parameter in nodes_of(ast.arg, *named)}


def _may_be_in_a_variable(source: SourceFile, tree: ast.Module) -> bool:
    """Whether a variable of the code may hold the file as a module."""
    code = ast.unparse(tree)
    imports_by_name = any(name in code for name in IMPORTING_BY_NAME)
    return imports_by_name or _hands_module_on(tree, names_for_module(source, tree))


def what_helpers_may_change(source: SourceFile, project: Project) -> str:
    """A sentence saying that the user's code and the helpers may come upon each other, or "".

    A registry that is filled from a module's members would take the helpers in too.
    """
    hidden = project.modules_near(source) & sys.stdlib_module_names
    if hidden and "torch" not in source.imported_packages():  # torch imports all that they do.
        return f"The helpers import Python's own modules, and may get your {min(hidden)}.py."
    holders = project.trees_mentioning(source, source.module_name, *IMPORTING_BY_NAME)
    holders = [tree for tree in holders if _may_be_in_a_variable(source, tree)]
    called_by_holders = {last_name(call.func) for call in nodes_of(ast.Call, *holders)}
    for tree in project.trees_mentioning(source, "__dict__", *_LISTING_FUNCTIONS):
        names = names_for_module(source, tree)
        has_module = _may_be_in_a_variable(source, tree)
        parameters = _parameters_of(called_by_holders, tree)
        for function, listed in _listings(without_helpers(tree)):
            # vars is mostly called on parsed arguments, and the others on modules.
            may_be_module = (has_module or listed in parameters) and listed != "args"
            takes_modules = function in _TAKING_MODULES or may_be_module
            is_usual = takes_modules and listed not in ("self", "cls", "")
            if is_usual or listed.rpartition(".")[2] in names or _MAY_BE_A_MODULE.search(listed):
                return (
                    f"Your code may list what {source.path.name} defines, and will find the "
                    "helpers there too."
                )
    return ""
