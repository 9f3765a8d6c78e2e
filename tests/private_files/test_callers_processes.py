"""A live object's probes have no process of the caller's act, as it would write for real."""

import pytest

from tests.private_files.support import run_as_main
from tests.support import needs_fork

WAKES_A_JANITOR = """
import loaderdoctor, mmap, multiprocessing, psutil
TOO_LARGE_TO_COPY = mmap.mmap(-1, psutil.virtual_memory().total // 8)

class Rows:
    def __init__(self):
        self.consumed = multiprocessing.get_context("fork").Semaphore(0)
    def __len__(self): return 4
    def __getitem__(self, index): return self.consumed.release() or index

if __name__ == "__main__":
    rows = Rows()
    print(loaderdoctor.check(rows, start_methods="fork").ok, rows.consumed.get_value())
"""
MARKS_WHAT_IT_READ = """
import loaderdoctor, torch
from rows import Rows
torch.multiprocessing.set_sharing_strategy("file_system")

if __name__ == "__main__":
    rows = Rows()
    report = loaderdoctor.check(rows)
    loader = torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="spawn")
    print(*report.start_methods.values(), rows.is_read.sum().item(), end=" ")
    print(sum(loader).item(), rows.is_read.sum().item())
"""
ROWS_IN_SHARED_TENSORS = """
import torch

class Rows:
    def __init__(self):
        self.values = torch.arange(8).share_memory_()
        self.is_read = torch.zeros(8, dtype=torch.bool).share_memory_()
    def __len__(self): return 8
    def __getitem__(self, index):
        self.is_read[index] = True
        return self.values[index]
"""
SETS_AN_EVENT_THAT_IS_WAITED_FOR = """
import loaderdoctor, multiprocessing, threading, time

class Rows:
    def __init__(self): self.consumed = multiprocessing.get_context("fork").Event()
    def __len__(self): return 4
    def __getitem__(self, index): return self.consumed.set() or index

rows = Rows()
janitor = threading.Thread(target=rows.consumed.wait, daemon=True)
janitor.start()
while not rows.consumed._cond._sleeping_count.get_value():
    time.sleep(0.01)
report = loaderdoctor.check(rows, start_methods="fork", patience=5)
print(*report.start_methods.values(), janitor.is_alive())
"""
DIES_WITH_ITS_LOCKS_HELD = """
import loaderdoctor, multiprocessing, os

class Rows:
    def __init__(self, context):
        self.lock, self.count = context.Lock(), context.Value("i")
        self.is_ready = context.Condition()
    def __len__(self): return 4
    def __getitem__(self, index):
        self.is_ready.acquire()
        self.is_ready.notify()
        self.count.acquire()
        with self.lock:
            os._exit(3)

rows = Rows(multiprocessing.get_context("{method}"))
report = loaderdoctor.check(rows, start_methods="fork", patience=5)
print(*set(finding.rule for finding in report.findings), end=" ")
print(*(lock.acquire(False) for lock in (rows.lock, rows.count, rows.is_ready)))
"""
TAKES_AN_RLOCK_AROUND_FORKS = """
import loaderdoctor, os, threading

lock = threading.RLock()
def take(): lock.acquire()
def free(): lock.release()
os.register_at_fork(before=take, after_in_parent=free, after_in_child=free)

class Rows:
    def __len__(self): return 4
    def __getitem__(self, index):
        with lock:
            return index

print(*loaderdoctor.check(Rows, start_methods="fork", patience=5).start_methods.values())
"""
BUILDS_WITH_JOBLIB_AGAIN = """
import joblib, loaderdoctor

def build(): return joblib.Parallel(2)(joblib.delayed(abs)(row) for row in range(8))

if __name__ == "__main__":
    build()
    print(loaderdoctor.check(build, start_methods="fork").ok, sum(build()))
"""


@needs_fork
def test_semaphore_is_private_though_the_shared_memory_cannot_be_copied(project):
    assert run_as_main(project, WAKES_A_JANITOR) == "True 0"


@needs_fork
def test_tensors_of_the_file_system_strategy_are_private_and_stay_usable(project):
    (project / "rows.py").write_text(ROWS_IN_SHARED_TENSORS)
    assert run_as_main(project, MARKS_WHAT_IT_READ) == "ok ok ok ok 0 28 8"


@needs_fork
def test_setting_an_event_neither_wakes_nor_waits_for_a_thread_of_the_callers(project):
    assert run_as_main(project, SETS_AN_EVENT_THAT_IS_WAITED_FOR) == "ok ok skipped skipped True"


@needs_fork
def test_factory_gets_the_rlock_that_a_fork_hook_releases(project):
    assert run_as_main(project, TAKES_AN_RLOCK_AROUND_FORKS) == "ok ok skipped skipped"


def test_factory_does_not_wait_for_the_callers_joblib_workers(project):
    assert run_as_main(project, BUILDS_WITH_JOBLIB_AGAIN) == "True 28"


@needs_fork
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_probe_that_dies_leaves_no_lock_of_the_callers_held(method, project):
    script = DIES_WITH_ITS_LOCKS_HELD.format(method=method)
    assert run_as_main(project, script) == "worker-crash True True True"


LOGS_THROUGH_A_PROGRAM = """
import loaderdoctor, subprocess
tee = subprocess.Popen(["tee", "log"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)

class Rows:
    def __len__(self): return 64
    def __getitem__(self, index): return tee.stdin.write(bytes(20_000)) + index

print(*loaderdoctor.check(Rows(), start_methods="fork").start_methods.values())
tee.communicate()
print(len(open("log").read()))
"""


@needs_fork
def test_what_is_written_to_a_globals_pipe_is_dropped(project):
    assert run_as_main(project, LOGS_THROUGH_A_PROGRAM) == "ok ok skipped skipped 0"
