"""Adding one of the helpers in rules/shared/helpers/ to a file of the user's.

Every name that a helper defines or imports starts with an underscore, so `import *` passes none on.
"""

import ast
import builtins
import sys

from loaderdoctor.repairing.source import (
    NoRepair,
    SourceFile,
    local_names,
    module_level_names,
    names_in,
)
from loaderdoctor.rules.shared.snippets import helper_code


def _require_free_names(source: SourceFile, statements: list[ast.stmt]) -> None:
    """Its own names must be new to the file, and the built-in ones must not be hidden."""
    taken = {*local_names(source.tree), *names_in([source.tree])}
    hidden = names_in(statements) & set(vars(builtins)) & module_level_names(source.tree)
    clashes = module_level_names(ast.Module(statements, [])) & taken | hidden
    if clashes:
        raise NoRepair(f"{source.path.name} uses the name {min(clashes)} for something else")


def _require_libraries_imported(source: SourceFile, statements: list[ast.stmt]) -> None:
    """Another caller of the file may lack a library, or need it to be imported late."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            package = statement.names[0].name
            if package not in sys.stdlib_module_names and package not in source.imported_packages():
                raise NoRepair(f"{source.path.name} does not import {package} at its top")


def add_helpers(source: SourceFile, *names: str) -> None:
    """Straight after the file's first imports, so that they exist before any code needs them."""
    present = {ast.dump(statement) for statement in source.tree.body}
    for name in names:
        code = helper_code(name)
        statements = ast.parse(code).body
        if all(ast.dump(statement) in present for statement in statements):
            continue
        _require_libraries_imported(source, statements)
        _require_free_names(source, [one for one in statements if ast.dump(one) not in present])
        source.add_after_imports(code)
