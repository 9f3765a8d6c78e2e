"""Libraries that open files in native code are in the view too."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import h5py
import pytest

from tests.private_files.support import WITHOUT_KERNEL_HELP, on_each_machine, probe, probe_script

NATIVE_WRITERS = """
import cv2, dbm, h5py, lmdb, multiprocessing, numpy as np, os, shelve, shutil, sqlite3, sys, torch
import safetensors.torch

def save_and_load(folder, value):
    os.makedirs(folder, exist_ok=True)
    tensor = torch.full((3,), float(value))
    torch.save(tensor, f"{folder}/a.pt")
    assert torch.load(f"{folder}/a.pt", mmap=True)[0] == value
    (model := torch.nn.Linear(3, 3)).bias.data = tensor
    torch.jit.trace(model, tensor).save(f"{folder}/script.pt")
    assert torch.jit.load(f"{folder}/script.pt").bias[0] == value
    safetensors.torch.save_file({"w": tensor}, f"{folder}/a.safetensors")
    assert safetensors.torch.load_file(f"{folder}/a.safetensors")["w"][0] == value
    with h5py.File(f"{folder}/a.h5", "a") as file:
        file[str(value)] = value
    with h5py.File(f"{folder}/a.h5") as file:
        assert file[str(value)][()] == value
    with sqlite3.connect(f"{folder}/a.db") as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute(f"CREATE TABLE t{value} (a)")
    sqlite3.connect(f"file:{folder}/a.db?mode=ro", uri=True).execute(f"SELECT * FROM t{value}")
    with lmdb.open(f"{folder}/lmdb") as store, store.begin(write=True) as writer:
        writer.put(b"key", bytes([value]))
    with lmdb.open(f"{folder}/lmdb", readonly=True) as store:
        assert store.begin().get(b"key") == bytes([value])
    with shelve.open(f"{folder}/shelf") as shelf:
        shelf["key"] = value
    with shelve.open(f"{folder}/shelf", "r") as shelf:
        assert shelf["key"] == value
    cv2.imwrite(f"{folder}/a.png", np.full((4, 4), value, np.uint8))
    assert cv2.imread(f"{folder}/a.png").max() == value
    np.save(f"{folder}/a.npy", np.zeros(3))
    np.load(f"{folder}/a.npy", mmap_mode="r+")[:] = value
    assert np.load(f"{folder}/a.npy")[0] == value

if __name__ == "__main__" and sys.argv[1:]:
    save_and_load("old", 1)
elif __name__ == "__main__":
    assert sqlite3.connect("file:old/a.db?mode=ro", uri=True).execute("SELECT * FROM t1")
    assert lmdb.open("old/lmdb", readonly=True).begin().get(b"key") == bytes([1])
    save_and_load("old", 2)
    save_and_load("runs/new", 3)
    child = multiprocessing.get_context("spawn").Process(target=save_and_load, args=("old", 4))
    child.start()
    child.join()
    assert child.exitcode == 0 and sorted(h5py.File("old/a.h5")) == ["1", "2", "4"]
"""


@on_each_machine
def test_libraries_that_write_in_native_code(lacks, project):
    (project / "train.py").write_text(NATIVE_WRITERS)
    subprocess.run([sys.executable, "train.py", "first"], cwd=project, check=True)
    probe_script(project, NATIVE_WRITERS, lacks=lacks)


UNPACKS = """
import ctypes, os, PIL.Image, torch, torchvision
PIL.Image.new("L", (4, 4)).save("a.png")

class Images:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert torchvision.io.decode_image("a.png").shape == (1, 4, 4)
        if ctypes.CDLL(None).access(b"a.png", os.R_OK):
            raise RuntimeError("Error opening 'a.png'")
        return index

