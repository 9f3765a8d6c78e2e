"""A live object's probes have no process of the caller's act, as it would write for real."""

import subprocess
import sys

import pytest

from tests.support import environment, needs_fork

USES_A_MANAGERS_QUEUE = """
import loaderdoctor, multiprocessing
from torch.utils.data import DataLoader

class Rows:
    def __init__(self, queue): self.queue = queue
    def __len__(self): return 4
    def __getitem__(self, index): return int(self.queue.{use} or 0)

if __name__ == "__main__":
    with multiprocessing.Manager() as manager:
        queue = manager.Queue()
        queue.put(1)
        report = loaderdoctor.check(DataLoader(Rows(queue)))
        assert queue.qsize() == 1 and not report.findings
        print(report)
"""


WRITES_THROUGH_A_MANAGER = """
import loaderdoctor
from multiprocessing.managers import SyncManager

class Visits:
    def add(self, index): print(index, file=open("visits.txt", "a"))
class Manager(SyncManager): pass
Manager.register("Visits", Visits)

class Rows:
    def __init__(self, visits, cache): self.visits, self.cache = visits, cache
    def __len__(self): return 4
    def __getitem__(self, index): return {use} or index

if __name__ == "__main__":
    with Manager() as manager:
        report = loaderdoctor.check(Rows(manager.Visits(), manager.dict()), start_methods="fork")
        assert not report.findings
        print(report)
"""
WAKES_A_JANITOR = """
import loaderdoctor, multiprocessing, torch
torch.multiprocessing.set_sharing_strategy("file_system")

class Rows:
    def __init__(self):
        self.consumed = multiprocessing.get_context("fork").Semaphore(0)
        self.epoch = torch.zeros(1).share_memory_()
    def __len__(self): return 4
    def __getitem__(self, index): return self.consumed.release() or index

if __name__ == "__main__":
    rows = Rows()
    print(loaderdoctor.check(rows, start_methods="fork").ok, rows.consumed.get_value())
"""


def run(project, source):
    (project / "main.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "main.py"], cwd=project, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


@pytest.mark.parametrize(("use", "verdict"), [("put(index)", "No problems"), ("get()", "manager")])
def test_queue_in_the_callers_manager_stays_as_it_was(use, verdict, project):
    assert verdict in run(project, USES_A_MANAGERS_QUEUE.format(use=use))


@pytest.mark.parametrize(
    ("use", "verdict"),
    [("self.visits.add(index)", "Visits in a manager"), ("self.cache.get(index)", "No problems")],
)
def test_manager_of_the_callers_runs_none_of_the_users_code(use, verdict, project):
    assert verdict in run(project, WRITES_THROUGH_A_MANAGER.format(use=use))
    assert not (project / "visits.txt").exists()


@needs_fork
def test_semaphore_is_private_though_the_shared_memory_cannot_be_copied(project):
    assert run(project, WAKES_A_JANITOR) == "True 0"
