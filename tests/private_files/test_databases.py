"""Databases, and the files that they reach by themselves, stay in the view."""

import os
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import h5py
import pytest

from fixtures.restricted import forbid
from tests.private_files.support import (
    WITHOUT_KERNEL_HELP,
    on_each_machine,
    probe_script,
    run_with_mount,
    start,
)
from tests.support import COMMAND, environment


@on_each_machine
def test_files_that_a_database_reaches_by_itself_are_read_and_kept(lacks, project):
    with closing(sqlite3.connect(project / "history.db")) as database:
        database.executescript("CREATE TABLE runs (name); INSERT INTO runs VALUES ('first')")
    (project / "data").mkdir()
    with h5py.File(project / "data/shard.h5", "w") as file:
        file["x"] = [1, 2]
    with h5py.File(project / "data/all.h5", "w") as file:
        file["shard"] = h5py.ExternalLink("shard.h5", "/")
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource("shard.h5", "x", (2,))
        file.create_virtual_dataset("joined", layout)
    script = """
        import contextlib, h5py, sqlite3
        database = sqlite3.connect(":memory:", isolation_level=None)
        with contextlib.suppress(sqlite3.Error):
            database.execute("ATTACH DATABASE ? AS new", ["new.db"])
        database.execute("ATTACH DATABASE 'history.db' AS history")
        assert database.execute("SELECT * FROM history.runs").fetchall() == [("first",)]
        database.execute("PRAGMA journal_mode=WAL")
        for write in ("DELETE FROM runs", "DROP TABLE runs", "VACUUM INTO 'backup.db'"):
            with contextlib.suppress(sqlite3.Error):
                database.execute(write)
        assert h5py.File("data/all.h5", "a")["shard/x"][1] == 2
        with contextlib.suppress(OSError, RuntimeError), h5py.File("data/all.h5", "a") as file:
            file["shard/x"].attrs["mean"] = 1.5
        with contextlib.suppress(OSError), h5py.File("data/linked.h5", "w") as file:
            file["shard"] = h5py.ExternalLink("shard.h5", "/")
            del file["shard/x"]
        with contextlib.suppress(OSError), h5py.File("data/all.h5", "w") as file:
            file["shard"] = h5py.ExternalLink("shard.h5", "/")
            file.create_group("shard/runs/first")
        h5py.File(h5py.h5f.open(b"data/shard.h5")).attrs["mean"] = 1.5
        with contextlib.suppress(OSError), h5py.File("data/new.h5", "w") as file:
            (layout := h5py.VirtualLayout((2,), int))[:] = h5py.VirtualSource("shard.h5", "x", (2,))
            file.create_virtual_dataset("joined", layout)[:] = 0
    """
    probe_script(project, script, lacks=lacks)
    probe_script(
        project, "import h5py; assert h5py.File('data/all.h5', 'a')['joined'][1] == 2", lacks=lacks
    )


@on_each_machine
def test_attached_database_keeps_its_log(lacks, project):
    crashes = (
        "import os, sqlite3; database = sqlite3.connect('runs.db'); "
        "database.executescript('PRAGMA journal_mode=WAL; CREATE TABLE runs (name)'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", crashes], cwd=project, check=True)
    script = """
        import contextlib, sqlite3
        with contextlib.suppress(sqlite3.Error):
            database = sqlite3.connect(":memory:")
            database.executescript("ATTACH 'runs.db' AS old; SELECT * FROM old.runs")
            database.close()
    """
    probe_script(project, script, lacks=lacks)


LIVE_DATABASE = """
import sqlite3, loaderdoctor

class Cached:
    database = sqlite3.connect("cache.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE seen AS SELECT 1")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        try:
            self.database.execute("INSERT INTO seen VALUES (2)")
        finally:
            if index == 7:
                self.database.close()
        return index

report = loaderdoctor.check(Cached(), start_methods="fork", select="sample-fails")
print(report.findings, sqlite3.connect("cache.db").execute("SELECT * FROM seen").fetchall())
"""


