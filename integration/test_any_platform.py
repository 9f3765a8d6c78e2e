"""What must hold where spawn is the only start method. It needs only pytest, and runs anywhere."""

import os
import subprocess
import sys
import threading

import psutil
import pytest

import loaderdoctor
from fixtures.basic import Numbers
from loaderdoctor.process.reaping import is_alive
from tests.support import COMMAND, ROOT, alarms, environment, wait_until

SOURCE = """
import faulthandler, os, threading, time
import numpy
from torch.utils.data import DataLoader, IterableDataset
from fixtures.basic import Numbers, Vectors, as_loader

SCALE = 1

class Unloadable:
    def __getstate__(self): return 1

class Prints(Numbers):
    def __getitem__(self, index): return print("\\u2713") or index

class Scaled(Numbers):
    def __getitem__(self, index): return index * SCALE

class Noisy(Numbers):
    def __getitem__(self, index): return self.rng.random()

class Unsharded(IterableDataset):
    def __iter__(self): return iter(range(32))

class Crashes(Numbers):
    def __getitem__(self, index): return faulthandler._sigsegv() if index == 5 else index

class Hangs(Numbers):
    def __getitem__(self, index):
        with open("pids", "a") as log:
            print(os.getpid(), file=log)
        time.sleep(600)

class Curriculum(Numbers):
    epoch = 0
    def set_epoch(self, epoch): self.epoch = epoch
    def __getitem__(self, index): return index + 100 * self.epoch

class DropsLast(DataLoader):
    def __iter__(self): return iter(list(super().__iter__())[:-1])

def own_code():
    stale = DataLoader(Curriculum(), 4, num_workers=2, persistent_workers=True)
    return {"stale": stale, "short": DropsLast(Numbers(), 4, num_workers=2)}

def build():
    global SCALE
    SCALE = 2
    datasets = {
        "healthy": Vectors(),
        "prints": Prints(),
        "lock": Numbers(guard=threading.Lock()),
        "small": Numbers(run=Unloadable()),
        "large": Numbers(run=Unloadable(), names=list(map(str, range(100_000)))),
        "global": Scaled(),
        "rng": Noisy(rng=numpy.random.default_rng(0)),
        "stream": Unsharded(),
    }
    return {label: as_loader(dataset) for label, dataset in datasets.items()}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "samples.py").write_text(SOURCE)
    # Wine does not tell another process's CPU time, so a slow import would look like a hang.
    (tmp_path / "pyproject.toml").write_text("[tool.loaderdoctor]\npatience = 300\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])


def check(target, **options):
    return loaderdoctor.check(target, start_methods="spawn", **options)


def test_each_fault_is_named_and_healthy_loaders_are_quiet(capfd):
    report = check("samples:build")
    assert [(finding.loader, finding.rule, finding.path) for finding in report.findings] == [
        ("lock", "unpicklable", "dataset.guard"),
        ("small", "unloadable", "dataset.run"),
        ("large", "unloadable", "dataset.run"),
        ("global", "state-lost", "samples.SCALE"),
        ("rng", "duplicate-rng", "dataset.rng"),
        ("stream", "duplicate-samples", "dataset"),
    ]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "rule", "code"),
    [("Crashes", "worker-crash", "_sigsegv"), ("Hangs", "worker-hang", "time.sleep")],
)
def test_crash_and_hang_come_with_their_line(name, rule, code):
    (finding,) = check(f"samples:{name}", patience=10).findings
    assert (finding.rule, finding.start_methods) == (rule, ("none", "spawn"))
    assert code in finding.source.code


def test_loaders_own_code_is_run():
    assert alarms(check("samples:own_code")) == {
        ("stale-workers", "dataset.epoch"),
        ("missing-samples", "loader"),
    }


def test_live_objects():
    assert alarms(check(Numbers(step=lambda: 1))) == {("unpicklable", "dataset.step")}
    assert alarms(check(Numbers(guard=threading.Lock()))) == {("unpicklable", "dataset.guard")}


def test_command(tmp_path):
    command = loaderdoctor.Command(sys.executable, ROOT / "fixtures" / "train.py", "--tracker")
    assert alarms(check(command)) == {
        ("unloadable", "dataset.args.run"),
        ("unpicklable", "dataset.scale"),
    }
    assert not (tmp_path / "checkpoint.pt").exists()


def test_bench():
    target = "fixtures.basic:Vectors(100_000)"
    report = loaderdoctor.bench(target, workers=[0, 1], budget=20, start_method="spawn")
    assert [point.workers for point in report.points if point.samples_per_second] == [0, 1]


def test_nothing_outlives_the_tool(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    tool = subprocess.Popen(
        [*COMMAND, "check", "samples:Hangs", "--start-method=spawn", "--patience=300"],
        env=environment(TMPDIR=str(temporary), LOADERDOCTOR_WRITABLE=str(tmp_path)),
    )
    log = tmp_path / "pids"
    wait_until(lambda: log.exists() and len(log.read_text().split()) == 3, seconds=200)
    started = psutil.Process(tool.pid).children(recursive=True)
    tool.kill()
    tool.wait()
    wait_until(lambda: not any(map(is_alive, started)) and not list(temporary.iterdir()))


SCRIPT = """
import threading, time
from torch.utils.data import DataLoader

