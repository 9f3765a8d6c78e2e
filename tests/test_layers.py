"""Imports point down this list, and no module reaches itself through others."""

import ast
import graphlib

from tests.support import ROOT

LAYERS = [
    *("__main__", "cli", "pytest_plugin", "testing", "api", "python_face", "result", "throughput"),
    *("probe.supervisor", "probe.keeper", "probe.preload", "probe.command"),
    *("probe.bench", "probe.check", "probe.runtime", "probe"),
    *("rules", "render", "targets", "pickling", "objects", "internals", "machine", "model"),
]
PACKAGE = ROOT / "loaderdoctor"
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
}


def imported_by(module):
    """Inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if name.startswith("loaderdoctor."):
                    name = name.removeprefix("loaderdoctor.")
                    yield name if name in FILES else name.rpartition(".")[0]


def layer(module):
    return next(at for at, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def test_imports_point_down():
    pairs = ((module, other) for module in FILES for other in imported_by(module))
    assert [(module, other) for module, other in pairs if layer(other) < layer(module)] == []


def test_no_import_cycles():
    order = graphlib.TopologicalSorter({module: set(imported_by(module)) for module in FILES})
    assert set(order.static_order()) == set(FILES)
