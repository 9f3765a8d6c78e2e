"""A probe sees its own writes, and leaves every file as it found it."""

import random
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from torch.utils.data import IterableDataset, get_worker_info

import loaderdoctor
from fixtures import file_operations
from fixtures.file_operations import describe_tree, make_tree
from loaderdoctor.process.reaping import is_alive
from tests.private_files.support import (
    WITHOUT_KERNEL_HELP,
    on_each_machine,
    probe,
    probe_script,
    start,
)
from tests.support import COMMAND, alarms, environment, wait_until

WITHOUT_PRIVILEGES = ("unshare", "--user", "--map-user=1", "--map-group=1")


@on_each_machine
@pytest.mark.parametrize("seed", range(8))
def test_random_operations_come_out_as_they_do_for_real(seed, lacks, project, tmp_path):
    command = sys.executable, file_operations.__file__, str(seed), "150"
    make_tree(project)
    make_tree(twin := tmp_path / "twin")
    for_real = subprocess.run(command, cwd=twin, capture_output=True, text=True, check=True).stdout
    probed = probe(project, *command, lacks=lacks).splitlines()
    assert [line for line in probed if line.startswith("did")] == for_real.splitlines()
    assert describe_tree(twin) != describe_tree(project)


@on_each_machine
@pytest.mark.parametrize("seed", range(8))
def test_random_operations_ended_at_a_random_moment_change_nothing(seed, lacks, project):
    make_tree(project)
    before, choices = describe_tree(project), random.Random(seed)
    script = sys.executable, file_operations.__file__, seed, 100_000, 0.001
    tool = start(project, "check", "--", *script, lacks=lacks)
    for _ in range(choices.randrange(10, 200)):
        assert tool.stdout.readline().startswith("did")
    processes = [psutil.Process(tool.pid), *psutil.Process(tool.pid).children(recursive=True)]
    ending = choices.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "all at once"])
    for process in processes if ending == "all at once" else processes[:1]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL if ending == "all at once" else ending)
    assert describe_tree(project) == before
    tool.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, processes)))
    assert describe_tree(project) == before


@on_each_machine
def test_job_that_writes_beside_a_probe_keeps_what_it_wrote(lacks, project):
    (project / "last.pt").write_text("step 1")
    script = """
        import os, time
        os.mkdir("run")
        for name in ("last.pt", "run/best.pt"):
            open(name, "w").write("the probe's")
        print("written", flush=True)
        time.sleep(60)
    """
    tool = start(project, "check", "--", sys.executable, "-c", textwrap.dedent(script), lacks=lacks)
    assert tool.stdout.readline() == "written\n"
    assert (project / "last.pt").read_text() == "step 1"
    (project / "run").mkdir()
    for name in ("last.pt", "run/best.pt"):
        (project / name).write_text("step 2")
    tool.terminate()
    tool.communicate(timeout=60)
    assert describe_tree(project) == {"last.pt": b"step 2", "run": False, "run/best.pt": b"step 2"}


def test_write_that_goes_round_the_view_is_refused_without_the_kernel(project):
    (project / "best.pt").write_text("kept")
    script = """
        import _io, pytest
        with pytest.raises(PermissionError):
            _io.FileIO("best.pt", "w")
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_live_object_does_not_write_through_what_the_caller_has_open(project):
    np.zeros(8).tofile(project / "seen.bin")

    class Logged:
        seen = np.memmap(project / "seen.bin", float, "r+")
        log = open(project / "log", "a", buffering=1)  # noqa: SIM115
        opener = open

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.seen[index] = 1
            self.log.write("read\n")
            with closing(sqlite3.connect(project / "made.db")) as database:
                database.execute("CREATE TABLE IF NOT EXISTS t (a)")
            return index

    before = describe_tree(project)
    with Logged.log:
        report = loaderdoctor.check(Logged(), start_methods="fork")
    assert report.coverage.samples_read == 8 and describe_tree(project) == before


def test_callers_log_gains_no_line(project):
    script = """
import logging, loaderdoctor
logging.basicConfig(filename="train.log", level=logging.DEBUG)
assert loaderdoctor.check(range(8), start_methods="fork").findings == ()
"""
    subprocess.run([sys.executable, "-c", script], cwd=project, env=environment(), check=True)
    assert "Session" not in (project / "train.log").read_text()


def test_file_that_another_worker_has_just_removed_is_made_again(project):
    script = """
        import contextlib, multiprocessing.dummy, os
        def use_a_marker(number):
            open("busy", "w").close()
            with contextlib.suppress(FileNotFoundError):
                os.remove("busy")
        multiprocessing.dummy.Pool(4).map(use_a_marker, range(1000))
    """
    probe_script(project, script, lacks=["namespaces"])


@pytest.mark.parametrize("lacks", [(), ("namespaces",)])
def test_lock_file_has_one_holder_at_a_time(lacks, project):
    script = """
        import contextlib, multiprocessing.dummy, os
        def hold_the_lock(number):
            with contextlib.suppress(FileExistsError):
                open("lock", "x").close()
                os.rename("lock", f"{number}.done") if number % 2 else os.remove("lock")
        multiprocessing.dummy.Pool(4).map(hold_the_lock, range(4000))
        open("lock", "x")
    """
    probe_script(project, script, lacks=lacks)


@pytest.mark.parametrize("launcher", [(), WITHOUT_PRIVILEGES])
def test_probe_sees_a_file_for_which_it_has_waited(launcher, needs_overlay, project):
    script = "[ -e ready ] || echo missed; until [ -e ready ]; do sleep 0.5; done; echo seen"
    command = [*launcher, *COMMAND, "check", "--", "sh", "-c", script]
    with subprocess.Popen(
        command, cwd=project, env=environment(), stderr=subprocess.PIPE, text=True
    ) as tool:
        assert tool.stderr.readline() == "missed\n"
        (project / "ready").touch()
        assert "seen" in tool.stderr.read().splitlines()


MARKS_ITS_SHARD_AS_DONE = """
import os
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
SCALE = None

