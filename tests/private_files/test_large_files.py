"""Protecting a large file costs no copy of it."""

import os
import re
import shutil
import subprocess
import sys
import time
from multiprocessing.shared_memory import SharedMemory

import h5py
import numpy as np
import pytest

import loaderdoctor
from tests.private_files.support import on_each_machine, probe, probe_script
from tests.support import COMMAND, environment


@on_each_machine
def test_large_file_is_never_copied(lacks, project):
    """A copy would not fit under the script's limit on the size of files."""
    with open(large := project.with_name("large.bin"), "wb") as file:
        file.write(b"weights")
        file.truncate(5 * 10**9)
    before = large.stat()
    script = """
        import numpy as np, os, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        os.chdir("..")
        os.utime("large.bin")
        (mapped := np.memmap("large.bin"))[0] = 0
        print("a line", file=open("large.bin", "a"), flush=True)
        os.link("large.bin", "best.bin")
        os.rename("large.bin", "older.bin")
        open("large.bin", "w").write("new")
        assert open("older.bin", "rb").read(7) == b"weights" and open("large.bin").read() == "new"
        open("older.bin", "w").write("newer")
        assert os.path.getsize("older.bin") == 5
        os.remove("older.bin")
        assert open("best.bin", "rb").read(7) == b"weights"
    """
    probe_script(project, script, lacks=lacks)
    assert (large.stat().st_size, large.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    with open(large, "rb") as file:
        assert file.read(7) == b"weights"


def test_write_into_a_large_file_is_refused_and_is_no_finding(project):
    with open(project / "cache.bin", "wb") as file:
        file.truncate(10**9)

    class Caching:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            with open(project / "cache.bin", "r+b") as file:
                return file.write(b"x")

    report = loaderdoctor.check(Caching(), start_methods="fork")
    assert report.findings == () and "too large to be copied" in " ".join(report.not_checked)
    timed = loaderdoctor.bench(Caching(), workers=[2], step_ms=1)
    assert "cache.bin is too large to be copied" in timed.points[0].problem


def test_refused_write_that_a_dataset_hides_is_no_finding(project):
    with open(project / "cache.bin", "wb") as file:
        file.truncate(10**9)

    class Forgiving:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            try:
                if index % 2:
                    with open(project / "cache.bin", "r+b") as file:
                        file.write(b"x")
                return index
            except Exception:
                return self[index - 1]

    report = loaderdoctor.check(Forgiving(), start_methods="fork")
    assert report.findings == () and "too large to be copied" in " ".join(report.not_checked)


FLAGS_BESIDE_A_LARGE_CACHE = """
import numpy as np, time
from torch.utils.data import DataLoader

class Cached:
    cache = None
    def __len__(self): return 8
    def __getitem__(self, index):
        if self.cache is None:
            self.cache, self.done = np.memmap("../cache.bin"), np.memmap("done.bin")
        if not self.done[index]:
            self.cache[index], self.done[index] = 1, True
        while not self.done[0]:  # The first worker fills this row, and the second reads it.
            time.sleep(0.01)
        assert self.cache[0] and self.cache[index] and index != {broken}
        return index

list(DataLoader(Cached(), 2, num_workers=2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages were written")
@pytest.mark.parametrize(
    ("done", "broken", "expected"),
    [(0, None, "cache.bin is too large to be copied"), (1, 3, "error[sample-fails] dataset[3]")],
)
def test_failure_is_excused_only_if_a_large_map_was_written(done, broken, expected, project):
    with open(project.with_name("cache.bin"), "wb") as file:
        file.write(bytes([done] * 8))
        file.truncate(10**9)
    (project / "done.bin").write_bytes(bytes([done] * 8))
    (project / "train.py").write_text(FLAGS_BESIDE_A_LARGE_CACHE.format(broken=broken))
    output = " ".join(probe(project, sys.executable, "train.py").split())
    assert expected in output and ("error[" in output) == bool(broken)


def test_cache_in_a_map_of_a_large_file_is_not_called_lost(project):
    with open(project / "cache.bin", "wb") as file:
        file.truncate(10**9)

    class Caching:
        def __init__(self):
            self.cache = None

        def __len__(self):
            return 32

        def __getitem__(self, index):
            if self.cache is None:
                self.cache = np.memmap(project / "cache.bin", shape=(32, 10**7))
            if not self.cache[index, 0]:
                time.sleep(0.01)
                self.cache[index, 0] = index + 1
            return self.cache[index, 0]

    assert loaderdoctor.check(Caching(), start_methods="fork").findings == ()


@on_each_machine
def test_only_so_many_shards_are_copied(lacks, project):
    for number in range(4):
        with open(project / f"{number}.shard", "wb") as file:
            file.truncate(400_000_000)
    script = """
        import contextlib, pathlib
        written = 0
        for shard in pathlib.Path().glob("*.shard"):
            shard.touch()
            with contextlib.suppress(OSError), open(shard, "r+b", buffering=0) as file:
                written += file.write(b"x")
        assert written == 2
    """
    probe_script(project, script, lacks=lacks)


def test_large_database_is_not_copied_to_be_attached(needs_overlay, project):
    with open(project.with_name("large.db"), "wb") as file:
        file.truncate(10**9)
    script = """
        import pytest, sqlite3
        with pytest.raises(sqlite3.Error, match="not authorized"):
            sqlite3.connect(":memory:").execute("ATTACH '../large.db' AS large")
    """
    probe_script(project, script)


@on_each_machine
def test_large_block_of_shared_memory_is_not_copied(lacks, project):
    block = SharedMemory(create=True, size=10**9)
    block.buf[:4] = b"kept"
    script = f"""
        import resource
        from multiprocessing.shared_memory import SharedMemory
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        block = SharedMemory({block.name!r})
        assert block.buf[:4] == b"kept"
        block.buf[:4] = b"mine"
    """
    try:
        probe_script(project, script, lacks=lacks)
        assert block.buf[:4] == b"kept"
    finally:
        block.unlink()


def output_without_privileges(project):
    """What a check of train.py prints, for a user whose overlay copies a file to rename it."""
    unprivileged = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    if not shutil.which("unshare") or subprocess.run([*unprivileged, "true"]).returncode:
        pytest.skip("needs the right to make a user namespace")
    command = [*unprivileged, *COMMAND, "check", "--", sys.executable, "train.py"]
    done = subprocess.run(command, cwd=project, env=environment(), capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "touch run/*",
        "mv run previous",
        "bash -c 'PATH=/usr/bin:/bin; mv run previous'",
        "mv -t archive run/*",
        "cp --link run/* archive",
        "/bin/./mv run/0.shard archive || echo refused",
    ],
)
def test_launcher_copies_little_to_touch_or_move_shards(line, needs_overlay, project):
    (project / "run").mkdir()
    (project / "archive").mkdir()
    is_native = line.startswith("/bin/")
    for number in range(1 if is_native else 130):
        with open(project / f"run/{number}.shard", "wb") as file:
            file.truncate(2 * 10**9 if is_native else 16_000_000)
    (project / "train.py").write_text(
        "import os, pathlib\n"
        f"assert os.system({line!r}) == 0\n"
        "copies = pathlib.Path(os.environ['LOADERDOCTOR_FILES']).rglob('*.shard')\n"
        "sizes = {copy.lstat().st_ino: copy.lstat().st_size for copy in copies}\n"
        "assert sum(sizes.values()) <= 10**9\n"
        "print('reached the end')"
    )
    output = output_without_privileges(project)
    assert "reached the end" in output.splitlines(), output


@pytest.mark.parametrize(
    "move",
    [
        "shard.rename(f'old-{shard}')",
        "os.system(f'mv {shard} old-{shard}')",
        "os.system(f'ln {shard} old-{shard}')",
    ],
)
def test_only_so_many_shards_are_copied_to_be_renamed(move, needs_overlay, project):
    for number in range(6):
        with open(project / f"{number}.shard", "wb") as file:
            file.truncate(400_000_000)
    (project / "train.py").write_text(
        "import os, pathlib\n"
        f"for shard in list(pathlib.Path().glob('*.shard')): {move}\n"
        "assert len(list(pathlib.Path().glob('old-*'))) == 6\n"
        "os.system('ls')\n"  # It lists only what the kernel has renamed.
        "print('reached the end')"
    )
    output = output_without_privileges(project)
    assert "reached the end" in output.splitlines(), output
    assert len(set(re.findall(r"old-\d", output))) <= 2


def test_large_file_is_not_copied_to_be_read_through_a_new_hdf5_link(needs_overlay, project):
    with h5py.File(large := project.with_name("large.h5"), "w") as file:
        file["rows"] = range(3)
    os.truncate(large, 10**9)
    script = """
        import h5py
        with h5py.File("index.h5", "w") as index:
            index["train"] = h5py.ExternalLink("../large.h5", "rows")
            assert len(index["train"]) == 3 and index["train"].file.mode == "r"
    """
    probe_script(project, script)


@pytest.mark.parametrize(("size", "count", "copied"), [(16_000_000, 10, 3), (500_000, 120, 100)])
def test_touching_a_checkpoint_does_not_copy_all_of_its_shards(size, count, copied, project):
    for number in range(count):
        (shard := project.with_name(f"{number}.shard")).touch()
        os.truncate(shard, size)
    script = f"""
        import os, pathlib
        shards = list(pathlib.Path("..").glob("*.shard"))
        for shard in shards:
            os.utime(shard, (1, 1))
        assert len([shard for shard in shards if shard.stat().st_mtime == 1]) == {copied}
    """
    probe_script(project, script, lacks=["namespaces"])


@pytest.mark.parametrize(
    "opening",
    ["pytest.raises(FileExistsError, h5py.File, path, 'x')", "h5py.h5f.open(path.encode())"],
)
def test_large_hdf5_file_is_not_copied_as_it_is_opened(opening, needs_overlay, project):
    h5py.File(large := project.with_name("features.h5"), "w").close()
    os.truncate(large, 10**9)
    script = f"""
        import glob, h5py, os, pytest
        path = "../features.h5"
        {opening}
        overlays = os.path.join(os.environ["LOADERDOCTOR_FILES"], "overlays")
        assert os.path.isdir(overlays)
        assert not glob.glob(overlays + "/**/features.h5", recursive=True)
    """
    probe_script(project, script)
