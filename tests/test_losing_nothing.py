"""No command ends a worker in the middle of a sample, unless that sample hangs."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

import loaderdoctor
from fixtures.workloads import Cached
from loaderdoctor.process.reaping import is_alive
from tests.support import COMMAND, ROOT, environment, interruptible, wait_until

pytestmark = pytest.mark.usefixtures("probes_really_write")


def assert_whole(cache):
    assert {file.read_text() for file in cache.iterdir()} == {"begun, ended"}


def test_bench_breaks_no_file(tmp_path):
    report = loaderdoctor.bench(Cached(tmp_path), workers=[0, 2, 4], budget=3, start_method="fork")
    assert report.ok
    assert_whole(tmp_path)


def test_bench_that_runs_out_of_time_breaks_no_file(tmp_path):
    report = loaderdoctor.bench(Cached(tmp_path, seconds=2), workers=2, batch_size=50, budget=0.5)
    assert report.points[0].problem.startswith("too slow")
    assert_whole(tmp_path)


@pytest.mark.parametrize("fault", ["crash_at", "hang_at"])
def test_check_breaks_no_file_when_another_worker_stops(fault, tmp_path):
    dataset = Cached(tmp_path, 64, seconds=0.35, **{fault: 5})
    (finding,) = loaderdoctor.check(dataset, start_methods="fork", patience=1).findings
    assert finding.path == "dataset[5]"
    assert_whole(tmp_path)


def test_bench_names_the_sample_that_hangs(tmp_path):
    dataset = Cached(tmp_path, seconds=0.001, hang_at=9)
    (point,) = loaderdoctor.bench(dataset, workers=2, budget=2, patience=1).points
    assert point.problem.startswith("hung") and point.problem.endswith("in dataset[9]")


def start(*words):
    return subprocess.Popen(
        [*COMMAND, words[0], "--output-format=json", *words[1:]],
        cwd=ROOT,
        env=environment(),
        preexec_fn=interruptible,
        stdout=subprocess.PIPE,
    )


@pytest.mark.parametrize(
    ("command", "ending"),
    [("check", signal.SIGINT), ("bench", signal.SIGINT), ("bench", signal.SIGKILL)],
)
def test_interrupt_breaks_no_file(command, ending, tmp_path):
    tool = start(
        command, f"fixtures.workloads:Cached({str(tmp_path)!r}, seconds=1.5)", "--start-method=fork"
    )
    wait_until(lambda: len(list(tmp_path.iterdir())) > 2)
    started = psutil.Process(tool.pid).children(recursive=True)
    tool.send_signal(ending)
    tool.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, started)))
    assert_whole(tmp_path)


def test_interrupt_spares_the_workers_of_a_script_that_was_let_run(tmp_path):
    script = (
        "import sys, torch; from fixtures.workloads import Cached\n"
        "cached = Cached(sys.argv[1], 8, seconds=0)\n"
        "torch.multiprocessing.set_start_method('fork')\n"
        "loader = torch.utils.data.DataLoader(cached, num_workers=2)\n"
        "list(loader); cached.count, cached.seconds = 1000, 1.5; list(loader)"
    )
    flags = ("--loaders=all", "--start-method=fork")
    tool = start("check", *flags, "--", sys.executable, "-c", script, tmp_path)
    wait_until((tmp_path / "9").exists)
    tool.send_signal(signal.SIGINT)
    tool.communicate(timeout=60)
    assert_whole(tmp_path)


def test_interrupt_names_a_sample_that_never_returns(tmp_path):
    target = f"fixtures.workloads:Cached({str(tmp_path)!r}, hang_at=1)"
    tool = start("bench", target, "--patience=3")
    wait_until((tmp_path / "hanging").exists)
    tool.send_signal(signal.SIGINT)
    report = json.loads(tool.communicate(timeout=60)[0])
    assert report["not_checked"][0].startswith("dataset[1], as it had not returned")