list(torch.utils.data.DataLoader(Images()))
"""


def test_native_reader_of_a_folder_sees_the_parts_that_were_added(project):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    (project / "cache").mkdir()
    for name in ("kept", "removed"):
        parquet.write_table(pyarrow.table({"name": [name]}), project / f"cache/{name}.parquet")
    script = """
        import os, pyarrow, pyarrow.dataset, pyarrow.parquet
        os.remove("cache/removed.parquet")
        pyarrow.parquet.write_table(pyarrow.table({"name": ["new"]}), "cache/new.parquet")
        assert pyarrow.dataset.dataset("cache").to_table()["name"].to_pylist() == ["kept", "new"]
    """
    probe_script(project, script, lacks=["namespaces"])


def test_native_reader_that_cannot_see_the_view_is_no_finding(project):
    (project / "train.py").write_text(UNPACKS)
    output = " ".join(probe(project, sys.executable, "train.py", lacks=["namespaces"]).split())
    assert "error[" not in output and "your code wrote a.png" in output


@pytest.mark.parametrize(
    ("prepare", "read", "reason"),
    [
        (
            "import subprocess",
            "subprocess.run('echo > a.txt', shell=True, check=True)",
            "native code was refused",
        ),
        ("os.system('cat train.py > a.txt')", "open('a.txt')", "native code was refused"),
        (
            "h5py.File('unfinished', 'w')['x'] = 0; os.rename('unfinished', 'a.h5')\n"
            "h5py.File('../index.h5', 'w')['x'] = h5py.ExternalLink('project/a.h5', 'x')",
            "h5py.File('../index.h5')['x'][()]",
            "your code wrote an HDF5 file",
        ),
    ],
)
def test_file_that_the_view_kept_from_a_sample_is_no_finding(
    prepare, read, reason, needs_landlock, project
):
    (project / "train.py").write_text(
        "import h5py, os\n"
        "from torch.utils.data import DataLoader\n"
        "class Clips:\n"
        "    def __len__(self): return 4\n"
        f"    def __getitem__(self, index): return {read}\n"
        f"{prepare}\n"
        "list(DataLoader(Clips()))"
    )
    output = " ".join(probe(project, sys.executable, "train.py", lacks=["namespaces"]).split())
    assert "error[" not in output and reason in output


def test_tokenizer_that_cannot_see_its_new_vocabulary_is_explained(project):
    pytest.importorskip("tokenizers")
    script = "import tokenizers; open('v.txt', 'w').close(); tokenizers.models.WordPiece('v.txt')"
    (project / "train.py").write_text(script)
    output = probe(project, sys.executable, "train.py", lacks=["namespaces"])
    assert "LOADERDOCTOR_WRITABLE" in output


@on_each_machine
def test_vocabulary_and_external_storage_are_kept(lacks, project):
    pytest.importorskip("tokenizers")
    for name in ("vocab.json", "raw.bin"):
        (project / name).write_text("kept")
    with h5py.File(project / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", external="raw.bin")
    script = """
        import contextlib, h5py, tokenizers
        tokenizers.ByteLevelBPETokenizer().save_model(".")
        assert open("vocab.json").read() == "{}"
        with contextlib.suppress(OSError):
            h5py.File("a.h5", "r+")["x"][:] = 0
        with contextlib.suppress(OSError):
            h5py.File("b.h5", "w").create_dataset("x", (4,), "u1", [0] * 4, external="raw.bin")
    """
    probe_script(project, script, lacks=lacks)


@pytest.mark.parametrize(
    ("library", "script"),
    [
        (
            "cv2",
            "cv2.FileStorage('a.yml', cv2.FILE_STORAGE_WRITE).release()\n"
            "writers = [getattr(cv2, name) for name in dir(cv2) if name.startswith('imwrite')]\n"
            "assert {type(writer) for writer in writers} == {type(cv2.imwrite)} != {type(len)}\n"
            "cv2.imwritemulti('a.tif', [numpy.zeros((4, 4), 'u1')])\n"
            "cv2.VideoWriter().open('a.avi', cv2.VideoWriter_fourcc(*'MJPG'), 1, (8, 8))\n"
            "assert 'kept' not in open('a.yml').read()",
        ),
        (
            "pyarrow",
            "with pyarrow.OSFile('a.arrow', 'wb') as file: file.write(b'new')\n"
            "assert isinstance(file, pyarrow.OSFile)\n"
            "assert pyarrow.OSFile('a.arrow').read() == b'new'",
        ),
        (
            "polars",
            "polars.DataFrame({'x': [1]}).write_ipc('a.arrow')\n"
            "assert polars.read_ipc('a.arrow').height == 1\n"
            "polars.DataFrame({'x': [1]}).write_ipc_stream('a.yml')\n"
            "polars.DataFrame({'x': [1], 'y': [2]}).write_parquet('.', partition_by='x')\n"
            "assert polars.read_parquet('x=1').height == 1\n"
            "polars.DataFrame({'x': [1]}).write_parquet('part')\n"
            "assert polars.read_parquet(['part', 'part']).height == 2",
        ),
        (
            "polars",
            "import os; os.environ['HOME'] = os.getcwd()\n"
            "polars.DataFrame({'x': [1]}).write_parquet('~/a.yml')\n"
            "assert polars.read_parquet('~/a.yml').height == 1\n"
            "polars.LazyFrame({'x': [1]}).sink_parquet(polars.PartitionBy('.', key='x'))\n"
            "assert polars.read_parquet('x=1').height == 1",
        ),
        (
            "polars",
            "polars.LazyFrame({'x': [1]}).sink_parquet('new/v2/all.parquet', mkdir=True)\n"
            "assert polars.read_parquet('**/*.parquet').height == 1",
        ),
        (
            "tables",
            "tables.open_file('a.yml', 'w').close()\n"
            "with tables.open_file('a.yml', mode='a') as file: file.create_group('/', 'rows')\n"
            "with tables.open_file('a.yml') as file: assert '/rows' in file",
        ),
        (
            "pyarrow.parquet",
            "import pathlib; table = pyarrow.table({'x': [1]}); collected = []\n"
            "here = pathlib.Path.cwd().as_uri()\n"
            "pyarrow.parquet.write_to_dataset(table, here, metadata_collector=collected,\n"
            "    existing_data_behavior='delete_matching')\n"
            "pyarrow.parquet.write_metadata(table.schema, 'a.yml', metadata_collector=collected)\n"
            "assert pyarrow.parquet.read_metadata(open('a.yml', 'rb')).num_rows == 1",
        ),
        (
            "tokenizers",
            "open('corpus.txt', 'w').write('a few words')\n"
            "tokenizers.ByteLevelBPETokenizer().train(['corpus.txt'])",
        ),
        (
            "av",
            "with av.open('a.wav', 'w') as sound:\n"
            "    sound.add_stream('pcm_s16le'); sound.start_encoding()\n"
            "assert av.open('a.wav').format.name == 'wav'",
        ),
        ("pysqlite3", "pysqlite3.dbapi2.connect('runs.db').execute('CREATE TABLE runs (name)')"),
    ],
)
def test_other_native_writers_without_the_kernel(library, script, project):
    pytest.importorskip(library)
    for name in ("a.yml", "a.tif", "a.avi", "a.arrow"):
        (project / name).write_text("kept")
    probe_script(project, f"import numpy, {library}\n{script}", lacks=WITHOUT_KERNEL_HELP)


def test_replaced_class_still_serves_as_a_type(project):
    pytest.importorskip("safetensors")
    script = """
        import numpy, safetensors.numpy
        from safetensors import safe_open
        safetensors.numpy.save_file({"a": numpy.ones(1)}, "a.safetensors")
        file: safe_open | None = safe_open("a.safetensors", "numpy")
        assert isinstance(file, safe_open) and isinstance(file, str | safe_open)
    """
    probe_script(project, script)


@on_each_machine
def test_torchscript_compiles_a_function_that_reads_a_file(lacks, project):
    (project / "image").write_bytes(b"abc")
    script = """
        import torch
        from torchvision.io import read_file

        @torch.jit.script
        def load(path: str) -> torch.Tensor:
            return read_file(path)

        assert len(load("image")) == 3
    """
    probe_script(project, script, lacks=lacks)


@on_each_machine
def test_partitions_are_added_to_or_replaced_in_the_view(lacks, project):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_to_dataset(
        pyarrow.table({"x": [1, 2], "part": [0, 1]}), project / "rows", ["part"]
    )
    (project / "features.bin").write_text("kept")
    script = """
        import pyarrow, pyarrow.parquet as parquet
        row = pyarrow.table({"x": [3], "part": [0]})
        parquet.write_to_dataset(row, "rows", ["part"])
        assert parquet.read_table("rows").num_rows == 3
        parquet.write_to_dataset(row, "rows", ["part"], existing_data_behavior="delete_matching")
        assert parquet.read_table("rows").num_rows == 2
        pyarrow.memory_map("features.bin", "r+").write(b"lost")
    """
    probe_script(project, script, lacks=lacks)


@on_each_machine
def test_relative_path_in_a_new_run_folder_does_not_reach_the_old_one(lacks, project):
    (project / "run").mkdir()
    with closing(sqlite3.connect(project / "run/metrics.db")) as database:
        database.execute("CREATE TABLE losses (loss)")
    h5py.File(project / "run/outputs.h5", "w").close()
    script = """
        import os, shutil, sqlite3, h5py, lmdb
        shutil.rmtree("run")
        os.mkdir("run")
        os.chdir("run")
        sqlite3.connect("metrics.db").execute("CREATE TABLE losses (loss, step)")
        with h5py.File("outputs.h5", "a") as file:
            file["x"] = 1
            assert file.filename == "outputs.h5"
        lmdb.open("cache").close()
        assert sorted(os.listdir()) == ["cache", "metrics.db", "outputs.h5"]
    """
    probe_script(project, script, lacks=lacks)


@on_each_machine
def test_save_inside_torchscript_is_private(lacks, project):
    (project / "features.pt").write_text("a week of work")
    script = """
        import torch

        @torch.jit.script
        def dump(features: torch.Tensor):
            torch.save({"features": features}, "features.pt")

        for value in range(3):  # A later call runs the optimised graph.
            dump(torch.tensor(value))
            assert torch.load("features.pt", weights_only=False)["features"] == value
    """
    probe_script(project, script, lacks=lacks)


def test_torchscript_that_is_loaded_or_writes_an_image_is_private(project):
    (project / "export.py").write_text(
        "import torch\n"
        "def dump(mean: torch.Tensor): torch.save(mean, 'mean.pt')\n"
        "class Fit(torch.nn.Module):\n"
        "    def forward(self, rows):\n"
        "        if rows.dim(): dump(rows.sum())\n"
        "        return rows\n"
        "torch.jit.script(torch.nn.Sequential(Fit())).save('fit.ts')"
    )
    subprocess.run([sys.executable, "export.py"], cwd=project, check=True)
    for name in ("mean.pt", "preview.png"):
        (project / name).write_text("kept")
    script = """
        import torch
        from torchvision.io import decode_png, read_file, write_png

        @torch.jit.script
        def preview(image: torch.Tensor):
            return write_png(image, "preview.png")

        preview(torch.ones(3, 2, 2, dtype=torch.uint8))
        assert decode_png(read_file("preview.png")).sum() == 12
        torch.jit.load("fit.ts")(torch.ones(3))
        assert torch.load("mean.pt") == 3
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_history_of_readline_is_private(project):
    pytest.importorskip("readline")
    (project / "history").write_text("kept\n")
    script = "import readline; readline.write_history_file('history')"
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


@on_each_machine
def test_soundfile_resamples_in_place_privately(lacks, project):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(project / "clip.wav", [0.5] * 8, 32_000)
    script = """
        import soundfile
        samples, rate = soundfile.read("clip.wav")
        soundfile.write("clip.wav", samples[::2], rate // 2)
        with soundfile.SoundFile("clip.wav", "r+") as sound:
            sound.write([0.25])
        assert soundfile.read("clip.wav")[0].tolist() == [0.25, 0.5, 0.5, 0.5]
        soundfile.SoundFile("new.flac", "x", 8000, 1).close()
    """
    probe_script(project, script, lacks=lacks)


def test_matrix_market_file_is_private(project):
    pytest.importorskip("scipy")
    (project / "graph.mtx").write_text("kept")
    script = """
        import numpy, scipy.io
        scipy.io.mmwrite("graph", numpy.eye(2))
        assert scipy.io.mmread("graph.mtx").sum() == 2
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)
