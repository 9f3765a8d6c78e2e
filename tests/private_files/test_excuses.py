"""What only the private view has caused is no finding, and it excuses nothing else."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from torch.utils.data import IterableDataset, get_worker_info

import loaderdoctor
from tests.private_files.support import (
    WITHOUT_PRIVILEGES,
    probe,
    probe_script,
    start,
)
from tests.support import COMMAND, alarms, environment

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
            ["namespaces"],
            "os.chdir('data'); open('new', 'w')",
            "open_natively('new')",
            "or a link to it",
        ),
        (
            ["namespaces"],
            "open('data/rows', 'w'); size = os.popen('wc -c < data/rows').read()",
            "assert int(size) == 0",
            "a shell still reads the original",
        ),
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


@pytest.mark.parametrize(
    ("start_up", "read"),
    [
        ("os.makedirs('runs/train')", "assert index, 'Image Not Found images/train/0.png'"),
        ("open('data/rows', 'w'); os.system('cp data/rows copy')", "1 / index"),
        ("open('data/rows', 'r+'); later = np.memmap('data/rows', mode='r')", "1 / index"),
    ],
)
def test_private_write_that_a_sample_does_not_read_excuses_nothing(start_up, read, project):
    (project / "data").mkdir()
    (project / "data" / "rows").write_bytes(bytes(4))
    (project / "train.py").write_text(READS_WHAT_THE_VIEW_HIDES.format(start=start_up, read=read))
    assert "error[sample-fails]" in probe(project, sys.executable, "train.py", lacks=["namespaces"])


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


def test_journal_of_a_job_that_writes_beside_the_check_is_no_finding(needs_overlay, project):
    (project / "train.py").write_text(
        "import sqlite3\n"
        "from torch.utils.data import DataLoader\n"
        "class Labels:\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, index):\n"
        "        database = sqlite3.connect('file:labels.db?mode=ro', uri=True)\n"
        "        return database.execute('SELECT count(*) FROM labels').fetchone()\n"
        "list(DataLoader(Labels()))"
    )
    with closing(sqlite3.connect(project / "labels.db")) as job:
        job.executescript("PRAGMA synchronous=OFF; CREATE TABLE labels (name)")
        job.execute("INSERT INTO labels VALUES ('cat')")
        output = " ".join(probe(project, sys.executable, "train.py").split())
    assert "another job is writing labels.db" in output and "error[" not in output


WORKERS_SHARE_A_FILE = """
import os, time
from torch.utils.data import DataLoader, get_worker_info

def in_turn(step):
    if worker := get_worker_info():
        open(f"{{step}}-{{worker.id}}", "w").close()
        while not os.path.exists(f"{{step}}-{{1 - worker.id}}"):
            time.sleep(0.01)

class Rows:
    def __len__(self): return 4
    def __getitem__(self, index):
        {read}
        return index

if __name__ == "__main__":
    list(DataLoader(Rows(), 2, num_workers=2))
"""
ONE_TEMPORARY_NAME = "open('new', 'w'); in_turn(f'a{index % 2}'); os.replace('new', f'{index}.npy')"
BROKEN_CACHE = (
    "os.path.exists('cache') or (in_turn('a'), print(1, file=open('cache', 'a'), flush=True), "
    "in_turn('b')); int(open('cache').read())"
)


@pytest.mark.parametrize("lacks", [[], ["namespaces"]])
@pytest.mark.parametrize("read", [ONE_TEMPORARY_NAME, BROKEN_CACHE], ids=["name", "cache"])
def test_race_of_workers_for_a_file_is_blamed_on_the_workers(read, lacks, project):
    (project / "train.py").write_text(WORKERS_SHARE_A_FILE.format(read=read))
    output = probe(project, sys.executable, "train.py", lacks=lacks)
    assert "Fails under fork" in output, output


def test_arrow_reads_the_file_that_has_replaced_an_old_one(project):
    pytest.importorskip("pyarrow")
    for name in ("rows.parquet", "rows.json", "rows.csv", "rows.arrow"):
        (project / name).write_text("old")
    script = """
        import pyarrow as pa, pyarrow.csv, pyarrow.feather, pyarrow.json, pyarrow.parquet as pq
        table = pa.table({"x": [1]})
        pq.write_table(table, "rows.parquet")
        pa.csv.write_csv(table, "rows.csv")
        pa.feather.write_feather(table, "rows.arrow")
        print('{"x": 1}', file=open("rows.json", "w"), flush=True)
        assert pq.read_metadata("rows.parquet").num_rows == 1
        assert pq.read_schema("rows.parquet").names == ["x"]
        assert pa.json.read_json("rows.json") == table == pa.csv.open_csv("rows.csv").read_all()
        assert pa.ipc.open_file("rows.arrow").read_all() == table
    """
    probe_script(project, script, lacks=["namespaces"])