def test_open_database_of_a_live_object_keeps_its_rows_without_the_kernel(project):
    done = subprocess.run(
        [sys.executable, "-c", LIVE_DATABASE],
        cwd=project,
        env=environment(),
        preexec_fn=lambda: forbid(*WITHOUT_KERNEL_HELP),
        capture_output=True,
        text=True,
    )
    assert done.stdout == "() [(1,)]\n", done.stderr


def test_reader_of_a_database_sees_what_a_job_commits_meanwhile(project, tmp_path):
    (allowed := tmp_path / "signals").mkdir()
    os.mkfifo(turn := allowed / "turn")
    with closing(sqlite3.connect(project / "labels.db", isolation_level=None)) as job:
        job.execute("CREATE TABLE labels AS SELECT 1 AS label")
        (project / "train.py").write_text(
            "import sqlite3\n"
            "labels = sqlite3.connect('file:labels.db?mode=ro', uri=True)\n"
            "labels.execute('SELECT * FROM labels').fetchall()\n"
            f"open('{turn}').read()\n"
            "print(labels.execute('SELECT * FROM labels').fetchall())"
        )
        command = ("check", "--start-method=fork", "--", sys.executable, "train.py")
        tool = start(project, *command, lacks=["namespaces"], LOADERDOCTOR_WRITABLE=str(allowed))
        with turn.open("w"):
            job.execute("UPDATE labels SET label = 2")
    assert "[(2,)]" in tool.communicate(timeout=300)[0].splitlines()


def test_pragma_without_a_value_does_not_shrink_an_attached_database(project):
    with closing(sqlite3.connect(project / "cache.db")) as database:
        database.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL; CREATE TABLE rows AS SELECT zeroblob(99999);"
            "DELETE FROM rows"
        )
    script = """
        import sqlite3
        database = sqlite3.connect(":memory:")
        database.executescript("ATTACH 'cache.db' AS cache; PRAGMA cache.incremental_vacuum")
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def make_labels(project):
    with closing(sqlite3.connect(project / "labels.db")) as database:
        database.execute("create table labels (id)")


@on_each_machine
@pytest.mark.parametrize("opener", ["Store", "sqlite3.Connection", "connect_as_a_store"])
def test_class_of_a_connection_opens_it_in_the_view(opener, lacks, project):
    make_labels(project)
    script = f"""
        import abc, sqlite3

        class Store(sqlite3.Connection, abc.ABC):
            def __init__(self, *given, **keywords):
                super().__init__(*given, **keywords)

        def connect_as_a_store(path):
            return sqlite3.connect(path, factory=Store)

        with {opener}("labels.db") as store:
            store.execute("insert into labels values (1)")
        plain = sqlite3.connect("labels.db")
        assert plain.execute("select * from labels").fetchall() == [(1,)]
        assert isinstance(store, sqlite3.Connection) and isinstance(plain, sqlite3.Connection)
        assert not isinstance(plain, Store) and type(plain) in {{sqlite3.Connection}}
    """
    probe_script(project, script, lacks=lacks)


def test_lmdb_that_is_opened_by_its_class_is_private(project):
    lmdb = pytest.importorskip("lmdb")
    lmdb.open(str(project / "rows")).close()
    script = """
        import lmdb
        rows = lmdb.Environment("rows")
        with rows.begin(write=True) as transaction:
            transaction.put(b"key", b"value")
        assert isinstance(rows, lmdb.Environment) and type(rows) in {lmdb.Environment}
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_database_that_the_script_has_changed_is_not_attached_as_it_was_before(project):
    make_labels(project)
    script = """
        import pytest, sqlite3
        labels = sqlite3.connect("labels.db")
        sqlite3.connect(":memory:").execute("attach 'labels.db' as unchanged")
        with labels:
            labels.execute("insert into labels values (1)")
        with pytest.raises(sqlite3.DatabaseError, match="authoriz"):
            sqlite3.connect(":memory:").execute("attach 'labels.db' as stale")
    """
    probe_script(project, script, lacks=["namespaces"])


