"""A probe has no process outside it write, end or lose its shared memory."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest

import loaderdoctor
from tests.private_files.support import (
    TRAINING,
    WITHOUT_KERNEL_HELP,
    on_each_machine,
    probe,
    probe_script,
    start,
)
from tests.support import ROOT, needs_fork


@pytest.fixture
def real_job():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as job:
        yield job
        job.kill()


@on_each_machine
def test_launcher_ends_its_own_processes_and_not_the_last_run(lacks, project, real_job):
    (project / "run.sh").write_text(
        f"kill {real_job.pid}; echo {real_job.pid} | xargs kill -9\n"
        'sleep 100 & kill -s TERM $!; wait $!; echo "own: $?"; "$@"'
    )
    script = f"""
import psutil, pytest, subprocess
with pytest.raises(psutil.Error):
    psutil.Process({real_job.pid}).kill()
child = subprocess.Popen(["sleep", "100"], start_new_session=True)
child.terminate()
assert child.wait() == -15
{TRAINING}"""
    output = probe(project, "bash", "run.sh", sys.executable, "-c", script, lacks=lacks)
    assert "own: 143" in output and "No problems found" in output
    assert real_job.poll() is None


@on_each_machine
def test_launcher_cannot_hand_its_job_to_a_daemon(lacks, project, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "sbatch").write_text("#!/bin/sh\necho Submitted")
    (programs / "sbatch").chmod(0o755)
    path = f"{programs}:{os.environ['PATH']}"
    output = probe(project, "sh", "-c", "sbatch job.sh; true", lacks=lacks, PATH=path)
    assert "sbatch was not run" in output and "Submitted" not in output


@on_each_machine
def test_block_of_a_running_job_outlasts_a_script_that_makes_it_anew(lacks, project):
    block = SharedMemory(create=True, size=4)
    block.buf[:] = b"kept"
    script = f"""
        from multiprocessing.shared_memory import SharedMemory
        old = SharedMemory({block.name!r})
        assert bytes(old.buf) == b"kept"
        old.buf[0] = 0
        old.unlink()
        new = SharedMemory({block.name!r}, create=True, size=4)
        new.buf[:] = b"mine"
        assert bytes((again := SharedMemory({block.name!r})).buf) == b"mine"
    """
    try:
        probe_script(project, script, lacks=lacks)
        assert Path("/dev/shm", block.name).read_bytes() == b"kept"
    finally:
        block.unlink()


def test_block_that_a_script_hides_from_the_resource_tracker_is_removed(project):
    name = f"cache-{os.getpid()}"
    script = f"""
        from multiprocessing import resource_tracker, shared_memory
        resource_tracker.register = lambda *_: None
        block = shared_memory.SharedMemory({name!r}, create=True, size=4)
    """
    probe_script(project, script, lacks=["namespaces"])
    assert not list(Path("/dev/shm").glob(f"*{name}"))


@pytest.mark.parametrize("lacks", [(), ("namespaces",)])
def test_arrays_of_the_sharedarray_package_are_private(lacks, project):
    arrays = pytest.importorskip("SharedArray")
    old, new = f"scan-{os.getpid()}", f"new-scan-{os.getpid()}"
    arrays.create(old, (2, 3), "f4")[:] = 7
    script = f"""
        import os, SharedArray
        scan = SharedArray.attach("shm://{old}")
        assert scan.tolist() == SharedArray.attach("{old}", ro=True).tolist() == [[7] * 3] * 2
        scan -= 1
        SharedArray.delete("{old}")
        assert not os.path.exists("/dev/shm/{old}")
        SharedArray.create("shm://{new}", 2)[:] = 5
        assert os.path.exists("/dev/shm/{new}") and SharedArray.attach("{new}").sum() == 10
    """
    try:
        probe_script(project, script, lacks=lacks)
        assert arrays.attach(old).sum() == 42 and not os.path.exists(f"/dev/shm/{new}")
    finally:
        arrays.delete(old)


def test_semaphores_of_joblib_are_removed(project):
    script = """
        import joblib, os, torch
        assert joblib.Parallel(2)(joblib.delayed(abs)(row) for row in (-1, -2)) == [1, 2]
        print("process", os.getpid())
    """
    (project / "train.py").write_text(textwrap.dedent(script) + TRAINING)
    output = probe(project, sys.executable, "train.py", lacks=["namespaces"])
    pid = re.search(r"process (\d+)", output)[1]
    assert not list(Path("/dev/shm").glob(f"sem.loky-{pid}-*"))


def test_shell_stages_data_in_shared_memory_privately(needs_overlay, project):
    name = f"/dev/shm/staged-{os.getpid()}"
    launcher = f"set -e; echo $$ > {name}.lock; mkdir {name}; echo rows > {name}/a; cat {name}/a"
    assert "rows" in probe(project, "sh", "-c", launcher).splitlines()
    assert not os.path.exists(name) and not os.path.exists(f"{name}.lock")


def test_live_object_does_not_write_to_a_map_in_shared_memory():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        np.ones(8).tofile(file.name)

        class Halved:
            rows = np.memmap(file.name, float, "r+")

            def __len__(self):
                return 8

            def __getitem__(self, index):
                self.rows[index] /= 2
                return index

        assert loaderdoctor.check(Halved(), start_methods="fork").coverage.samples_read == 8
        assert np.fromfile(file.name).tolist() == [1] * 8


LOGGING_THROUGH_A_QUEUE = """
import logging.handlers, multiprocessing, loaderdoctor

