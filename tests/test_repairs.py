"""`fix` from end to end: real workers check each patched copy."""

import shutil
import subprocess
import sys

import pytest

import loaderdoctor
from loaderdoctor.render import html
from tests.support import ROOT, cli, cli_json, example, torchrun


def repaired(report):
    return [(repair["rule"], repair["path"]) for repair in report["repairs"]]


def test_diff_is_printed_applies_with_git_and_a_second_run_changes_nothing(tmp_path):
    source = (
        (ROOT / "fixtures/video.py").read_bytes().replace(b"\n", b"\r\n").replace(b"    ", b"\t")
    )
    (file := tmp_path / "video.py").write_bytes(source)
    done = cli("fix", "video:Frames", "--output-file", tmp_path / "report.txt", cwd=tmp_path)
    assert (done.returncode, file.read_bytes()) == (0, source)
    assert {file.name for file in tmp_path.iterdir()} == {"video.py", "report.txt"}
    subprocess.run(["git", "apply", "report.txt"], cwd=tmp_path, check=True)
    patched = file.read_bytes()
    assert patched.count(b"\n") == patched.count(b"\r\n") and b"\n    " not in patched
    code, report = cli_json("fix", "video:Frames", "--apply", cwd=tmp_path)
    assert (code, report["repairs"], report["findings"], file.read_bytes()) == (0, [], [], patched)


def test_tracker_script_is_repaired_in_place(tmp_path):
    script = shutil.copy(ROOT / "fixtures/train.py", tmp_path)
    command = "--", sys.executable, script, "--tracker"
    code, report = cli_json("fix", "--apply", *command, cwd=tmp_path)
    assert (code, repaired(report)) == (1, [("unloadable", "dataset.args.run")])
    code, report = cli_json("fix", "--apply", "--unsafe", *command, cwd=tmp_path)
    assert repaired(report) == [("unpicklable", "dataset.scale")]
    assert (code, report["fixing"]["written"]) == (0, ["train.py"])
    assert cli("check", "--start-method=spawn", *command, cwd=tmp_path).returncode == 0
    assert [file.name for file in tmp_path.iterdir()] == ["train.py"]


def test_main_guard(tmp_path):
    (tmp_path / "train.py").write_text(example("unguarded-main", "Faulty"))
    command = "--", sys.executable, "train.py"
    code, report = cli_json("fix", "--apply", "--unsafe", *command, cwd=tmp_path)
    assert (code, repaired(report)) == (0, [("unguarded-main", None)])
    assert 'if __name__ == "__main__":' in (tmp_path / "train.py").read_text()


def test_set_epoch_under_torchrun(tmp_path):
    source = (ROOT / "fixtures/train.py").read_text().replace("sampler.set_epoch(epoch)", "pass")
    (tmp_path / "train.py").write_text(
        source.replace("validation.scale = lambda clip: clip / 255", "del validation").replace(
            "DataLoader(validation, 4)", "[]"
        )
    )
    code, report = cli_json("fix", "--unsafe", "--", *torchrun(2), "train.py", cwd=tmp_path)
    assert (code, repaired(report)) == (0, [("epoch-not-set", "sampler")])
    assert "train_loader.sampler.set_epoch(epoch)" in report["repairs"][0]["diff"]


def test_unsafe_repair_needs_the_flag_and_says_what_changes(write_module):
    module = write_module(example("duplicate-rng", "Faulty"))
    report = loaderdoctor.fix(module.build, apply=True)
    assert not report.ok and "`unsafe=True`" in report.fixing.declined[0].reason
    report = loaderdoctor.fix(module.build, unsafe=True)
    (repair,) = report.repairs
    assert report.ok and not repair.safe and "other random numbers" in repair.changes
    assert 'class="added">+' in html.render(report)


STEP = """
from decimal import Decimal

class Lines:
    def __init__(self):
        self.step = lambda index: index

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {sample}

def build():
    from torch.utils.data import DataLoader
    return DataLoader(Lines(), 4, collate_fn=list)
"""


