import compileall
import os
import sys

import pytest

from tests.support import ROOT, module_from

pytest_plugins = ["pytester"]


def pytest_configure():
    """Probes write no bytecode, so each of them would compile the package again.

    A failure of our own, which users get as "not checked", fails the test that meets it.
    """
    os.environ["LOADERDOCTOR_RAISE_INTERNAL_ERRORS"] = "1"
    for folder in ("loaderdoctor", "fixtures"):
        compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.fixture(autouse=True)
def managers_stay_unimported():
    """That import makes views of a dict picklable, so later tests of them would fail instead."""
    was_imported = "multiprocessing.managers" in sys.modules
    yield
    assert was_imported or "multiprocessing.managers" not in sys.modules, (
        "Start a Manager in a process of its own."
    )


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Turns source into a module. Its factories are probed from a fork, which saves an import."""
    monkeypatch.syspath_prepend(tmp_path)
    written = []

    def write(source):
        written.append(module_from(source, tmp_path))
        return written[-1]

    yield write
    for module in written:
        del sys.modules[module.__name__]


@pytest.fixture
def probes_really_write(tmp_path, monkeypatch):
    """For a test that follows a probe through the files that it writes under `tmp_path`."""
    monkeypatch.setenv("LOADERDOCTOR_WRITABLE", str(tmp_path))
