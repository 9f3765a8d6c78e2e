"""`fix` and `check` give no repair where real workers would then read other data."""

import pytest

from tests.support import cli_json

LOST_BEHIND_NOISE = """
import threading
from torch.utils.data import DataLoader, get_worker_info

MEAN = 0

class Rows:
    def __init__(self):
        self.lock, self.shift = threading.Lock(), 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with self.lock:
            return index - MEAN + self.shift

def shift_by_worker(worker_id):
    get_worker_info().dataset.shift = worker_id + 1

def build():
    global MEAN
    MEAN = 4
    return DataLoader(Rows(), num_workers=2, worker_init_fn=shift_by_worker)
"""


def test_no_repair_if_lost_state_hides_behind_what_differs_in_every_worker(tmp_path):
    (tmp_path / "data.py").write_text(LOST_BEHIND_NOISE)
    _, report = cli_json("fix", "--unsafe", "data:build", cwd=tmp_path)
    assert report["repairs"] == [] and "data.MEAN" in report["fixing"]["declined"][0]["reason"]


WITH_A_VIEW = """
import multiprocessing, shutil, numpy, torch

class Rows:
    def __init__(self):
        self.names = dict(a=1).keys()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + len(self.names)
"""


@pytest.mark.parametrize(
    ("more", "other_file", "reason"),
    [
        (
            "    def __init__(self):\n        self.names = dict().keys()\n"
            "        self.cache = numpy.ctypeslib.as_array(multiprocessing.RawArray('f', 8))",
            "",
            "a copy of",
        ),
        (
            "    def __init__(self): self.names, self.net = dict().keys(), torch.nn.Linear(1, 1)",
            "",
            "moves dataset.net.weight to shared memory",
        ),
        (
            "    def __init__(self):\n        self.names = dict().keys()\n"
            "        self.rows = numpy.array(pickle.loads(b'(lp0\\nc__builtin__\\nset\\n(tRa.'))\n"
            "    def __getitem__(self, index): return len(list(self.rows[0]))\nimport pickle",
            "",
            "in another order",
        ),
        (
            "    def __getitem__(self, index): return GAIN\nGAIN = 1",
            "import data as rows\nrows.GAIN = 2",
            "sets rows.GAIN",
        ),
        (
            "    def __init__(self): self.names, self.scan = dict().keys(), Scan(0)\n"
            "class Scan(numpy.ndarray):\n"
            "    def __array_finalize__(self, source): self.slope = 1",
            "",
            "puts into its pickle",
        ),
        (
            "    def __init__(self): self.names = {0: torch.nn.Linear(1, 1)}.values()",
            "",
            "moves dataset.names.mapping[0].weight",
        ),
        (
            "    def __init__(self): self.names = {0: Clip()}.values()\n"
            "class Clip:\n"
            "    def __getstate__(self): return {}",
            "",
            "puts into its pickle",
        ),
        (
            "    def __init__(self): self.names, self.box = dict().keys(), Box(1, 2)\n"
            "class Box(tuple):\n"
            "    def __new__(cls, left, width=0): return super().__new__(cls, (left, width))",
            "",
            "what dataset.box puts",
        ),
        (
            "    def __init__(self):\n"
            "        self.names, self.table = dict().keys(), torch.optim.SGD([{'params': []}], 1)\n"
            "        self.table.gain = 2",
            "",
            "what dataset.table puts",
        ),
        (
            "    def __init__(self):\n"
            "        self.names, self.x = dict().keys(), numpy.eye(4); self.row = self.x[0]\n"
            "    def erase(self): self.row[0] = 0",
            "",
            "is a copy and no view",
        ),
        (
            "    def __init__(self):\n"
            "        from jinja2 import BaseLoader\n"
            "        self.names, self.texts = dict().keys(), BaseLoader()",
            "",
            "dataset.texts is jinja2's",
        ),
        (
            "    def __init__(self):\n"
            "        from PIL import Image\n"
            "        self.names, self.sprite = dict().keys(), Image.new('RGBA', (2, 2)).quantize()",
            "",
            "what dataset.sprite puts",
        ),
        (
            "    def __init__(self): self.names, self.x = dict().keys(), numpy.eye(4)[:, ::2]\n"
            "    def erase(self, at): row = numpy.ascontiguousarray(self.x[at]); row[0] = 0",
            "",
            "dataset.x is a copy and no view",
        ),
        ("type = 'video'", "", "uses the name type"),
        ("    def __del__(self): shutil.rmtree('scratch', True)", "", "Rows.__del__"),
        ("import pathlib\npathlib.Path('log').open('W'.lower()).close()", "", "data.py:"),
        (
            "    def __init__(self): self.names, self.ids = dict().keys(), {float('nan'): 0}",
            "",
            "the key NaN in dataset.ids",
        ),
        (
            "    def __init__(self):\n"
            "        self.names, self.noise = dict().keys(), getattr(numpy.random, 'normal')",
            "",
            "the global generator in dataset.noise",
        ),
        (
            "    def __init__(self):\n"
            "        self.names, self.seen = dict().keys(), list(map(set, ['ab', 'cd']))\n"
            "    def __getitem__(self, index): return len(list(self.seen[0]))",
            "",
            "in another order",
        ),
    ],
)
def test_what_spawn_would_silently_change_gets_no_repair_and_no_code(
    more, other_file, reason, tmp_path
):
    (tmp_path / "data.py").write_text(WITH_A_VIEW + more)
    (tmp_path / "train.py").write_text(other_file)
    _, report = cli_json("fix", "data:Rows", cwd=tmp_path)
    (finding,), (declined,) = report["findings"], report["fixing"]["declined"]
    assert reason in declined["reason"] and reason in finding["fix"] and not finding["fix_code"]


