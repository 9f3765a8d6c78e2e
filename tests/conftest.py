import sys

import pytest

from tests.support import module_from

pytest_plugins = ["pytester"]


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
