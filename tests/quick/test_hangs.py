"""The hang detector, on a fake clock. This process stands in for the one that is watched."""

import os
from dataclasses import dataclass

import pytest

from loaderdoctor.model import stages
from loaderdoctor.process import hangs
from loaderdoctor.process.journal import RunKey, Status

PATIENCE = 30
WORKER, MAIN = os.getpid(), os.getppid()


def status(stage, updates=1, **more):
    return Status(updates, 0, RunKey(), 0, stage, "7", **more)


@dataclass
class Watch:
    now: float = 1000.0
    cpu_share: float = 0.0

    def __post_init__(self):
        self.detector = hangs.HangDetector(PATIENCE)

    def first_hang(self, statuses, seconds):
        """Look once a second."""
        for _ in range(seconds):
            if hung := self.detector.overdue(statuses):
                return hung
            self.now += 1
        return None


@pytest.fixture
def watch(monkeypatch):
    watch = Watch()
    monkeypatch.setattr(hangs, "monotonic", lambda: watch.now)
    monkeypatch.setattr(hangs, "work_done", lambda process: (watch.now * watch.cpu_share, 0))
    return watch


@pytest.mark.parametrize(
    ("stage", "cpu_share", "seconds"),
    [
        (stages.SAMPLE, 0, PATIENCE),
        (stages.SAMPLE, 1, 3 * PATIENCE),
        (stages.BUILD, 0, PATIENCE),
        (stages.BUILD, 1, 10 * PATIENCE),
        (stages.SCRIPT, 1, 60 * PATIENCE),
    ],
)
def test_work_earns_more_time(watch, stage, cpu_share, seconds):
    watch.cpu_share = cpu_share
    hung = watch.first_hang({WORKER: status(stage)}, 100 * PATIENCE)
    assert (hung.seconds, hung.busy) == (seconds, bool(cpu_share))


def test_slow_progress_is_no_hang_and_raises_the_limit(watch):
    for updates in range(1, 50):
        assert not watch.first_hang({WORKER: status(stages.SAMPLE, updates)}, PATIENCE - 2)
    hung = watch.first_hang({WORKER: status(stages.SAMPLE, 50)}, 1000)
    assert hung.seconds == 3 * (PATIENCE - 2)


def test_worker_is_blamed_and_not_the_process_that_waits_for_it(watch):
    statuses = {MAIN: status(stages.WAIT), WORKER: status(stages.SAMPLE)}
    hung = watch.first_hang(statuses, 1000)
    assert (hung.pid, hung.status.sample) == (WORKER, "7")


def test_waiting_for_idle_workers_is_a_hang(watch):
    statuses = {MAIN: status(stages.WAIT), WORKER: status(stages.IDLE)}
    assert watch.first_hang(statuses, 1000).pid == MAIN


@pytest.mark.parametrize("resting", [status(stages.IDLE), status(stages.SAMPLE, stopping=True)])
def test_idle_and_stopping_processes_never_hang(watch, resting):
    assert not watch.first_hang({WORKER: resting}, 1000)
