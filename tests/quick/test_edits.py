"""The edits that remedies make, when they are declined, and how files are written."""

import copy
import os
import stat
import subprocess
import textwrap
from types import SimpleNamespace

import pytest

from loaderdoctor.model import remedies
from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.errors import UsageError
from loaderdoctor.repairing.edits.base import Context
from loaderdoctor.repairing.edits.table import EDITORS
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """`make` gets a function from a piece of a line to its Frame."""
    monkeypatch.chdir(tmp_path)

    def run(source, make, encoding="utf-8"):
        (tmp_path / "data.py").write_bytes((source := textwrap.dedent(source)).encode(encoding))

        def at(piece, function=""):
            return Frame("data.py", source[: source.index(piece)].count("\n") + 1, function, "")

        remedy = make(at)
        return next(EDITORS[type(remedy)](remedy, Context(Project(), lambda: None, False))).project

    return run


def text_of(project):
    (data,) = project.patched.values()
    return data.decode()


def names_of(project):
    exec(text_of(project), names := {"__name__": "data"})
    return names


def move(at):
    return remedies.MoveToModule(at("lambda", "<lambda>"))


def handle(at, name="file"):
    return Place(
        f"dataset.{name}",
        "",
        "file",
        "Rows",
        name,
        True,
        at(f"self.{name} ="),
        owner_at=at("class Rows"),
    )


@pytest.mark.parametrize(
    "body",
    [
        "return lambda x: x * scale  # Kept.",
        "factor = scale  # Kept.\n    return (lambda x, power=1: (x\n        * factor) ** power)",
        "def times(x):\n        # Kept.\n        return x * scale\n\n    return times",
    ],
)
def test_moved_function_keeps_its_variables_and_comments(body, edit):
    make = move if "lambda" in body else lambda at: remedies.MoveToModule(at("def times"))
    project = edit(f"def build(scale):\n    {body}\n", make)
    function = names_of(project)["build"](3)
    assert (
        function(2) == 6 and "<" not in function.func.__qualname__ and "# Kept." in text_of(project)
    )


@pytest.mark.parametrize(
    "body",
    [
        "step = lambda x: x * scale\n    scale = 2",
        "steps = [lambda x: x * one for one in range(scale)]",
        "for one in range(scale):\n        step = lambda x: x * one",
        "step = lambda x, by=scale: x * by",
    ],
)
def test_closure_that_a_partial_would_change_is_declined(body, edit):
    with pytest.raises(NoRepair):
        edit(f"def build(scale):\n    {body}\n", move)


ROWS = """
class Rows:
    def __init__(self, path):
        {init}

    def __getitem__(self, index):
        return {read}
{more}
"""


INDEXED = "self.file = open(path); self.sizes = list(map(len, self.file)); self.file.seek(0)"


def rows(init="self.file = open(path)", read="self.file.read()", more=""):
    return ROWS.format(init=init.replace("; ", "\n        "), read=read, more=more)


@pytest.mark.parametrize(
    "source",
    [
        rows("self.file = open(path, 'w')"),
        rows("self.file = os.open(path, os.O_RDWR | os.O_TRUNC)"),
        rows("self.file = gzip.open(path); self.header = self.file.readline()"),
        rows("self.file = connect(path); self.file.row_factory = dict"),
        rows("self.file = path"),
        rows(INDEXED, "self.file.seek(index, 1)"),
        rows(
            INDEXED, "self.file.seek(index)", "    def rest(self):\n        return list(self.file)"
        ),
        rows(
            "self.file = self.store['x']",
            more="    def __getstate__(self):\n        state = dict(vars(self))\n"
            "        del state['store']\n        return state",
        ),
        rows(read="self.file.write('x')"),
        rows(more="def swap(rows):\n    rows.file = None"),
        rows(more="    def use(self, other):\n        self.file = other"),
        rows("self.file = [open(one) for one in shuffled(path)]"),
        rows("self.file = [open(one, 'w') for one in path]"),
        rows(more="    def __getstate__(self):\n        return self.__dict__"),
    ],
)
def test_handle_that_cannot_safely_be_opened_again_is_declined(source, edit):
    with pytest.raises(NoRepair):
        edit(source, lambda at: remedies.OpenInEachProcess(handle(at)))


@pytest.mark.parametrize(
    "source",
    [
        rows(INDEXED, "self.file.seek(sum(self.sizes[:index]))"),
        rows("self.file = tarfile.open(path); self.members = self.file.getmembers()"),
        rows(
            "self.file = lmdb.open(path); with self.file.begin() as txn:;     self.size = txn.id()"
        ),
    ],
)
def test_handle_that_init_reads_is_opened_again_if_its_position_is_no_matter(source, edit):
    text = text_of(edit(source, lambda at: remedies.OpenInEachProcess(handle(at))))
    assert "def file(self):" in text


def test_list_of_handles_is_opened_again_and_can_be_reset(edit, tmp_path):
    more = "    def close(self):\n        self.file = None"
    source = rows("self.file = [open(one) for one in path]", "self.file[index].read()", more)
    project = edit(source, lambda at: remedies.OpenInEachProcess(handle(at)))
    dataset = names_of(project)["Rows"](["data.py"])
    assert dataset[0] == source == copy.copy(dataset)[0]
    dataset.close()
    assert dataset.file is None


