"""What a benchmark reports. How accurate it is belongs to tools/bench_throughput.py."""

import collections
import dataclasses
import json
import signal
import subprocess
import sys
import time

import pytest
import torch

import loaderdoctor
from fixtures import basic, faulty, video, workloads
from loaderdoctor.frameworks.pytorch import moving
from loaderdoctor.machine import limits
from loaderdoctor.model.evidence import Stalled
from loaderdoctor.probe.handle import SessionHandle
from loaderdoctor.render import text
from tests.support import (
    COMMAND,
    ROOT,
    check_script,
    cli,
    cli_json,
    environment,
    interruptible,
    wait_until,
)

# Under the other start methods, importing torch would take most of a short budget.
QUICK = {"budget": 6, "device": "cpu", "start_method": "fork"}


def test_sweep_has_every_figure_and_fits_80_columns():
    report = loaderdoctor.bench(workloads.Pipeline, workers=[0, 1, 2], step_ms=5, gpus=64, **QUICK)
    assert [point.workers for point in report.points] == [0, 1, 2]
    for point in report.points:
        assert all(window.live_workers == point.workers for window in point.windows)
        assert point.interval[0] <= point.samples_per_second <= point.interval[1]
        assert point.memory_bytes and point.epoch_minutes and not point.windows[0].reread
    benchmark = report.benchmark
    assert benchmark.simulated
    assert [stage.name for stage in benchmark.stages] == [
        "reading",
        "dataset.steps[0]",
        "dataset.steps[1]",
        "collate_fn",
        "transfer",
    ]
    assert [row.global_batch for row in benchmark.forecast[:3]] == [4, 8, 12]
    shown = text.render(report)
    assert f": num_workers={report.recommended.workers}" in shown
    assert "* 0" in shown and "* is your present setting" in " ".join(shown.split())
    assert "simulated" in shown and "Predicted" in shown
    assert max(map(len, shown.splitlines())) <= 80


class SlowToLoad(basic.Numbers):
    def __setstate__(self, state):
        time.sleep(7)
        vars(self).update(state)


def test_workers_that_take_longer_to_start_than_the_budget_are_still_timed():
    report = loaderdoctor.bench(SlowToLoad(10**6), workers=1, budget=0.5, start_method="spawn")
    assert report.points[0].samples_per_second > 0


def test_counts_that_crash_or_hang_become_rows():
    report = loaderdoctor.bench(
        workloads.Fragile(100_000), workers=[0, 1, 2, 3], patience=2, **QUICK | {"budget": 10}
    )
    problems = [point.problem for point in report.points]
    assert problems[:2] == [None, None]
    assert problems[2].startswith("crashed with SIGSEGV at fixtures/workloads.py")
    assert problems[3].startswith("hung at fixtures/workloads.py")
    assert report.ok and report.recommended.workers < 2


class FailsInWorkers(basic.Numbers):
    others_hang = False

    def __getitem__(self, index):
        if not (worker := torch.utils.data.get_worker_info()):
            return index
        time.sleep(600 if self.others_hang and worker.id else 0.5)
        raise ValueError("not in a worker")


@pytest.mark.parametrize("others_hang", [True, False])
def test_failing_workers_neither_lengthen_the_budget_nor_seem_to_hang(others_hang, monkeypatch):
    dataset = FailsInWorkers(10**6)
    dataset.others_hang = others_hang
    stalls = []
    read_events = SessionHandle.read_events

    def noting_stalls(session):
        read_events(session)
        stalls.extend(event for _, event in session.events if isinstance(event, Stalled))

    monkeypatch.setattr(SessionHandle, "read_events", noting_stalls)
    report = loaderdoctor.bench(dataset, workers=[0, 6], patience=2, **QUICK)
    assert "not in a worker" in report.points[1].problem
    assert report.benchmark.seconds > 0 and bool(stalls) == others_hang


def test_more_workers_that_only_slow_each_other_are_not_advised():
    report = loaderdoctor.bench(workloads.contended, workers=[1, 2, 4], **QUICK)
    assert report.recommended.workers == 1 and report.recommended.keep


def test_decoder_that_hangs_in_any_fork_is_not_called_slow():
    report = loaderdoctor.bench(video.Mpeg4Frames(), workers=[0, 2], **QUICK, patience=2)
    assert "lacks its threads" in report.points[0].problem
    assert report.points[1].problem.startswith("hung at fixtures/video.py")
    assert "budget" not in report.benchmark.problem


