"""The user's modules that the main process imports, and that a spawned worker may not.

It runs in the supervisor.
"""

import ast
from pathlib import Path

from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.project import files_imported_by
from loaderdoctor.repairing.syntax import DEFINITIONS

_Imports = dict[Path, set[Path]]


def _top_level(tree: ast.Module) -> ast.Module:
    """The statements that importing the file runs."""
    statements = []
    for statement in tree.body:
        is_for_types = isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.dump(statement.test)
        if not (isinstance(statement, DEFINITIONS) or is_main_guard(statement) or is_for_types):
            statements.append(statement)
    return ast.Module(statements, [])


def _reached_from(start: Path, imports: _Imports) -> set[Path]:
    found = [start]
    for path in found:  # The list grows as it is read.
        found += imports.get(path, set()).difference(found)
    return set(found)


def files_imported_late(
    files: dict[Path, ast.Module], repaired: Path, sources: set[Path]
) -> set[Path]:
    """A worker imports the script and the `repaired` file, and what their top levels import.

    `sources` are the files that the loader is made from. One that nothing imports is a script too.
    """
    ever = {path: set(files_imported_by(path, tree)) - {path} for path, tree in files.items()}
    at_top = {path: set(files_imported_by(path, _top_level(tree))) for path, tree in files.items()}
    never_imported = files.keys() - set[Path]().union(*ever.values())
    early: set[Path] = set()
    late_for_a_script: set[Path] = set()
    for path in never_imported:
        if path in sources or any(map(is_main_guard, files[path].body)):
            # Spawn does not run a package's __main__.py again.
            at_first = set() if path.name == "__main__.py" else _reached_from(path, at_top)
            early |= at_first
            late_for_a_script |= _reached_from(path, ever) - at_first
    return (files.keys() - early | late_for_a_script) - _reached_from(repaired, at_top)