@pytest.mark.parametrize(("body", "is_safe"), [("pass", True), ("def size(self): ...", False)])
def test_class_of_a_library_is_plain_data_only_if_it_has_no_code(body, is_safe, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/options.py").write_text(f"class Default(str):\n    {body}")
    (tmp_path / "data.py").write_text(
        f"import sys\nsys.path.append({str(tmp_path / 'site-packages')!r})\n"
        f"import argparse, options\n{WITH_A_VIEW}"
        "    def __init__(self):\n"
        "        parser = argparse.ArgumentParser()\n"
        "        parser.add_argument('--decoder', default=options.Default('small'))\n"
        "        self.names, self.args = dict().keys(), parser.parse_args([])\n"
    )
    _, report = cli_json("fix", "data:Rows", cwd=tmp_path)
    reasons = [declined["reason"] for declined in report["fixing"]["declined"]]
    assert bool(report["repairs"]) == is_safe, reasons
    assert all("dataset.args.decoder is options's" in reason for reason in reasons)


def test_code_is_vetted_for_an_object_that_only_a_library_holds(tmp_path):
    (tmp_path / "data.py").write_text(
        "from torch.utils.data import DataLoader\n"
        "GAIN = 1\n"
        "def collate(batch): return GAIN\n"
        "def ramp():\n    global GAIN\n    GAIN += 1\n"
        "def build(): return DataLoader([dict().keys()], collate_fn=collate)\n"
    )
    _, report = cli_json("check", "data:build", "--start-method=spawn", cwd=tmp_path)
    (finding,) = report["findings"]
    assert "sets GAIN" in finding["fix"] and not finding["fix_code"]


def test_code_for_a_class_is_vetted_too(tmp_path):
    (tmp_path / "data.py").write_text(
        "GAIN = 1\n"
        "def ramp():\n    global GAIN\n    GAIN += 1\n"
        "class Rows:\n"
        "    def __init__(self): self.inner = [1, 2]\n"
        "    def __getattr__(self, name): return getattr(self.inner, name)\n"
        "    def __len__(self): return 2\n"
        "    def __getitem__(self, index): return GAIN\n"
    )
    _, report = cli_json("check", "data:Rows", "--start-method=spawn", cwd=tmp_path)
    (finding,) = report["findings"]
    assert "sets GAIN" in finding["fix"] and not finding["fix_code"]
