"""Unmodified commands, on one rank or two."""

import shutil
import sys
import venv

import pytest

import loaderdoctor
from fixtures import wrappers
from fixtures.basic import Numbers
from tests.support import (
    QUICKEST,
    QUICKEST_THAT_PICKLES,
    ROOT,
    alarms,
    cli,
    cli_json,
    found,
    torchrun,
)

TWO_RANKS = (*torchrun(2), "train.py")
ONE_METHOD = f"--start-method={QUICKEST}"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    shutil.copy(ROOT / "fixtures" / "train.py", folder)
    return folder


@pytest.mark.usefixtures("probes_really_write")
def test_tracker_under_the_main_guard_is_one_finding_from_one_start(project):
    launcher = f'echo x >> ../starts; PYTHONPATH=.:$PYTHONPATH {sys.executable} train.py "$@"'
    words = ("sh", "-c", launcher, "sh", "--tracker", "--workers", "0", "--api-key", "sk-123456")
    code, report = cli_json("check", "--start-method=fork,spawn", "--", *words, cwd=project)
    assert code == 1
    assert found(report) == [("unloadable", "dataset.args.run"), ("unpicklable", "dataset.scale")]
    assert report["loaders"][0]["label"].startswith("train.py:")
    assert "sk-123456" not in str(report)
    assert [file.name for file in project.iterdir()] == ["train.py"]
    assert (project.parent / "starts").read_text() == "x\n"


def test_later_loaders_and_a_lock_made_under_the_default_method(project):
    flags = ("--loaders=2", f"--start-method={QUICKEST_THAT_PICKLES}")
    _, report = cli_json(
        "check", *flags, "--", sys.executable, "-m", "train", "--counter", cwd=project
    )
    assert found(report) == [("unpicklable", "dataset.scale")]
    verdicts = [loader["start_methods"][QUICKEST_THAT_PICKLES] for loader in report["loaders"]]
    assert verdicts == ["ok", "fail"]
    assert not (project / "checkpoint.pt").exists()


def test_existing_sitecustomize_still_runs(project):
    (project / "sitecustomize.py").write_text("import builtins; builtins.CUSTOMIZED = 'yes'")
    script = "raise SystemExit(CUSTOMIZED)"
    done = cli("check", "--", sys.executable, "-c", script, PYTHONPATH=f"{project}:{ROOT}")
    assert done.stderr.endswith("before it iterated a DataLoader.\n  yes\n")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--workers=0", []),
        ("--no-sampler", [("rank-overlap", "sampler", [0, 1])]),
        ("--rank-dies", [("worker-crash", "dataset[3]", [1])] * 2),
    ],
)
def test_two_ranks_give_one_report(project, flag, expected):
    ignored, flags = ["--ignore=unpicklable:dataset.scale"], [flag]
    if flag == "--rank-dies":
        ignored.append("--ignore=rank-overlap")
        flags.append("--no-sampler")
    _, report = cli_json("check", ONE_METHOD, *ignored, "--", *TWO_RANKS, *flags, cwd=project)
    assert [
        (finding["rule"], finding["path"], finding["ranks"]) for finding in report["findings"]
    ] == expected
    assert report["loaders"][0]["ranks"] == [0, 1]


def test_bench_reports_each_rank_and_the_total(project):
    _, report = cli_json("bench", "--workers=1", "--budget=2", "--", *TWO_RANKS, cwd=project)
    (point,) = report["points"]
    assert len(point["rank_rates"]) == 2
    assert point["samples_per_second"] == pytest.approx(sum(point["rank_rates"]))
    assert not (project / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["pythn", "train.py"], "Command not found"),
        (["train.py"], "Try: -- python train.py"),
        ([], "The command is empty"),
        ([sys.executable, "-c", "import missing_module"], "No module named 'missing_module'"),
        ([sys.executable, "-c", "pass"], "finished without iterating"),
        ([sys.executable, "-I", "-c", "pass"], "finished without iterating"),
        (["sleep", "600"], "did not iterate a DataLoader"),
    ],
)
def test_unusable_command(project, words, expected):
    done = cli("check", "--patience=1", "--", *words, cwd=project)
    assert (done.returncode, expected in done.stderr.partition("error: ")[2]) == (2, True)


def test_python_without_loaderdoctor(project):
    venv.create(project / "other")
    words = (project / "other" / "bin" / "python", "train.py")
    done = cli("check", "--", *words, cwd=project, PYTHONPATH="")
    assert (done.returncode, "is not installed" in done.stderr) == (2, True)


def test_launcher_in_a_python_without_loaderdoctor_does_not_hide_the_scripts_error(project):
    venv.create(project / "other")
    launch = f"import subprocess; exit(subprocess.call([{sys.executable!r}, '-c', 'import lost']))"
    done = cli("check", "--", project / "other" / "bin" / "python", "-c", launch, PYTHONPATH="")
    assert "No module named 'lost'" in done.stderr.partition("error: ")[2]


def test_loaders_are_recognised_by_structure():
    report = loaderdoctor.check(wrappers.every_kind, start_methods=QUICKEST)
    faulty = [loader.label for loader in report.loaders if alarms(report, loader.label)]
    assert faulty == ["pair[0]", "prefetcher", "disguised", "regrouped", "train_dataloader"]
    assert alarms(report) == {("sample-fails", "dataset[6]")}
    assert report.loaders[-1].label == "val_dataloader"


def test_a_dict_of_datasets_is_several_targets_and_a_list_of_samples_is_one():
    splits = loaderdoctor.check({"train": Numbers(), "val": Numbers(8)}, start_methods=QUICKEST)
    assert [(loader.label, loader.samples) for loader in splits.loaders] == [
        ("train", 16),
        ("val", 8),
    ]
    samples = loaderdoctor.check([(1, "a"), (2, "b")], start_methods=QUICKEST)
    assert [(loader.name, loader.samples) for loader in samples.loaders] == [("list", 2)]


DRIVER = """
import os, torch
exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
torch.cuda.device_count = lambda: int(os.environ["GPUS"])
torch.cuda.set_device = lambda number: os.environ.update(CHOSEN=str(number))
"""
BUILD = """
import os, torch
def build():
    for call, _ in list(torch.cuda._queued_calls):  # What starting CUDA would run.
        if "loaderdoctor" in call.__module__:
            call()
    assert os.environ.get("CHOSEN") == (None if os.environ["GPUS"] == "0" else "0")
    return list(range(8))
"""


@pytest.mark.parametrize("gpus", ["0", "1"])
def test_ranks_with_a_driver_and_fewer_gpus_than_ranks(gpus, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DRIVER)
    (tmp_path / "job.py").write_text(BUILD)
    variables = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "GPUS": gpus}
    code, report = cli_json(
        "check", "job:build", "--ranks=2", ONE_METHOD, cwd=tmp_path, **variables
    )
    assert (code, report["loaders"][0]["ranks"]) == (0, [0, 1])