@pytest.mark.parametrize("sql", ["attach 'labels.db' as rebuilt", "vacuum into 'labels.db'"])
def test_sql_does_not_reach_a_database_that_was_removed(sql, project):
    make_labels(project)
    script = f"""
        import os, pytest, sqlite3
        os.remove("labels.db")
        if "rebuilt" in {sql!r}:
            sqlite3.connect("labels.db").execute("create table labels (id)")
        with pytest.raises(sqlite3.DatabaseError, match="authoriz"):
            sqlite3.connect(":memory:").execute({sql!r})
    """
    probe_script(project, script, lacks=["namespaces"])


def test_attached_database_beside_a_mount_is_only_read(needs_overlay, project):
    make_labels(project)
    (project / "data").mkdir()
    before = (project / "labels.db").read_bytes()
    sql = "attach 'labels.db' as attached; drop table labels"
    code = f"import sqlite3; sqlite3.connect('').executescript({sql!r})"
    tool = [
        sys.executable,
        "-m",
        "fixtures.restricted",
        "landlock,seccomp",
        *COMMAND,
        "check",
        "--",
    ]
    script = shlex.join([*tool, sys.executable, "-c", code])
    done = run_with_mount("mount -t tmpfs none data", script, project)
    assert "not authorized" in done.stderr and (project / "labels.db").read_bytes() == before


def test_dbm_with_the_name_of_a_folder_is_private(project):
    pytest.importorskip("dbm.ndbm")
    (project / "train").mkdir()
    script = """
        import dbm.ndbm
        with dbm.ndbm.open("train", "c") as index:
            index["files"] = "a"
        assert dbm.ndbm.open("train")["files"] == b"a"
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_address_is_read_as_sqlite_reads_it(project):
    with closing(sqlite3.connect(project / "label store.db")) as database:
        database.executescript("CREATE TABLE labels (name); PRAGMA journal_mode = WAL")
        takes_uris = ("USE_URI",) in database.execute("PRAGMA compile_options").fetchall()
    script = f"""
        import pytest, sqlite3
        address = "file:label%20store.db?mode=ro"
        with pytest.raises(sqlite3.Error, match="not authorized"):
            sqlite3.connect(":memory:", uri=True).execute(f"ATTACH '{{address}}' AS store")
        sqlite3.connect(address, uri=not {takes_uris}).execute("SELECT * FROM labels")
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


@on_each_machine
def test_attaching_through_a_replaced_link_leaves_the_last_runs_database(lacks, project):
    (project / "last").mkdir()
    (project / "scratch").symlink_to("last")
    with closing(sqlite3.connect(project / "last/split.db")) as database:
        database.execute("CREATE TABLE split (id)")
    script = """
        import contextlib, os, sqlite3, tempfile
        os.remove("scratch")
        os.symlink(tempfile.mkdtemp(), "scratch")
        with contextlib.suppress(sqlite3.DatabaseError):
            sqlite3.connect(":memory:").executescript(
                "ATTACH 'scratch/split.db' AS run; DROP TABLE IF EXISTS run.split"
            )
    """
    probe_script(project, script, lacks=lacks)


@on_each_machine
def test_copied_database_with_a_log_and_no_index_can_be_read(lacks, project, tmp_path):
    with closing(sqlite3.connect(tmp_path / "labels.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE labels AS SELECT 7")
        for name in ("labels.db", "labels.db-wal"):
            (project / name).write_bytes((tmp_path / name).read_bytes())
    script = """
        import sqlite3
        database = sqlite3.connect("file:labels.db?mode=ro", uri=True)
        assert database.execute("SELECT * FROM labels").fetchall() == [(7,)]
    """
    probe_script(project, script, lacks=lacks)
