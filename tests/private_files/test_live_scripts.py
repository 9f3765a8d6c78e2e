"""A script that checks its own loader keeps its open files, databases, locks and handlers."""

import subprocess
import sys
import tempfile
import textwrap

import pytest

from fixtures.restricted import forbid
from tests.private_files.support import WITHOUT_KERNEL_HELP
from tests.support import environment


def run_script(project, source, lacks):
    script = "import loaderdoctor\n" + textwrap.dedent(source)
    return subprocess.run(
        [sys.executable, "-c", script],
        cwd=project,
        env=environment(),
        preexec_fn=lambda: forbid(*lacks),
        capture_output=True,
        text=True,
    )


def test_native_writer_that_the_object_holds_is_redirected(project):
    pytest.importorskip("cv2")
    script = """
        import cv2, functools, numpy
        class Previews:
            of_class = cv2.imwrite
            def __init__(self):
                self.writer = cv2.imwrite
                self.by_format = {"png": cv2.imwrite}
                self.bound = functools.partial(cv2.imwrite, "d.png")
            def __len__(self): return 4
            def __getitem__(self, index):
                image = numpy.zeros((4, 4), "u1")
                assert self.of_class("a.png", image) and self.writer("b.png", image)
                assert self.by_format["png"]("c.png", image) and self.bound(image)
                return image
        print(loaderdoctor.check(Previews(), start_methods="fork").start_methods["fork"])
    """
    done = run_script(project, script, lacks=WITHOUT_KERNEL_HELP)
    assert (done.stdout, list(project.iterdir())) == ("ok\n", []), done.stderr


def test_open_transaction_is_refused_where_its_journal_cannot_be_protected(project):
    script = """
        import sqlite3
        database = sqlite3.connect("cache.db")
        database.execute("CREATE TABLE seen (number)")
        database.execute("INSERT INTO seen VALUES (1)")
        class Committing:
            def __len__(self): return 4
            def __getitem__(self, index): return database.commit() or index
        try:
            loaderdoctor.check(Committing(), start_methods="fork")
        except loaderdoctor.UsageError as error:
            print(error)
        database.commit()
    """
    done = run_script(project, script, lacks=WITHOUT_KERNEL_HELP)
    assert "cache.db has a transaction open" in done.stdout and done.returncode == 0, done.stderr


@pytest.mark.parametrize("lacks", [(), ("namespaces",)])
def test_lmdb_that_is_open_reads_what_the_probe_writes(lacks, project):
    pytest.importorskip("lmdb")
    script = """
        import lmdb
        cache = lmdb.open("cache")
        class Cached:
            def __len__(self): return 16
            def __getitem__(self, index):
                with cache.begin(write=True) as writing:
                    writing.put(b"%d" % index, bytes(5000))
                with cache.begin() as reading:
                    return len(reading.get(b"%d" % index))
        report = loaderdoctor.check(Cached(), start_methods="fork", select="sample-fails")
        print(report.start_methods["none"], cache.stat()["entries"])
    """
    done = run_script(project, script, lacks)
    assert done.stdout == "ok 0\n", done.stderr


def test_temporary_file_and_late_log_in_the_project(project):
    script = """
        import logging, tempfile
        logging.getLogger().addHandler(logging.FileHandler("data.log", delay=True))
        class Recompressed:
            def __len__(self): return 4
            def __getitem__(self, index):
                logging.warning("recompressing")
                with tempfile.NamedTemporaryFile(dir="."):
                    return index
        print(loaderdoctor.check(Recompressed(), start_methods="fork").start_methods["fork"])
    """
    done = run_script(project, script, lacks=("namespaces",))
    assert (done.stdout, list(project.iterdir())) == ("ok\n", []), done.stderr


def test_frozen_caller_keeps_its_staged_data_and_its_log(project):
    script = """
        import atexit, gc, os, tempfile
        def stage():
            folder = tempfile.TemporaryDirectory(dir=".")
            atexit.register(folder.cleanup)
            return folder.name
        staged = stage()
        os.register_at_fork(after_in_child=lambda: open("workers.log", "w").close())
        gc.freeze()
        loaderdoctor.check(range(8), start_methods="fork")
        print(os.path.isdir(staged), os.path.exists("workers.log"), gc.get_freeze_count() > 9999)
    """
    done = run_script(project, script, lacks=())
    assert done.stdout == "True False True\n", done.stderr


