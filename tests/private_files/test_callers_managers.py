"""A live object's probes get copies of what is in the caller's manager, and run no code there."""

import sys

import pytest

from tests.private_files.support import run_as_main
from tests.support import needs_fork

USES_A_MANAGERS_QUEUE = """
import loaderdoctor, {package} as multiprocessing
from torch.utils.data import DataLoader

class Rows:
    def __init__(self, queue): self.queue = queue
    def __len__(self): return 4
    def __getitem__(self, index): return int(self.queue.{use} or 0)

if __name__ == "__main__":
    with multiprocessing.Manager() as manager:
        queue = manager.Queue()
        queue.put(1)
        report = loaderdoctor.check(DataLoader(Rows(queue)), start_methods={methods})
        assert queue.qsize() == 1 and not report.findings
        print(report)
"""
WRITES_THROUGH_A_MANAGER = """
import contextlib, loaderdoctor
from multiprocessing.managers import SyncManager

class Visits:
    def add(self, index): print(index, file=open("visits.txt", "a"))
    def empty(self): open("visits.txt", "w").close()
class Manager(SyncManager): pass
Manager.register("Visits", Visits)

class Rows:
    def __init__(self, visits, cache): self.visits, self.cache = visits, cache
    def __len__(self): return 4
    def __getitem__(self, index):
        with contextlib.suppress(Exception):
            return {use} or index

if __name__ == "__main__":
    with Manager() as manager:
        report = loaderdoctor.check(Rows(manager.Visits(), manager.dict()), start_methods="fork")
        assert not report.findings
        print(report)
"""
STAGED_ROWS = """
import pathlib

class Rows:
    def __init__(self, manager):
        self.paths, self.order = manager.dict(), manager.list([manager.list([0])])
        self.reads, self.state = manager.Value("i", 0), manager.Namespace(last=None)
        self.has_begun = manager.Event()
    def __len__(self): return 8
    def __getitem__(self, index):
        if index not in self.paths:
            pathlib.Path(f"row{index}.txt").write_text(str(index))
            self.paths[index] = f"row{index}.txt"
        self.order[0].append(index)
        self.reads.value += 1
        self.state.last = index
        self.has_begun.set()
        assert index in list(self.paths) and index in self.paths.keys() and self.has_begun.wait()
        assert self.order[0][:][0] == 0 < self.reads.value and self.paths.get("none") is None
        return int(pathlib.Path(self.paths[index]).read_text())
"""
KEEPS_ITS_INDEX_IN_A_MANAGER = """
import loaderdoctor, multiprocessing
from rows import Rows

if __name__ == "__main__":
    rows = Rows(multiprocessing.Manager())
    print(*loaderdoctor.check(rows).start_methods.values())
    print(rows.paths, rows.order[0], rows.reads.value, rows.state.last, rows.has_begun.is_set())
"""
SHARES_OUT_THROUGH_A_MANAGER = """
import loaderdoctor, multiprocessing, torch

class Stream(torch.utils.data.IterableDataset):
    def __init__(self): self.left, self.readers = manager.list(range(16)), manager.Semaphore(2)
    def __iter__(self):
        while True:
            with self.readers:
                try: row = self.left.pop()
                except IndexError: return
            yield row

manager = multiprocessing.get_context("fork").Manager()
stream = Stream()
print(loaderdoctor.check(stream, start_methods="fork").ok, len(stream.left))
"""
MAKES_A_LOG_IN_A_MANAGER = """
import loaderdoctor
from multiprocessing.managers import SyncManager

class Log:
    def __init__(self): open("skipped.txt", "w").close()
class Manager(SyncManager): pass
Manager.register("Log", Log)

def build():
    manager.Queue().put(manager.dict(a=1)["a"])
    return manager.Log() and [1, 2]

if __name__ == "__main__":
    with Manager() as manager:
        try: loaderdoctor.check(build)
        except loaderdoctor.UsageError as error: print(error)
"""
HAS_ONLY_A_LIVE_COLLATE_FN = """
import loaderdoctor, multiprocessing

def collate(samples):
    queue.put("a line for the log")
    return samples

queue = multiprocessing.get_context("fork").Manager().Queue()
print(loaderdoctor.check("rows:rows", collate_fn=collate, start_methods="fork").ok, queue.qsize())
"""
COUNTS_IN_A_MANAGERS_TENSOR = """
import loaderdoctor, multiprocessing, torch

class Rows:
    def __init__(self):
        self.stats, self.lock = manager.dict(counts=torch.zeros(2), reads=0), manager.Lock()
        self.skipped = manager.list([9, 3])
    def __len__(self): return 4
    def __getitem__(self, index):
        with self.lock:
            self.stats["counts"].add_(1)
            self.stats["reads"] += 1
            assert dict(self.stats.items())["counts"][0] == self.stats.copy()["reads"]
        assert list(reversed(self.skipped)) == [3, 9]
        assert 9 in self.skipped and index + 4 not in self.skipped
        return index

manager = multiprocessing.get_context("fork").Manager()
rows = Rows()
rows.lock.acquire()
print(loaderdoctor.check(rows, start_methods="fork").ok, rows.stats["counts"].tolist())
"""
READS_PART_OF_A_MANAGERS_CACHE = """
import loaderdoctor, multiprocessing

class Large:
    def __reduce__(self):
        sent.value += 1
        return Large, ()

class Rows:
    def __len__(self): return 4
    def __getitem__(self, index):
        cache[index] = cache.get(index, 0) + rows[0] + state.scale
        return index

sent = multiprocessing.RawValue("i")
manager = multiprocessing.get_context("fork").Manager()
cache, rows = manager.dict({0: 1, "other": Large()}), manager.list([1, Large()])
state = manager.Namespace(scale=1, other=Large())
sent.value = 0
print(loaderdoctor.check(Rows(), start_methods="fork").ok, sent.value, cache[0])
"""
ASKS_A_MANAGER_FOR_BLOCKS = """
import loaderdoctor, os
from multiprocessing.managers import SharedMemoryManager

class Rows:
    def __len__(self): return 4
    def __getitem__(self, index): return manager.SharedMemory(8).size

if __name__ == "__main__":
    with SharedMemoryManager() as manager:
        print(loaderdoctor.check(Rows(), start_methods="fork").ok)
        block = manager.SharedMemory(8)
    print(os.path.exists(f"/dev/shm/{block.name}"))
"""
SCALES_VIEWS_IN_A_MANAGER = """
import loaderdoctor, multiprocessing, torch

class Rows:
    def __len__(self): return 16
    def __getitem__(self, index):
        if index not in scaled:
            rows[index].div_(2)
            scaled[index] = True
        return rows[index][0] + graph["edges"].to_dense().sum()

images = torch.ones(16, 600_000)
manager = multiprocessing.get_context("fork").Manager()
rows, scaled = manager.list(list(images)), manager.dict()
edges = torch.eye(2)
graph = manager.dict(edges=edges if torch.__version__ < "2.2" else edges.to_sparse())
print(loaderdoctor.check(Rows(), start_methods="fork").ok, images.min().item())
"""
LOSES_A_KEY_MEANWHILE = """
import loaderdoctor, multiprocessing, pathlib, threading, time

class Rows:
    def __len__(self): return 4
    def __getitem__(self, index):
        cache[index] = index
        pathlib.Path("signals/written").touch()
        while "old" in cache:
            time.sleep(0.01)
        return cache.get("old", 0)

def evict():
    while not pathlib.Path("signals/written").exists():
        time.sleep(0.01)
    del cache["old"]

cache = multiprocessing.get_context("fork").Manager().dict(old=1)
threading.Thread(target=evict, daemon=True).start()
print(*loaderdoctor.check(Rows(), start_methods="fork", patience=5).start_methods.values())
"""