class Größen:
    def __init__(self):
        self.guard = threading.Lock()

    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.005)
        return index

if __name__ == "__main__":
    train_loader = DataLoader(Größen(), 4, num_workers=0)
    for batch in train_loader:
        pass
    open("model.pt", "w").close()
"""
WITHOUT_LOCK = SCRIPT.replace("threading.Lock()", "None")


def run(*arguments, script):
    """With the bare word `python`, which in a Windows venv is not the one beside this program."""
    with open("train.py", "w", encoding="utf-8", newline="") as file:
        file.write(script)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    words = [*COMMAND, *arguments, "--", "python", "train.py"]
    return subprocess.run(words, env=environment(PATH=path), capture_output=True)


def test_check_of_a_script(tmp_path):
    done = run("check", "--start-method=spawn", script=SCRIPT)
    assert b"error[unpicklable] dataset.guard" in done.stdout, done.stderr
    assert done.returncode == 1 and not (tmp_path / "model.pt").exists()


def test_fix_of_a_script_prints_a_diff_with_its_own_line_ends(tmp_path):
    done = run("fix", "--apply", script=SCRIPT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\n class Größen:\n".encode() in done.stdout and b"\r" not in done.stdout
    assert (tmp_path / "train.py").read_text("utf-8") != SCRIPT


def test_bench_of_a_script():
    flags = "--workers=0,1", "--budget=30", "--start-method=spawn", "--output-file=bench.json"
    done = run("bench", *flags, script=WITHOUT_LOCK)
    assert done.returncode == 0, done.stderr
    rates = [point.samples_per_second for point in loaderdoctor.load("bench.json").points]
    assert len(rates) == 2 and all(rates)


def test_watch_of_a_script_prints_a_command_for_this_systems_shell(tmp_path):
    script = WITHOUT_LOCK.replace("return index", "return 1 // (index - 9)")
    done = run("watch", "--output-file=job.json", script=script.replace("workers=0", "workers=1"))
    (finding,) = loaderdoctor.load("job.json").findings
    assert (done.returncode, finding.rule, finding.path) == (1, "sample-fails", "dataset[9]")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    pasted = f"python -m {finding.fix_code}"
    done = subprocess.run(pasted, shell=True, env=environment(PATH=path), capture_output=True)
    assert b"error[sample-fails] dataset[9]" in done.stdout, done.stderr


def test_watch_names_the_crash_of_the_main_process():
    script = WITHOUT_LOCK.replace("time.sleep(0.005)", "index == 9 and faulthandler._sigsegv()")
    run("watch", "--output-file=job.json", script=f"import faulthandler\n{script}")
    assert alarms(loaderdoctor.load("job.json")) == {("worker-crash", "dataset[9]")}


def test_ranks():
    assert alarms(check("samples:Unsharded", ranks=2)) == {
        ("duplicate-samples", "dataset"),
        ("rank-overlap", "dataset"),
    }
