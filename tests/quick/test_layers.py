"""Imports point down this list, and no module reaches itself through others."""

import ast
import configparser
import graphlib
import re

import pytest

from tests.support import ROOT

LAYERS = [
    *("__main__", "cli", "pytest_plugin", "testing", "api", "operations"),
    *("debugging", "python_calls", "result"),
    *(
        "watching",
        "repairing",
        "benchmarking",
        "checking",
        "probe",
        "hooking",
        "process",
        "rules",
        "render",
        "targets.target",
    ),
    *("targets.live", "frameworks", "targets", "pickling", "objects"),
    # It imports neither torch nor anything above, so every layer may use it.
    "frameworks.pytorch.tensors",
    "private_files",
    "frameworks.pytorch.scripted_saves",
    "frameworks.pytorch.shared_storages",
    *("internals", "machine", "model"),
]
PACKAGE = ROOT / "loaderdoctor"
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
}


def imported_by(module):
    """Inside functions too, but not for type annotations alone."""
    for_types = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            for_types.update(node.body)
        if isinstance(node, (ast.Import, ast.ImportFrom)) and node not in for_types:
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if name.startswith("loaderdoctor."):
                    name = name.removeprefix("loaderdoctor.")
                    yield name if name in FILES else name.rpartition(".")[0]


def layer(module):
    return LAYERS.index(
        max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len)
    )


def test_imports_point_down():
    pairs = ((module, other) for module in FILES for other in imported_by(module))
    assert [(module, other) for module, other in pairs if layer(other) < layer(module)] == []


def test_no_import_cycles():
    order = graphlib.TopologicalSorter({module: set(imported_by(module)) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def uses_of_torch(source):
    """Imports of any kind, and look-ups in sys.modules, which lead to its private names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom, ast.Subscript, ast.Call)) and re.match(
            r"(from|import( .*,)?) (torch|paddle|mindspore)\b"
            r"|[\w.]*(modules(\[|\.get\()|(import_module|__import__|resolve_name)\()f?'(torch|paddle|mindspore)\b",
            code := ast.unparse(node),
        ):
            yield code


def test_only_frameworks_imports_a_framework():
    users = {name for name, file in FILES.items() if any(uses_of_torch(file.read_text("utf-8")))}
    outside = {name for name in users if not name.startswith("frameworks.")}
    assert users and not outside, f"Move the use of a framework in {outside} to frameworks/."


@pytest.mark.parametrize(
    "source",
    [
        "import os, torch.cuda",
        "def late():\n    from torch.utils.data import _utils",
        "sys.modules['torch']._C",
        "sys.modules.get('torch.distributed')",
        "importlib.import_module('torch')",
    ],
)
def test_each_way_to_torch_is_seen(source):
    assert any(uses_of_torch(source))


def test_every_folder_is_a_package_that_a_wheel_would_hold():
    assert [file for file in FILES.values() if not file.with_name("__init__.py").exists()] == []


def test_install_without_torch_names_every_other_requirement():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = set(re.findall(r"^[\w-]+", config["options"]["install_requires"], re.MULTILINE))
    named = re.search(
        r"--no-deps \. && pip install (.*)", (ROOT / "docs/frameworks.md").read_text()
    )
    assert set(named[1].split()) == required - {"torch"}