@pytest.mark.parametrize(("use", "verdict"), [("put(index)", "No problems"), ("get()", "manager")])
def test_queue_in_the_callers_manager_stays_as_it_was(use, verdict, project):
    source = USES_A_MANAGERS_QUEUE.format(use=use, package="multiprocessing", methods=None)
    assert verdict in run_as_main(project, source)


@needs_fork
def test_queue_in_a_manager_of_the_multiprocess_package_stays_as_it_was(project):
    pytest.importorskip("multiprocess")
    source = USES_A_MANAGERS_QUEUE.format(
        use="put(index)", package="multiprocess", methods=["fork"]
    )
    assert "No problems" in run_as_main(project, source)


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        ("self.visits.add(index)", "Visits in a manager"),
        ("self.visits.empty()", "Visits in a manager"),
        ("self.cache.get(index)", "No problems"),
    ],
)
def test_manager_of_the_callers_runs_none_of_the_users_code(use, verdict, project):
    assert verdict in run_as_main(project, WRITES_THROUGH_A_MANAGER.format(use=use))
    assert not (project / "visits.txt").exists()


@needs_fork
def test_index_of_a_private_cache_is_private_too(project):
    (project / "rows.py").write_text(STAGED_ROWS)
    assert run_as_main(project, KEEPS_ITS_INDEX_IN_A_MANAGER) == "ok ok ok ok {} [0] 0 None False"


@needs_fork
@pytest.mark.skipif(sys.version_info < (3, 11), reason="a semaphore does not tell its value")
def test_workers_share_the_copy_of_a_managers_list(project):
    assert run_as_main(project, SHARES_OUT_THROUGH_A_MANAGER) == "True 16"


@needs_fork
def test_manager_of_the_callers_runs_no_constructor_of_the_users(project):
    (project / "skipped.txt").write_text("7")
    assert "the Log in a manager of yours" in run_as_main(project, MAKES_A_LOG_IN_A_MANAGER)
    assert (project / "skipped.txt").read_text() == "7"


@needs_fork
def test_live_collate_fn_is_kept_from_the_callers_manager(project):
    (project / "rows.py").write_text("rows = list(range(8))")
    assert run_as_main(project, HAS_ONLY_A_LIVE_COLLATE_FN) == "True 0"


@needs_fork
def test_tensor_and_lock_in_a_manager_are_private(project):
    assert run_as_main(project, COUNTS_IN_A_MANAGERS_TENSOR) == "True [0.0, 0.0]"


@needs_fork
def test_members_that_no_probe_reads_are_not_fetched_from_a_manager(project):
    assert run_as_main(project, READS_PART_OF_A_MANAGERS_CACHE) == "True 0 1"


@needs_fork
def test_shared_memory_manager_still_frees_the_callers_blocks(project):
    assert run_as_main(project, ASKS_A_MANAGER_FOR_BLOCKS) == "True False"


@needs_fork
def test_views_and_sparse_tensors_in_a_manager_are_private(project):
    assert run_as_main(project, SCALES_VIEWS_IN_A_MANAGER) == "True 1.0"


@needs_fork
def test_key_that_the_caller_evicts_is_gone_from_the_copy_too(project, monkeypatch):
    (project / "signals").mkdir()
    monkeypatch.setenv("LOADERDOCTOR_WRITABLE", "signals")
    assert run_as_main(project, LOSES_A_KEY_MEANWHILE) == "ok ok skipped skipped"