def test_subclass_in_another_file_that_sets_the_handle_is_not_broken(edit, tmp_path):
    (tmp_path / "more.py").write_text(
        "class More(Rows):\n    def use(self, f):\n        self.file = f\n"
    )
    with pytest.raises(NoRepair, match="More in more.py"):
        edit(rows(), lambda at: remedies.OpenInEachProcess(handle(at)))


def test_only_the_test_that_opens_a_lazy_handle_asks_for_the_process(edit):
    more = """
    def open(self):
        if self.file is None:
            self.file = open(self.path)

    def close(self):
        if self.file is None:
            return
        self.file.close()"""
    source = rows("self.path, self.file = path, None", more=more)
    text = text_of(edit(source, lambda at: remedies.OpenInEachProcess(handle(at), for_fork=True)))
    spawned = text_of(edit(text, lambda at: remedies.OpenInEachProcess(handle(at))))
    assert 'state["file"] = None' in spawned
    assert text.count("!= os.getpid()") == 1 and text.endswith(
        more[more.index("    def close") :] + "\n"
    )


def test_part_of_a_local_handle_is_opened_through_it(edit):
    source = rows("self.path = path; store = h5py.File(path, 'r'); self.file = store['rows']")
    text = text_of(edit(source, lambda at: remedies.OpenInEachProcess(handle(at))))
    assert 'h5py.File(self.path, "r")["rows"]' in text and "store" not in text


@pytest.mark.parametrize(
    "read", ["index > 99 and self.args.run", "vars(self.args)['run']", "log(self.args)"]
)
def test_member_that_a_rare_sample_may_read_stays_in_the_pickle(read, edit):
    def leave_out(at):
        return remedies.LeaveOutOfPickle(
            Place(
                "dataset.args.run",
                "",
                "tracker",
                "Rows",
                "args",
                False,
                at("self.args"),
                owner_at=at("class"),
            )
        )

    with pytest.raises(NoRepair, match="may need it"):
        edit(rows("self.args = path", read, "def log(args):\n    args.run.log()"), leave_out)


STREAM = """
class Rows:
    def __iter__(self):
        {before}
        for name in "abcd":
            {inside}
"""


@pytest.mark.parametrize(
    ("before", "inside", "by_loop"),
    [("pass", "yield name", True), ("seen = ''", "seen += name\n            yield seen", False)],
)
def test_loop_is_shared_out_only_if_its_passes_are_independent(before, inside, by_loop, edit):
    project = edit(
        STREAM.format(before=before, inside=inside),
        lambda at: remedies.ShardStream(at("def __iter__")),
    )
    names = names_of(project)
    whole = list(names["Rows"]())
    names["get_worker_info"] = lambda: SimpleNamespace(id=1, num_workers=2)
    assert list(names["Rows"]()) == whole[1::2] and len(whole) == 4
    assert ("_all_samples" not in text_of(project)) == by_loop


def test_stream_that_shuffles_is_not_shared_out(edit):
    with pytest.raises(NoRepair, match="shuffle"):
        edit(
            STREAM.format(before="shuffle(self.names)", inside="yield name"),
            lambda at: remedies.ShardStream(at("def __iter__")),
        )


def test_stored_sample_is_copied_before_it_changes(edit):
    source = rows(
        "self.rows = [[1]]",
        "double(self.rows[index])",
        "def double(row):\n    row[0] *= 2\n    return row",
    )
    dataset = names_of(edit(source, lambda at: remedies.CopyBeforeChange(handle(at, "rows"))))[
        "Rows"
    ](None)
    assert dataset[0] == dataset[0] == [2]


LATIN = "#!/usr/bin/env python\r\n# coding: latin-1\r\n"
LATIN += "def build(scale):\r\n\treturn lambda x: x * scale  # \xe9"


@pytest.mark.parametrize("mode", [0o750, 0o444])
def test_writing_keeps_encoding_line_ends_mode_and_links(mode, edit, tmp_path):
    (tmp_path / "data.py").symlink_to(real := tmp_path / "real.py")
    project = edit(LATIN, move, "latin-1")
    real.chmod(mode)
    project.write()
    data = real.read_bytes()
    assert data.startswith(b"#!/usr/bin/env python\r\n# coding: latin-1\r\n") and data.endswith(
        b"# \xe9"
    )
    assert data.count(b"\n") == data.count(b"\r\n") and b"partial(" in data
    assert stat.S_IMODE(real.stat().st_mode) == mode and (tmp_path / "data.py").is_symlink()
    assert sorted(os.listdir()) == ["data.py", "real.py"]


def test_diff_applies_to_a_file_with_a_mark_and_no_last_line_end(edit, tmp_path):
    project = edit("def build(scale):\n    return lambda x: x * scale", move, "utf-8-sig")
    subprocess.run(["git", "apply"], input=project.diff_from(Project()).encode(), check=True)
    assert [(tmp_path / "data.py").read_bytes()] == list(project.patched.values())


def test_file_that_changed_meanwhile_is_refused(edit, tmp_path):
    project, file = edit("step = lambda x: x\n", move), tmp_path / "data.py"
    file.write_text("# Mine.\n")
    before = file.read_bytes()
    with pytest.raises(UsageError, match="changed meanwhile"):
        project.write()
    assert (file.read_bytes(), os.listdir()) == (before, ["data.py"])


def test_installed_package_is_never_edited(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "data.py").write_text("")
    with pytest.raises(NoRepair, match="not a file of your project"):
        Project().source(Frame(str(folder / "data.py"), 1, "", ""))
