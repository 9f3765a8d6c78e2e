"""What must hold where spawn is the only start method. It needs only pytest, and runs anywhere."""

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
from torch.utils.data import IterableDataset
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
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def check(target, **options):
    return loaderdoctor.check(target, start_methods="spawn", **options)


def test_each_fault_is_named_and_healthy_loaders_are_quiet(capfd):
    report = check("samples:build")
    assert [(one.loader, one.rule, one.path) for one in report.findings] == [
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
        env=environment(TMPDIR=str(temporary)),
    )
    log = tmp_path / "pids"
    wait_until(lambda: log.exists() and len(log.read_text().split()) == 3, seconds=200)
    started = psutil.Process(tool.pid).children(recursive=True)
    tool.kill()
    tool.wait()
    wait_until(lambda: not any(map(is_alive, started)) and not list(temporary.iterdir()))
