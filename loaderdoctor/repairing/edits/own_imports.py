"""How the user's files import each other, and so which of them a spawned worker imports.

It runs in the supervisor.
"""

import ast
from pathlib import Path

from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.project import files_imported_by
from loaderdoctor.repairing.syntax import statements_at_import


def _is_only_for_types(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.dump(statement.test)


def _top_level(tree: ast.Module) -> ast.Module:
    """The statements that importing the file runs."""
    statements = statements_at_import(tree)
    return ast.Module([one for one in statements if not _is_only_for_types(one)], [])


def _reached_from(start: Path, imports: dict[Path, set[Path]]) -> set[Path]:
    found = [start]
    for path in found:  # The list grows as it is read.
        found += imports.get(path, set()).difference(found)
    return set(found)


def _folder_above_packages(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


class Imports:
    """The imports among the files of a program."""

    def __init__(self, files: dict[Path, ast.Module], repaired: Path, sources: set[Path]) -> None:
        """`sources` are the files that the loader is made from, which a spec may name."""
        self._files = files
        self._repaired = repaired
        self._imported_by = {
            path: set(files_imported_by(path, tree)) - {path} for path, tree in files.items()
        }
        self._never_imported = files.keys() - set[Path]().union(*self._imported_by.values())
        self._scripts = [
            path
            for path, tree in files.items()
            if path in sources & self._never_imported or any(map(is_main_guard, tree.body))
        ]

    def own_top_names(self) -> set[str]:
        """The names by which an absolute import means the user's code. utils/torch.py has none."""
        here = Path.cwd().resolve()
        starts = [*self._scripts, self._repaired]
        roots = {here, here / "src", *map(_folder_above_packages, starts)}
        roots.update(script.parent for script in self._scripts)
        inside = ((path, root) for path in self._files for root in roots if root in path.parents)
        return {path.relative_to(root).parts[0].removesuffix(".py") for path, root in inside}

    def late_files(self) -> set[Path]:
        """A worker imports only the script and the repaired file, and what their top levels do."""
        at_top = {
            path: set(files_imported_by(path, _top_level(tree)))
            for path, tree in self._files.items()
        }
        early: set[Path] = set()
        late_for_a_script: set[Path] = set()
        for script in self._scripts:
            # Spawn does not run a package's __main__.py again.
            at_first = set() if script.name == "__main__.py" else _reached_from(script, at_top)
            if script in self._never_imported:  # Another may only be a module with a guard.
                early |= at_first
            late_for_a_script |= _reached_from(script, self._imported_by) - at_first
        late = self._files.keys() - early | late_for_a_script
        return late - _reached_from(self._repaired, at_top)