@pytest.mark.parametrize(
    ("sample", "reason"),
    [("Decimal(len(self.step.__code__.co_name))", "gave other"), ("lambda: 1", "")],
    ids=["a Decimal that depends on what is renamed", "a value with no pickle"],
)
def test_change_is_refused_unless_the_samples_are_shown_to_be_the_same(
    sample, reason, write_module
):
    module = write_module(STEP.format(sample=sample))
    report = loaderdoctor.fix(module.build, unsafe=True, select="unpicklable", patience=2)
    assert report.repairs == ()
    assert (reason or "cannot be compared") in report.fixing.declined[0].reason


def test_repair_is_not_proved_while_another_culprit_keeps_workers_from_starting(write_module):
    source = STEP.format(sample="self.step(index) + self.source.gi_running")
    source = source.replace("index\n", "index\n        self.source = (n for n in ())\n", 1)
    report = loaderdoctor.fix(write_module(source).build, unsafe=True)
    reasons = {declined.path: declined.reason for declined in report.fixing.declined}
    assert report.repairs == () and "still keep workers from starting" in reasons["dataset.step"]


def test_command_that_changes_its_folder_is_repaired(tmp_path):
    (tmp_path / "src").mkdir()
    source = (
        STEP.format(sample="self.step(index)") + "if __name__ == '__main__':\n    list(build())\n"
    )
    (tmp_path / "src/train.py").write_text(source)
    command = "sh", "-c", 'cd src && "$0" train.py', sys.executable
    code, report = cli_json("fix", "--apply", "--unsafe", "--", *command, cwd=tmp_path)
    assert (code, report["fixing"]["written"]) == (0, ["src/train.py"])


def test_repair_that_uncovers_a_fault_with_no_repair_is_taken_back(write_module):
    module = write_module(
        """
SCALE = 1

class Scaled:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.shift(index) * SCALE

def build():
    global SCALE
    SCALE = 2
    scaled = Scaled()
    scaled.shift = lambda number: number + 1
    return scaled
"""
    )
    report = loaderdoctor.fix(module.build, unsafe=True)
    assert report.repairs == () and "state-lost" in report.fixing.declined[0].reason
    assert not any(finding.fix_code for finding in report.findings)


def test_object_that_exists_already_is_refused():
    with pytest.raises(loaderdoctor.UsageError, match="patched copy"):
        loaderdoctor.fix([1, 2, 3])


CURSOR = """
import sqlite3

class Rows:
    def __init__(self):
        self.connection = sqlite3.connect("rows.db")
        self.cursor = self.connection.cursor()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.cursor.execute("select ?", (index,)).fetchone()[0]
"""


def test_one_repair_serves_a_connection_and_its_cursor(tmp_path):
    (tmp_path / "rows.py").write_text(CURSOR)
    (tmp_path / "rows.db").touch()
    code, report = cli_json("fix", "rows:Rows", "--unsafe", cwd=tmp_path)
    assert (code, report["findings"], report["repairs"][-1]["safe"]) == (0, [], False)


def test_output_of_the_target_is_not_shown_again_for_the_proof(tmp_path):
    source = CURSOR + "def build():\n    print('Building the rows')\n    return Rows()"
    (tmp_path / "data.py").write_text(source)
    (tmp_path / "rows.db").touch()
    checked = cli("check", "data:build", cwd=tmp_path)
    fixed = cli("fix", "--unsafe", "data:build", cwd=tmp_path)
    assert "ready to write" in fixed.stdout
    assert 0 < fixed.stderr.count("Building the rows") <= checked.stderr.count("Building the rows")


@pytest.mark.parametrize(
    ("library", "opening", "reading"),
    [
        ("sqlite3", "connect('rows.db')", "execute('select 1').fetchone()[0]"),
        ("lmdb", "open('rows', readonly=True, lock=False)", "stat()['entries']"),
    ],
)
def test_reducer_is_proved_for_a_class_that_the_view_replaces(library, opening, reading, tmp_path):
    pytest.importorskip("lmdb").open(str(tmp_path / "rows")).close()
    (tmp_path / "data.py").write_text(
        f"import {library}\n"
        "class Rows:\n"
        f"    def __init__(self): self.store = {library}.{opening}\n"
        "    def __len__(self): return 4\n"
        f"    def __getitem__(self, index): return self.store.{reading}\n"
    )
    _, report = cli_json("fix", "--unsafe", "data:Rows", cwd=tmp_path)
    assert [repair["path"] for repair in report["repairs"]] == ["dataset.store"]