def test_callers_handler_of_a_signal_does_not_run_in_the_server(project):
    script = """
        import os, psutil, signal, threading, time
        signal.signal(signal.SIGUSR1, lambda *_: open("last.pt", "w").close())
        class Slow:
            def __len__(self): return 8
            def __getitem__(self, index): return time.sleep(0.2) or index
        def preempt():
            while not any(child.children() for child in psutil.Process().children()):
                time.sleep(0.05)
            for child in psutil.Process().children():
                child.send_signal(signal.SIGUSR1)
        threading.Thread(target=preempt, daemon=True).start()
        print(loaderdoctor.check(Slow(), start_methods="fork").ok)
    """
    done = run_script(project, script, lacks=())
    assert (done.stdout, list(project.iterdir())) == ("True\n", []), done.stderr


@pytest.mark.parametrize("lacks", [("namespaces",), WITHOUT_KERNEL_HELP])
@pytest.mark.parametrize(("write", "verdict"), [("", "ok"), ("linked[index] = 1", "skipped")])
def test_file_that_an_open_hdf5_file_links_to_is_only_read(write, verdict, lacks, project):
    pytest.importorskip("h5py")
    script = f"""
        import h5py, pathlib
        with h5py.File("part.h5", "w") as part:
            part["done"] = [0] * 4
        index_file = h5py.File("all.h5", "a")
        index_file["done"] = h5py.ExternalLink("part.h5", "done")
        index_file.flush()
        before = pathlib.Path("part.h5").read_bytes()
        class Features:
            def __len__(self): return 4
            def __getitem__(self, index):
                linked = index_file["done"]
                {write}
                return linked[index]
        report = loaderdoctor.check(Features(), start_methods="fork")
        print(report.findings, report.start_methods["fork"])
        assert pathlib.Path("part.h5").read_bytes() == before
    """
    done = run_script(project, script, lacks)
    assert (done.stdout, done.returncode) == (f"() {verdict}\n", 0), done.stderr


def test_database_that_an_open_connection_attaches_is_kept(project):
    script = """
        import gc, pathlib, sqlite3
        sqlite3.connect("cache.db").execute("CREATE TABLE seen (number)")
        before = pathlib.Path("cache.db").read_bytes()
        database = sqlite3.connect(":memory:")
        gc.freeze()
        class Caching:
            def __len__(self): return 4
            def __getitem__(self, index):
                database.executescript(
                    "ATTACH 'cache.db' AS cache; INSERT INTO cache.seen VALUES (1); DETACH cache"
                )
                return index
        report = loaderdoctor.check(Caching(), start_methods="fork")
        print(report.findings, "only read" in " ".join(report.not_checked))
        assert pathlib.Path("cache.db").read_bytes() == before
    """
    done = run_script(project, script, lacks=WITHOUT_KERNEL_HELP)
    assert (done.stdout, done.returncode) == ("() True\n", 0), done.stderr


@pytest.mark.parametrize(
    "lacks, parent", [(WITHOUT_KERNEL_HELP, None), (("namespaces",), "/dev/shm")]
)
def test_unread_database_in_wal_mode_is_refused_where_its_log_cannot_be_protected(lacks, parent):
    script = """
        import contextlib, os, sqlite3
        with contextlib.closing(sqlite3.connect("cache.db")) as first:
            first.executescript("PRAGMA journal_mode = WAL; CREATE TABLE seen (number)")
        database = sqlite3.connect("cache.db", timeout=0)
        class Caching:
            def __len__(self): return 4
            def __getitem__(self, index):
                database.executescript("INSERT INTO seen VALUES (1)")
                return index
        try:
            loaderdoctor.check(Caching(), start_methods="fork")
        except loaderdoctor.UsageError as error:
            print(error)
        assert os.listdir() == ["cache.db"]
        database.execute("SELECT * FROM seen").fetchall()
        loaderdoctor.check(Caching(), start_methods="fork")
        assert database.execute("SELECT * FROM seen").fetchall() == []
    """
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        done = run_script(folder, script, lacks)
    assert "cache.db is open in WAL mode" in done.stdout and done.returncode == 0, done.stderr


@pytest.mark.parametrize("before", ["", "before=lambda: None, "])
def test_fork_hook_of_an_installed_package_runs_only_in_the_view(before, project):
    (packages := project / "site-packages").mkdir()
    (packages / "logs.py").write_text(
        "import os\n"
        f"os.register_at_fork({before}after_in_child=lambda: open('child.log', 'w').close())"
    )
    script = """
        import sys
        sys.path.append("site-packages")
        import logs
        assert loaderdoctor.check(range(8), start_methods="fork").ok
    """
    done = run_script(project, script, lacks=())
    assert done.returncode == 0 and not (project / "child.log").exists(), done.stderr


