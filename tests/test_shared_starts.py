"""A command's loaders share the imports of their workers, and get the verdicts of fresh ones."""

import sys

import pytest

import loaderdoctor
from loaderdoctor.checking.planning import early_findings
from loaderdoctor.render.progress import Notice
from tests.support import ROOT, check_script, cli, cli_json, found, needs_fork

pytestmark = needs_fork
SCRIPT = (sys.executable, str(ROOT / "fixtures" / "three_loaders.py"))
IMPORT_LINE = "imported the script"


@pytest.mark.parametrize("flags", [(), ("--tracker",)])
def test_three_loaders_import_the_script_as_often_as_one(flags):
    done = cli("check", "--start-method=spawn", "--", *SCRIPT, *flags)
    # The command itself and two workers, of which a failure may end the second early.
    assert 2 <= done.stderr.count(IMPORT_LINE) <= 3
    assert done.returncode == len(flags)
    assert done.stdout.count("  spawn  ") == 1  # The three share a table.
    if flags:
        assert "loaders train_loader, val_loader and test_loader" in done.stdout
        assert "puts it there: `args.run = Tracker()`" in " ".join(done.stdout.split())


def test_fault_of_a_later_loader_is_its_own():
    _, report = cli_json("check", "--start-method=spawn", "--", *SCRIPT, "--lambda-in-val")
    assert found(report) == [("unpicklable", "dataset.transform")]
    verdicts = [loader["start_methods"]["spawn"] for loader in report["loaders"]]
    assert verdicts == ["ok", "fail", "ok"]


TWO_LOADERS = """
import os
import torch
from torch.utils.data import DataLoader, Dataset

IMPORTED_IN = os.readlink("/proc/self")
{on_import}

class Rows(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        {read}
        return torch.tensor(index)

if __name__ == "__main__":
    {in_main}
    train_loader = DataLoader(range(8), batch_size=2)
    val_loader = DataLoader(Rows(), batch_size=2)
    for batch in train_loader:
        pass
"""


def two_loaders(read, on_import="", in_main=""):
    return TWO_LOADERS.format(read=read, on_import=on_import, in_main=in_main)


def test_what_fails_only_in_a_fork_is_not_blamed_on_spawn(tmp_path):
    source = two_loaders("assert os.readlink('/proc/self') == IMPORTED_IN, 'used after a fork'")
    code, report = check_script(tmp_path, source, "--start-method=spawn")
    assert (code, found(report)) == (0, [])
    assert report["start_methods"]["spawn"] == "ok"


@pytest.mark.parametrize(
    "source",
    [
        two_loaders("assert __name__ == '__main__'"),
        two_loaders("assert __name__ == '__main__' or os.getpid() != int(IMPORTED_IN)"),
        two_loaders(
            "assert os.path.basename(os.getcwd()) == 'data'",
            on_import="os.chdir(os.path.dirname(__file__))",
            in_main="os.mkdir('data'); os.chdir('data')",
        ),
    ],
    ids=["main", "pid", "folder"],
)
def test_what_a_later_loader_meets_only_under_spawn_is_found(source, tmp_path):
    _, report = check_script(tmp_path, source, "--start-method=spawn")
    (finding,) = report["findings"]
    assert finding["start_methods"] == ["spawn"] and finding["loader"].endswith("val_loader")


def test_culprit_is_shown_once_while_the_check_goes_on(monkeypatch):
    monkeypatch.setattr(early_findings, "_QUIET_SECONDS", 0)
    shown = []
    loaderdoctor.check(loaderdoctor.Command(*SCRIPT, "--tracker"), progress=shown.append)
    (notice,) = (status for status in shown if isinstance(status, Notice))
    assert notice.startswith("Found under spawn: dataset.args.run")
    assert "forkserver, train_loader: starting (5 runs to go)" in shown[shown.index(notice) :]


def test_one_loader_is_checked_by_its_name():
    flags = ("--start-method=fork", "--in-loader")
    code, report = cli_json("check", *flags, "val_loader", "--", *SCRIPT)
    (loader,) = report["loaders"]
    assert code == 0 and loader["coverage"]["fork"]["samples_read"] == 16
    done = cli("check", *flags, "val", "--", *SCRIPT)
    assert done.returncode == 2
    assert "It has train_loader, val_loader and test_loader." in done.stderr


SPEC = """
import os

{on_import}

class Rows:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {read}
"""


@pytest.mark.parametrize(
    ("on_import", "read", "verdict"),
    [
        ("", "index", "ok"),
        ("NAMES = list(set('abcdefghijklmnop'))", "NAMES[index]", "fail"),
        ("MARK = os.environ.get('MARK'); os.environ['MARK'] = 'set'", "MARK or ''", "fail"),
    ],
    ids=["healthy", "hash", "environment"],
)
def test_forkserver_of_a_spec_gives_the_verdict_of_the_usual_one(
    on_import, read, verdict, tmp_path
):
    (file := tmp_path / "rows.py").write_text(SPEC.format(on_import=on_import, read=read))
    beside_spawn = cli_json("check", f"{file}:Rows")[1]["start_methods"]
    alone = cli_json("check", "--start-method=forkserver", f"{file}:Rows")[1]["start_methods"]
    assert beside_spawn["forkserver"] == alone["forkserver"] == verdict


STREAM_THAT_ENDS_EARLY = """
from torch.utils.data import IterableDataset, get_worker_info

class Rows(IterableDataset):
    def __init__(self):
        self.key = hash("long")

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        yield from range(first, 16 if hash("long") == self.key else 8, step)
"""


@pytest.mark.parametrize(
    "source",
    [SPEC.format(on_import="", read="hash(f'a{index}')"), STREAM_THAT_ENDS_EARLY],
    ids=["samples", "length"],
)
def test_forkserver_of_a_spec_hides_no_difference_that_lies_in_no_object(source, tmp_path):
    (file := tmp_path / "rows.py").write_text(source)
    verdicts = cli_json("check", f"{file}:Rows")[1]["start_methods"]
    assert (verdicts["spawn"], verdicts["forkserver"]) == ("fail", "fail")
