"""Adding one of the helpers in rules/shared/helpers/ to a file of the user's."""

import ast
import builtins

from loaderdoctor.repairing.source import (
    NoRepair,
    SourceFile,
    local_names,
    module_level_names,
    names_in,
)
from loaderdoctor.rules.shared.snippets import helper_code


def _is_present(source: SourceFile, statements: list[ast.stmt]) -> bool:
    own = {ast.dump(statement) for statement in source.tree.body}
    return all(ast.dump(statement) in own for statement in statements)


def _require_free_names(source: SourceFile, statements: list[ast.stmt]) -> None:
    """Its own names must be new to the file, and the built-in ones must not be hidden."""
    taken = {*local_names(source.tree), *names_in([source.tree])}
    hidden = names_in(statements) & set(vars(builtins)) & module_level_names(source.tree)
    clashes = module_level_names(ast.Module(statements, [])) & taken | hidden
    if clashes:
        raise NoRepair(f"{source.path.name} uses the name {min(clashes)} for something else")


def add_helper(source: SourceFile, name: str) -> None:
    """Straight after the file's first imports, so that it exists before any code that needs it."""
    code = helper_code(name)
    statements = ast.parse(code).body
    imports = [one for one in statements if isinstance(one, (ast.Import, ast.ImportFrom))]
    rest = statements[len(imports) :]
    if _is_present(source, rest):
        return
    _require_free_names(source, rest)
    for statement in imports:
        for alias in statement.names:
            source.require_import(getattr(statement, "module", None), alias.name)
    source.add_after_imports("\n".join(code.splitlines()[rest[0].lineno - 1 :]))
