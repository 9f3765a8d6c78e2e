"""HDF5 files, their links and their locks stay in the view."""

import os
import shlex
import sys

import h5py
import pytest

from tests.private_files.support import (
    WITHOUT_KERNEL_HELP,
    on_each_machine,
    probe_script,
    run_with_mount,
)
from tests.support import COMMAND


def test_new_index_in_the_temporary_folder_cannot_write_through_its_links(project):
    with h5py.File(project / "shard.h5", "w") as file:
        file["x"] = [1, 2]
    script = """
        import contextlib, h5py, os, tempfile
        index = h5py.File(os.path.join(tempfile.mkdtemp(), "index.h5"), "w")
        index["x"] = h5py.ExternalLink(os.path.abspath("shard.h5"), "x")
        assert index["x"][1] == 2
        with contextlib.suppress(OSError, RuntimeError):
            index["x"].attrs["mean"] = 1.5
        with contextlib.suppress(OSError, RuntimeError, TypeError):  # Older h5py lacks the option.
            index.get("x", elink_locking="false").attrs["mean"] = 1.5
        index.close()
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


@on_each_machine
def test_hdf5_file_keeps_the_name_that_it_was_opened_by(lacks, project):
    script = """
        import h5py
        with h5py.File("shard.h5", "a") as shard, h5py.File("all.h5", "w") as whole:
            shard["x"] = [1, 2]
            assert shard["x"].file.filename == "shard.h5"
            layout = h5py.VirtualLayout((2,), int)
            layout[:] = h5py.VirtualSource(shard["x"])
            whole.create_virtual_dataset("x", layout)
        assert list(h5py.File("all.h5")["x"]) == [1, 2]
    """
    probe_script(project, script, lacks=lacks)


@on_each_machine
def test_hdf5_link_leads_to_the_shard_that_the_script_wrote(lacks, project):
    h5py = pytest.importorskip("h5py")
    (project / "shards").mkdir()
    with h5py.File(project / "shards" / "0.h5", "w") as shard:
        shard["x"] = 1
    with h5py.File(project / "all.h5", "w") as index:
        index["x"] = h5py.ExternalLink("shards/0.h5", "x")
    script = """
        import h5py
        with h5py.File("shards/0.h5", "w") as shard:
            shard["x"] = 2
        assert h5py.File("all.h5")["x"][()] == 2
    """
    probe_script(project, script, lacks=lacks)


def test_each_hdf5_file_follows_its_links_into_its_own_folder(project):
    h5py = pytest.importorskip("h5py")
    for split, value in (("train", 1), ("val", 2)):
        (project / split).mkdir()
        with h5py.File(project / split / "part.h5", "w") as part:
            part["x"] = value
        with h5py.File(project / split / "all.h5", "w") as index:
            index["x"] = h5py.ExternalLink("part.h5", "x")
    script = """
        import h5py
        h5py.File("statistics.h5", "w").close()
        train, val = h5py.File("train/all.h5"), h5py.File("val/all.h5", "a")
        assert (train["x"][()], val["x"][()]) == (1, 2)
    """
    probe_script(project, script, lacks=["namespaces"])


@on_each_machine
def test_hdf5_family_is_added_to_in_the_view(lacks, project):
    with h5py.File(project / "rows_%02d.h5", "w", driver="family", memb_size=8192) as file:
        file["old"] = range(3000)
    script = """
        import h5py
        with h5py.File("rows_%02d.h5", "a", driver="family", memb_size=8192) as file:
            file["new"] = file["old"][:] + 1
        with h5py.File("rows_%02d.h5", driver="family", memb_size=8192) as file:
            assert (file["old"][-1], file["new"][-1]) == (2999, 3000)
    """
    probe_script(project, script, lacks=lacks)


@pytest.mark.parametrize("locking", ["", "os.environ['HDF5_USE_FILE_LOCKING'] = 'TRUE'"])
def test_reader_holds_no_lock_that_would_have_a_job_empty_its_hdf5_file(locking, project):
    h5py.File(project / "embeddings.h5", "w").close()
    script = f"""
        import fcntl, os
        {locking}
        import h5py
        with h5py.File("embeddings.h5"), open("embeddings.h5", "rb") as as_a_job_would:
            fcntl.flock(as_a_job_would, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    probe_script(project, script, lacks=["namespaces"])


READERS = {
    "h5py": "file = h5py.File('data/shard.h5')",
    "a link": "file = h5py.File('index.h5')['x']",
    "PyTables": "import tables; file = tables.open_file('data/shard.h5')",
}


@pytest.mark.parametrize(
    ("reader", "place"),
    [
        *((reader, "on a network mount") for reader in READERS),
        ("h5py", "beside a mount"),
        ("PyTables", "beside a mount"),
    ],
)
def test_reader_holds_no_lock_on_a_file_that_the_overlays_miss(
    reader, place, needs_overlay, project, tmp_path
):
    """A ramfs stands for a network mount, as that is no local file system either."""
    if reader == "PyTables":
        pytest.importorskip("tables")
    (data := tmp_path / "data").mkdir()
    (project / "data").symlink_to(data)
    with h5py.File(project / "shard.h5", "w") as shard:
        shard["x"] = [1, 2]
    with h5py.File(project / "index.h5", "w") as index:
        index["x"] = h5py.ExternalLink("data/shard.h5", "x")
    (project / "train.py").write_text(
        f"import fcntl, h5py\n{READERS[reader]}\n"
        "fcntl.flock(open('data/shard.h5', 'rb'), fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "print('a job could write')"
    )
    mount = {
        "on a network mount": f"mount -t ramfs none {data}",
        "beside a mount": f"mkdir {data}/disk && mount -t tmpfs none {data}/disk",
    }[place]
    tool = shlex.join([*COMMAND, "check", "--", sys.executable, "train.py"])
    done = run_with_mount(mount, f"cp shard.h5 {data}; {tool}", project)
    assert "a job could write" in done.stderr.splitlines(), done.stderr


@on_each_machine
def test_copying_from_a_linked_file_does_not_open_it_to_write(lacks, project):
    with h5py.File(project / "day.h5", "w", libver="latest") as day:
        day["episodes"] = [1, 2]
    with h5py.File(project / "master.h5", "w") as master:
        master["day"] = h5py.ExternalLink("day.h5", "/")
    os.utime(project / "day.h5", (0, 0))
    script = """
        import h5py
        with h5py.File("master.h5", "a") as master:
            master.copy("day/episodes", "first")
            master.copy("day/episodes", master)
            assert list(master["first"]) == list(master["episodes"]) == [1, 2]
    """
    probe_script(project, script, lacks=lacks)
    assert (project / "day.h5").stat().st_mtime == 0
