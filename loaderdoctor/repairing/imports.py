"""The imports at the top of a user's file: which they are, their order, and the names they give.

It runs in the supervisor.
"""

import ast
import sys
from typing import NamedTuple

from loaderdoctor.repairing.syntax import DEFINITIONS, nodes_of


class ImportOrder(NamedTuple):
    """The key by which import statements are sorted."""

    is_third_party: bool
    is_from_import: bool
    module: str


def import_order(node: ast.Import | ast.ImportFrom) -> ImportOrder:
    dots = "." * getattr(node, "level", 0)
    module = dots + (getattr(node, "module", None) or node.names[0].name)
    return ImportOrder(
        is_third_party=module.partition(".")[0] not in sys.stdlib_module_names,
        is_from_import=isinstance(node, ast.ImportFrom),
        module=module,
    )


def leading_imports(tree: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    """The top-level imports ahead of the first definition, or of a lambda that follows one."""
    found: list[ast.Import | ast.ImportFrom] = []
    for node in tree.body:
        lambdas = nodes_of(ast.Lambda, node)
        if isinstance(node, DEFINITIONS) or (found and lambdas):
            break
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            found.append(node)
    return found


def present_spelling(tree: ast.Module, module: str, name: str | None) -> str | None:
    """How the leading imports let code write the module or the name, if they do."""
    through_module = None
    for node in leading_imports(tree):
        for alias in node.names:
            bound = alias.asname or alias.name
            if isinstance(node, ast.ImportFrom):
                if (node.level, node.module, alias.name) == (0, module, name):
                    return bound
            elif alias.name == module and not through_module:
                through_module = f"{bound}.{name}" if name else bound
    return through_module