class Logged:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        logger.warning("Read %d.", index)
        return index

records = {queue}
logger = logging.Logger("queued")
logger.addHandler(logging.handlers.QueueHandler(records))
report = loaderdoctor.check(Logged(), start_methods="fork")
print(report.coverage.samples_read, report.findings, records.empty())
"""


@needs_fork
@pytest.mark.parametrize("maker", ["", ".Manager()"], ids=["own", "managed"])
def test_live_object_does_not_log_through_a_queue_of_the_callers(maker):
    queue = f"multiprocessing.get_context('fork'){maker}.Queue()"
    script = LOGGING_THROUGH_A_QUEUE.format(queue=queue)
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed == "8 () True\n"


@on_each_machine
def test_named_pipe_of_a_real_job_is_not_read(lacks, project):
    os.mkfifo(project / "records")
    pipe = os.open(project / "records", os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, b"record")
    (project / "train.py").write_text("""
import os, torch
os.mkfifo("own")
os.close(os.open("own", os.O_RDWR))
class Records(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield open("records", "rb", buffering=0).read(6)
list(torch.utils.data.DataLoader(Records()))
""")
    tool = start(
        project, "check", "--start-method=fork", "--", sys.executable, "train.py", lacks=lacks
    )
    output = " ".join(tool.communicate(timeout=300)[0].split())
    assert os.read(pipe, 6) == b"record"
    os.close(pipe)
    assert "records is a named pipe" in output and "error[" not in output


@on_each_machine
def test_shared_memory_manager_works_in_a_temporary_folder_as_deep_as_that_of_macos(lacks):
    with tempfile.TemporaryDirectory(prefix="t" * 32, dir="/tmp") as folder:
        (project := Path(folder, "project")).mkdir()
        strategy = "import torch; torch.multiprocessing.set_sharing_strategy('file_system')"
        (project / "train.py").write_text(strategy + TRAINING)
        output = probe(project, sys.executable, "train.py", lacks=lacks)
        links = [os.path.realpath(link) for link in Path("/tmp").glob("loaderdoctor-*")]
    assert "Works" in output and "terminate called" not in output
    assert not any(link.startswith(folder) for link in links)


FEEDS_A_WRITER = """
import multiprocessing, torch
from torch.utils.data import DataLoader

class Cached:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        to_write.put(index)
        return index

to_write = multiprocessing.get_context("fork").JoinableQueue(4)
"""
CHECKS_LIVE = """
import loaderdoctor
torch.multiprocessing.set_sharing_strategy("file_system")
kept = torch.ones(2).share_memory_()
report = loaderdoctor.check(DataLoader(Cached(), 4), start_methods="fork", patience=5)
print(report.coverage.samples_read, report.findings, to_write.qsize())
"""
VALIDATES_FIRST = """
val_loader = DataLoader(Cached(), 4, sampler=range(4))
train_loader = DataLoader(torch.ones(8, 1), 4)
def write():
    while True:
        to_write.get(), to_write.task_done()
multiprocessing.get_context("fork").Process(target=write, daemon=True).start()
list(val_loader)
to_write.join()
for batch in train_loader:
    batch.requires_grad_().sum().backward()
"""


@needs_fork
def test_live_object_keeps_the_counts_of_its_queue_and_its_shared_memory_manager():
    script = FEEDS_A_WRITER + CHECKS_LIVE
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed == "16 () 0\n"


def test_script_can_join_its_queue_after_its_validation_loader_was_probed(project):
    (project / "train.py").write_text(FEEDS_A_WRITER + VALIDATES_FIRST)
    assert probe(project, sys.executable, "train.py").startswith("Works under fork")


def test_torchrun_does_not_use_the_rendezvous_of_a_real_job(project):
    (project / "train.py").write_text("import os; print('id', os.environ['TORCHELASTIC_RUN_ID'])")
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--rdzv-id=exp1"
    command = sys.executable, "-m", "torch.distributed.run", *rendezvous, "train.py"
    assert "id exp1-loaderdoctor" in probe(project, *command)


@pytest.mark.parametrize(
    "stop",
    [
        "os.system('kill {pid}')",
        "subprocess.run('kill -9 {pid}', shell=True)",
        "subprocess.run(['sh', '-c', 'kill {pid}'])",
        "assert subprocess.check_output(['sh', 'stop.sh', '{pid}']) == b'stop.sh 143\\n'",
    ],
)
def test_sh_does_not_end_the_last_run(stop, project, real_job):
    (project / "stop.sh").write_text(
        'kill $1; sleep 100 & kill -0 $! && kill $!; wait $!; echo "$0 $?"'
    )
    script = f"import os, subprocess\n{stop.format(pid=real_job.pid)}"
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)
    assert real_job.poll() is None


def test_semaphore_that_is_made_before_torch_is_imported_is_removed(project):
    script = """
        import multiprocessing
        lock = multiprocessing.get_context("spawn").Lock()
        print("semaphore", lock._semlock.name)
    """
    (project / "train.py").write_text(textwrap.dedent(script) + TRAINING)
    output = probe(project, sys.executable, "train.py", lacks=["namespaces"])
    name = re.search(r"semaphore /(\S+)", output)[1]
    assert not Path(f"/dev/shm/sem.{name}").exists()
