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

import loaderdoctor
from fixtures import file_operations
from fixtures.file_operations import describe_tree, make_tree
from loaderdoctor.process.reaping import is_alive
from tests.private_files.support import (
    WITHOUT_KERNEL_HELP,
    WITHOUT_PRIVILEGES,
    on_each_machine,
    probe,
    probe_script,
    start,
)
from tests.support import COMMAND, environment, wait_until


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
        import os, pickle, pytest
        os.makedirs("scratch/cat")
        with pytest.raises(TypeError, match="DirEntry"):
            pickle.dumps(list(os.scandir()))
        with os.scandir("subset") as entries:
            assert {one.path: one.is_dir() for one in entries} == {
                "subset/cat": True, "subset/notes": False
            }
    """
    probe_script(project, script, lacks=["namespaces"])


def test_listed_file_keeps_its_size_after_it_is_removed(project):
    script = """
        import os
        open("old.pt", "w").write("weights")
        entry = next(one for one in os.scandir() if one.name == "old.pt" and one.stat())
        os.remove(entry)
        assert entry.stat().st_size == 7
    """
    probe_script(project, script, lacks=["namespaces"])