@pytest.mark.parametrize(
    "setting",
    [
        "os.register_at_fork(after_in_child=partial(logging.FileHandler, 'written'))",
        "gc.callbacks.append(lambda *_: os.getpid() == caller or save()); gc.set_threshold(1)",
        "signal.signal(signal.SIGCHLD, lambda *_: os.getpid() == caller or save())",
        "socket.setdefaulttimeout(0.001)",
    ],
)
def test_callers_hooks_and_settings_do_not_act_in_our_processes(setting, project):
    script = f"""
        import gc, logging, os, signal, socket
        from functools import partial
        caller = os.getpid()
        def save(): open("written", "w").close()
        {setting}
        print(loaderdoctor.check(range(8), start_methods="fork").start_methods["none"])
    """
    done = run_script(project, script, lacks=())
    assert (done.stdout, list(project.iterdir())) == ("ok\n", []), done.stderr


def test_lock_that_a_package_takes_before_a_fork_is_free_in_the_probe(project):
    pytest.importorskip("h5py")
    script = """
        import h5py
        with h5py.File("rows.h5", "w") as file:
            file["rows"] = range(8)
        class Rows:
            def __len__(self): return 8
            def __getitem__(self, index):
                with h5py.File("rows.h5") as file:
                    return file["rows"][index]
        assert loaderdoctor.check(Rows(), start_methods="fork").ok
    """
    done = run_script(project, script, lacks=())
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("lacks", [("namespaces",), WITHOUT_KERNEL_HELP])
def test_open_database_that_is_still_empty_gets_no_journal(lacks, project):
    script = """
        import os, sqlite3
        database = sqlite3.connect("cache.db")
        class Caching:
            def __len__(self): return 4
            def __getitem__(self, index):
                database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE seen (number)")
        print(loaderdoctor.check(Caching(), start_methods="fork").findings, os.listdir())
    """
    done = run_script(project, script, lacks)
    assert done.stdout == "() ['cache.db']\n", done.stderr


def test_loaded_hdf5_holds_no_lock_on_a_file_that_it_reaches_through_a_link(project):
    script = """
        import fcntl, h5py
        with h5py.File("part.h5", "w") as part, h5py.File("index.h5", "w") as index:
            part["rows"] = range(4)
            index["rows"] = h5py.ExternalLink("part.h5", "rows")
        class Rows:
            def __len__(self): return 4
            def __getitem__(self, number):
                with h5py.File("index.h5") as index, open("part.h5", "rb") as as_a_job_would:
                    rows = index["rows"]
                    fcntl.flock(as_a_job_would, fcntl.LOCK_EX)
                    return rows[number]
        print(loaderdoctor.check(Rows(), start_methods="fork", patience=10).findings)
    """
    done = run_script(project, script, lacks=["namespaces"])
    assert done.stdout == "()\n", done.stderr


def test_open_database_without_locks_gets_no_journal(project):
    script = """
        import os, sqlite3
        database = sqlite3.connect("file:cache.db?nolock=1", uri=True)
        database.execute("CREATE TABLE seen (number)")
        class Caching:
            def __len__(self): return 4
            def __getitem__(self, index):
                with database:
                    return database.execute("INSERT INTO seen VALUES (1)").rowcount
        print(loaderdoctor.check(Caching(), start_methods="fork").findings, os.listdir())
    """
    done = run_script(project, script, WITHOUT_KERNEL_HELP)
    assert done.stdout == "() ['cache.db']\n", done.stderr


def test_compiled_save_is_refused_where_the_kernel_would_let_it_write(project):
    (project / "steps.py").write_text(
        "import torch\n@torch.jit.script\ndef dump(x: torch.Tensor): torch.save(x, 'bad.pt')"
    )
    script = """
        import steps, torch
        class Dumping:
            def __len__(self): return 4
            def __getitem__(self, index): return steps.dump(torch.ones(1)) or index
        print(loaderdoctor.check(Dumping(), start_methods="fork"))
    """
    done = run_script(project, script, WITHOUT_KERNEL_HELP)
    assert "compiled a torch.save in dump" in " ".join((done.stdout + done.stderr).split())
    assert not (project / "bad.pt").exists()
