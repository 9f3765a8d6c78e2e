import textwrap
from pathlib import Path

import pytest

from loaderdoctor.model.code import Frame
from loaderdoctor.repairing.edits.base import Context
from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.edits.table import EDITORS
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from tests.quick.sample_programs import DATA, with_usual_imports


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


@pytest.fixture
def warning_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def warning(top="", read="index", method="", bottom="", other="", runs=()):
        Path("other.py").write_text(with_usual_imports(other))
        text = with_usual_imports(DATA.format(top=top, read=read, method=method, bottom=bottom))
        Path("data.py").write_text(text)
        return what_sending_may_change(
            SourceFile(tmp_path / "data.py", text.encode()), Project(), runs
        )

    return warning