class Resuming(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for shard in [worker.id] if worker else [0, 1]:
            if not os.path.exists(f"{shard}.done"):
                yield from (SCALE * (shard * 8 + row) for row in range(8))
                open(f"{shard}.done", "w").close()

if __name__ == "__main__":
    SCALE = 2
    list(DataLoader(Resuming(), 4, num_workers=2))
"""


def test_run_that_an_earlier_one_has_left_nothing_is_no_pass(project):
    (project / "train.py").write_text(MARKS_ITS_SHARD_AS_DONE)
    methods = "--start-method=fork", "--start-method=spawn"
    tool = start(project, "check", *methods, "--", sys.executable, "train.py")
    assert "Fails under spawn" in tool.communicate(timeout=300)[0]


def test_shard_that_an_earlier_read_has_moved_is_no_finding(project):
    (shard := project / "0.txt").write_text("1 2 3 4")

    class Inbox(IterableDataset):
        def __iter__(self):
            if not get_worker_info() or get_worker_info().id == 0:
                yield from map(int, shard.read_text().split())
                shard.rename(project / "done.txt")

    report = loaderdoctor.check(Inbox(), start_methods="fork")
    assert alarms(report) == set() and "moved or removed 0.txt" in " ".join(report.not_checked)


def test_raw_file_is_private_without_the_kernel(project):
    (project / "best.pt").write_text("kept")
    script = """
        import io
        with io.FileIO("best.pt", mode="w") as file:
            file.write(b"new")
        assert isinstance(file, io.FileIO) and isinstance(open("best.pt", "rb").raw, io.FileIO)
        assert file.name == "best.pt" and io.FileIO("best.pt").read() == b"new"
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_listed_link_leads_to_a_folder_that_the_script_has_made(project):
    (project / "subset").mkdir()
    (project / "subset" / "cat").symlink_to("../scratch/cat")
    (project / "subset" / "notes").touch()
    script = """
        import os
        os.makedirs("scratch/cat")
        with os.scandir("subset") as entries:
            assert {one.path: one.is_dir() for one in entries} == {
                "subset/cat": True, "subset/notes": False
            }
    """
    probe_script(project, script, lacks=["namespaces"])


READS_WHAT_THE_VIEW_HIDES = """
import ctypes, numpy as np, os, subprocess
from torch.utils.data import DataLoader

def open_natively(path):
    if ctypes.CDLL(None).open(path.encode(), 0) < 0:
        raise FileNotFoundError(2, os.strerror(2), path)

{start}

class Rows:
    def __len__(self): return 4
    def __getitem__(self, index):
        {read}
        return index

list(DataLoader(Rows(), 2, num_workers=2))
"""


@pytest.mark.parametrize(
    ("lacks", "start_up", "read", "reason"),
    [
        (["namespaces"], "os.symlink('data', 'in')", "open_natively('in/rows')", "or a link to it"),
        (
            [],
            "early = np.memmap('data/rows', mode='r')",
            "np.memmap('data/rows')[index] = 1; assert early[index]",
            "an earlier map of it",
        ),
        (
            [],
            "",
            "open('../pack', 'ab', 0).write(b'1'); assert os.path.getsize('../pack') > 10**9",
            "appended to it was dropped",
        ),
    ],
)
def test_sample_that_misses_a_private_write_is_no_finding(lacks, start_up, read, reason, project):
    (project / "data").mkdir()
    (project / "data" / "rows").write_bytes(bytes(4))
    with open(project.with_name("pack"), "wb") as pack:
        pack.truncate(10**9)
    (project / "train.py").write_text(READS_WHAT_THE_VIEW_HIDES.format(start=start_up, read=read))
    output = " ".join(probe(project, sys.executable, "train.py", lacks=lacks).split())
    assert reason in output and "error[" not in output


def test_folder_that_is_made_anew_without_privileges_is_no_finding(needs_overlay, project):
    (project / "data").mkdir()
    (project / "data" / "old").touch()
    start_up = "os.rename('data', 'before'); os.mkdir('data'); os.system('echo 1 > data/rows')"
    script = READS_WHAT_THE_VIEW_HIDES.format(start=start_up, read="open('data/rows')")
    command = [*WITHOUT_PRIVILEGES, *COMMAND, "check", "--start-method=fork", "--"]
    (project / "train.py").write_text(script)
    done = subprocess.run(
        [*command, sys.executable, "train.py"],
        cwd=project,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert "made data anew" in " ".join(done.stdout.split()) and "error[" not in done.stdout
