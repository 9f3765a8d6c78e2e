"""A probe has no process outside it write, end or lose its shared memory."""

import logging.handlers
import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest

import loaderdoctor
from tests.private_files.support import TRAINING, on_each_machine, probe, probe_script
from tests.support import environment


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


@pytest.fixture(params=["own", "managed"])
def records(request):
    with multiprocessing.Manager() as manager:
        yield manager.Queue() if request.param == "managed" else multiprocessing.Queue()


def test_live_object_does_not_log_through_a_queue_of_the_callers(records):
    logger = logging.Logger("queued")
    logger.addHandler(logging.handlers.QueueHandler(records))

    class Logged:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            logger.warning("Read %d.", index)
            return index

    report = loaderdoctor.check(Logged(), start_methods="fork")
    assert report.coverage.samples_read == 8 and not report.findings
    assert records.empty()


LIVE_PROGRAM = """
import os, tempfile, threading, loaderdoctor
local, lock = threading.local(), threading.Lock()
staged = threading.Event()

def stage():
    local.folder = tempfile.TemporaryDirectory(dir=".")
    stage.folder = local.folder.name
    staged.set()
    threading.Event().wait()

def open_own_log():
    Rows.log = open("workers.log", "w")
    lock.release()

class Rows:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with lock:
            return self.log.write("read") + index

threading.Thread(target=stage, daemon=True).start()
staged.wait()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=open_own_log)
report = loaderdoctor.check(Rows(), start_methods="fork", patience=20, select="sample-fails")
assert report.coverage.samples_read == 4 and not report.findings, report
assert os.path.isdir(stage.folder) and open("workers.log").read() == "kept"
"""


def test_fork_of_the_caller_runs_no_hook_or_finalizer_outside_the_view(project):
    (project / "workers.log").write_text("kept")
    (project / "train.py").write_text(LIVE_PROGRAM)
    subprocess.run([sys.executable, "train.py"], cwd=project, env=environment(), check=True)


def test_script_with_the_name_of_a_standard_module_is_not_run(project):
    (project / "statistics.py").write_text("open('norm.json', 'w')")
    (project / "train.py").write_text(TRAINING)
    assert "No problems found" in probe(project, sys.executable, "train.py")


def test_command_imports_its_own_module_of_a_standard_name(project):
    (project / "statistics.py").write_text("MEAN = 0.5")
    (project / "train.py").write_text(f"import torch\nfrom statistics import MEAN\n{TRAINING}")
    assert "No problems found" in probe(project, sys.executable, "train.py")


@on_each_machine
def test_users_own_sitecustomize_is_in_the_view(lacks, project):
    (project / "src").mkdir()
    (project / "src/sitecustomize.py").write_text("open('crash.txt', 'w'); print('customized')")
    (project / "crash.txt").write_text("kept")
    (project / "train.py").write_text(TRAINING)
    launcher = f"export PYTHONPATH=$PYTHONPATH:src; {sys.executable} train.py"
    output = probe(project, "sh", "-c", launcher, lacks=lacks)
    assert "customized" in output and "No problems found" in output
