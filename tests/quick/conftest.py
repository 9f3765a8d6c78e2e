import textwrap

import pytest

from loaderdoctor.model.code import Frame
from loaderdoctor.repairing.edits.base import Context
from loaderdoctor.repairing.edits.table import EDITORS
from loaderdoctor.repairing.project import Project


@pytest.fixture
def propose(tmp_path, monkeypatch):
    """`make` gets a function from a piece of a line to its Frame, and returns the remedy."""
    monkeypatch.chdir(tmp_path)

    def run(source, make, encoding="utf-8"):
        (tmp_path / "data.py").write_bytes((source := textwrap.dedent(source)).encode(encoding))

        def at(piece, function=""):
            return Frame("data.py", source[: source.index(piece)].count("\n") + 1, function, "")

        remedy = make(at)
        context = Context(Project(), lambda: None, False)
        proposal = next(EDITORS[type(remedy)](remedy, context))
        return proposal._replace(changes=remedy.changes + proposal.changes)

    return run


@pytest.fixture
def edit(propose):
    return lambda *arguments: propose(*arguments).project
