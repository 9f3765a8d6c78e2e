"""Imports point down this list, so the package has no cycles between its parts."""

import ast

from tests.support import ROOT

LAYERS = [
    *("__main__", "cli", "pytest_plugin", "testing", "api", "result"),
    *("throughput", "probe", "rules", "render", "targets", "pickling"),
    *("objects", "internals", "machine", "model"),
]


def test_imports_point_down():
    package, upwards = ROOT / "loaderdoctor", []
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = LAYERS.index(file.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("loaderdoctor"):
                layer = (node.module.split(".")[1:] or [node.names[0].name])[0]
                if LAYERS.index(layer) < own:
                    upwards.append((file.name, node.module))
    assert upwards == []
