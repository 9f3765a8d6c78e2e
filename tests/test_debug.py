"""The folder that --debug fills, and `show` on it."""

import json
import logging
import zlib

import pytest

import loaderdoctor
from fixtures.basic import Vectors
from loaderdoctor.debugging import EVIDENCE, LOG, REPORT
from tests.support import cli, cli_json, found

PRIVATE = """
import os, torch
class Patients(torch.utils.data.Dataset):
    def __init__(self, token): self.token = token
    def __len__(self): return 16
    def __getitem__(self, index):
        name = f"patient{index * 1001}"
        print(name)
        if index == 3:
            raise ValueError(f"no access with {self.token} or {os.environ['DB_PASSWORD']}")
        if index > 3:
            raise ValueError(f"bad row: {name}")
        return name
class Notes(torch.utils.data.IterableDataset):
    def __iter__(self): return (f"note{number}" for number in range(16))
"""


def everything_in(folder):
    return "".join(file.read_text() for file in folder.iterdir())


def test_folder_holds_no_sample_data_and_no_secrets(tmp_path):
    (tmp_path / "private.py").write_text(PRIVATE)
    arguments = 'private:Patients(token="s3cr3t-value")', "--start-method=fork", "--debug=out"
    _, report = cli_json("check", *arguments, cwd=tmp_path, DB_PASSWORD="hunter2hunter2")
    kept = everything_in(tmp_path / "out")
    assert "SampleFailed" in kept and "no access with" in kept
    for private in ("s3cr3t-value", "hunter2hunter2", "patient1001", "patient9009", str(tmp_path)):
        assert private not in kept
    assert cli_json("show", tmp_path / "out")[1]["findings"][0] == report["findings"][0]


def test_checksums_of_samples_are_replaced_and_ranks_still_compare(tmp_path):
    (tmp_path / "private.py").write_text(PRIVATE)
    arguments = "private:Notes", "--ranks=2", "--start-method=fork", "--debug=out"
    _, report = cli_json("check", *arguments, cwd=tmp_path)
    assert ("rank-overlap", "dataset") in found(report)
    assert cli_json("show", tmp_path / "out") == (1, report)
    assert str(hash((zlib.crc32(b"'note3'"),))) not in everything_in(tmp_path / "out")


def test_show_runs_the_rules_again(tmp_path):
    loaderdoctor.check([1, None], start_methods="fork", debug=tmp_path)
    evidence = json.loads((tmp_path / EVIDENCE).read_text())
    for run in evidence["runs"]:
        run["events"] = [event for event in run["events"] if event["event"] != "CollateFailed"]
    (tmp_path / EVIDENCE).write_text(json.dumps(evidence))
    assert [cli("show", path).returncode for path in (tmp_path, tmp_path / REPORT)] == [0, 1]
    (tmp_path / EVIDENCE).write_text(json.dumps(evidence).replace('"Launched"', '"Renamed"'))
    done = cli("show", tmp_path)
    assert done.returncode == 2 and "The report beside it still opens" in done.stderr


def test_benchmark_is_kept_and_earlier_evidence_is_not(tmp_path):
    pytests_handlers = list(logging.getLogger("loaderdoctor").handlers)
    (tmp_path / "notes.txt").write_text("mine")
    settings = {"workers": 1, "budget": 1, "debug": tmp_path}
    report = loaderdoctor.diagnose(Vectors, start_methods="fork", **settings)
    shown = cli_json("show", tmp_path)[1]
    assert shown["start_methods"] == report.start_methods and shown["points"]
    loaderdoctor.bench(Vectors, **settings)
    assert {file.name for file in tmp_path.iterdir()} == {"notes.txt", LOG, REPORT}
    assert "timing 1 worker" in (tmp_path / LOG).read_text()
    assert cli("show", tmp_path).returncode == 0
    assert logging.getLogger("loaderdoctor").handlers == pytests_handlers


def test_unusable_target_leaves_a_log(tmp_path):
    assert cli("check", "no_such_module:Data", "--debug", tmp_path).returncode == 2
    assert "Unusable" in (tmp_path / LOG).read_text()


def test_file_in_place_of_the_folder_is_refused(tmp_path):
    (file := tmp_path / "taken").write_text("mine")
    with pytest.raises(loaderdoctor.UsageError, match="as a debug folder"):
        loaderdoctor.check(Vectors, debug=file)
    assert file.read_text() == "mine"