def test_memory_that_runs_out_in_the_container_stops_a_window(monkeypatch):
    monkeypatch.setattr(limits, "_memory_caps", lambda root: [(10**10, 10**10)])
    (point,) = loaderdoctor.bench(workloads.steady, workers=1, **QUICK).points
    assert "memory" in point.problem


TWO_LOADERS = """
import torch
from torch.utils.data import DataLoader

train_loader, val_loader = DataLoader(range(9999), 4), DataLoader(range(999), 7)
for batch in train_loader:
    pass
"""
BRIEF = "--workers=0", "--budget=1"


def test_another_loader_of_a_command_can_be_timed(tmp_path):
    _, report = check_script(
        tmp_path, TWO_LOADERS, "--in-loader=val_loader", *BRIEF, command="bench"
    )
    assert report["benchmark"]["batch_size"] == 7
    done = cli("bench", "--in-loader=test_loader", "--", sys.executable, "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "It has train_loader and val_loader" in done.stderr


def test_ranks_of_the_launcher_that_started_us_are_not_waited_for(tmp_path):
    variables = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}
    _, report = check_script(tmp_path, TWO_LOADERS, *BRIEF, command="bench", **variables)
    assert report["points"][0]["samples_per_second"]


def test_endless_stream_of_ready_batches():
    report = loaderdoctor.bench(workloads.own_batches, workers=1, budget=2)
    (point,) = report.points
    assert sum(point.windows[0].samples) == 16 * point.windows[0].batches
    assert point.epoch_minutes is None


def test_tiny_dataset_is_read_repeatedly_and_the_report_says_so():
    report = loaderdoctor.bench(basic.Vectors(8), **QUICK)
    assert max(point.workers for point in report.points) <= 2
    assert any("page cache" in note for note in report.benchmark.notes)


def test_batches_slower_than_the_budget():
    target = "fixtures.faulty:Slow(1000, seconds=1, bad=[])"
    code, report = cli_json("bench", target, "--batch-size=100", "--budget=1")
    assert (code, report["recommended"]) == (2, None)
    assert "samples were read" in report["points"][0]["problem"]
    assert "Raise --budget" in report["benchmark"]["problem"]


def test_failing_step_is_reported_with_the_batch():
    done = cli("bench", "fixtures.workloads:steady", "--step", "fixtures.workloads:failing_step")
    assert done.returncode == 2
    assert "failed on batch 1 (batch (8, 32))" in done.stdout
    assert "out of memory" in " ".join(done.stdout.split())


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_a_clear_error():
    done = cli("bench", "fixtures.basic:Numbers", "--device", "cuda")
    assert (done.returncode, "needs a GPU" in done.stderr) == (2, True)


def test_ctrl_c_prints_what_was_measured(tmp_path):
    tool = subprocess.Popen(
        [*COMMAND, "bench", "fixtures.workloads:steady(0.02)", "--output-format=json"],
        cwd=ROOT,
        env=environment(TMPDIR=str(tmp_path)),
        preexec_fn=interruptible,
        stdout=subprocess.PIPE,
    )
    wait_until(lambda: list(tmp_path.glob("*/*/request-1")))
    tool.send_signal(signal.SIGINT)
    report = json.loads(tool.communicate(timeout=60)[0])
    assert (tool.returncode, report["interrupted"]) == (130, True)
    assert report["points"][0]["samples_per_second"] > 0


def test_diagnose_benches_under_a_method_that_works():
    report = loaderdoctor.diagnose(
        video.Frames, start_methods="fork", ignore="shared-handle", workers=1, budget=1
    )
    assert (report.benchmark.start_method, len(report.points)) == ("fork", 1)
    report = loaderdoctor.diagnose(faulty.EndsEarly, start_methods="fork")
    assert report.benchmark is None
    assert "no start method works" in report.not_checked[-1]


@dataclasses.dataclass(frozen=True)
class Record:
    pixels: torch.Tensor


class Opaque:
    def __init__(self, hidden):
        self.hidden = hidden


Pair = collections.namedtuple("Pair", "left right")


def nested_batch():
    one = torch.ones(2)
    return {"pair": Pair(one, [one, "text"]), "record": Record(one), "opaque": Opaque(one)}


def test_batches_of_any_nesting_move_and_the_rest_is_listed():
    device = torch.device("meta")
    moved = moving.to_device(nested_batch(), device)
    assert moved["pair"].right[0].is_meta and moved["record"].pixels.is_meta
    assert moving.left_behind(moved) == ("batch['opaque'].hidden",)
