"""Everyday idioms under which a spawned worker would differ from a forked one."""

import pytest

from tests.quick.sample_programs import GUARD, in_training

WITH_A_TEACHER = """
import data
def build(teacher): return data.Rows(teacher)
def train(net):
    Adam(net.parameters())
    build(net.encoder)
"""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "sets GAIN",
            {
                "top": "from other import apply as augment",
                "read": "augment(index)",
                "other": "GAIN = 1\ndef apply(x): return GAIN\ndef warm():\n global GAIN; GAIN = 2",
            },
        ),
        (
            "sets other.WIDTH",
            {
                "top": "import other\nclass Batch:\n def __init__(self): self.width = other.WIDTH",
                "bottom": in_training("other.WIDTH = 4; DataLoader(rows, collate_fn=Batch)"),
                "other": "WIDTH = 2",
            },
        ),
        (
            "AUG_GAIN",
            {
                "read": "os.environ.get(f'AUG_{self.name}')",
                "bottom": in_training("os.environ['AUG_GAIN'] = '2'"),
            },
        ),
        ("makes LABELS anew", {"top": "LABELS = Path('latest').resolve()", "read": "LABELS"}),
        (
            "may change AUG",
            {"top": "AUG = {'gain': 1}\nclass Plan: settings = AUG", "read": "AUG['gain']"},
        ),
        ("may change files", {"top": "def log(mode='w'): return open('log', mode)\nlog()"}),
        ("may change files", {"top": "dictConfig({'handlers': {'file': {'mode': 'w'}}})"}),
        ("may change files", {"top": "class Config: shutil.rmtree('out')"}),
        ("may change files", {"top": "connect('runs.db').execute('DROP TABLE runs')"}),
        ("may change files", {"top": "os.remove('log')"}),
        (
            "given labels",
            {"bottom": GUARD + "labels = torch.zeros(8); Rows(labels); Ensemble(labels)"},
        ),
        (
            "may overwrite",
            {"other": "from data import Rows\nRows(torch.ones(8), Normalize(inplace=True))"},
        ),
        ("the model in net.encoder", {"other": WITH_A_TEACHER}),
        (
            "only what index.Index puts",
            {
                "top": "from rtree import index",
                "read": "self.hard",
                "method": "def mark_hard(self): self.hard = index.Index()",
            },
        ),
        (
            "only what rtree.Rtree puts",
            {"other": "import data, rtree\nboxes = rtree.Rtree()\ndata.Rows(boxes)"},
        ),
        (
            "after an error",
            {"bottom": "def count():\n try: iter(DataLoader(rows))\n except Exception: return 0"},
        ),
        ("may change files", {"top": "os.replace('log', 'log.old')"}),
        ("may change files", {"top": "LOG = open('log', MODE)"}),
        ("may change files", {"top": "os.chdir('..')"}),
        ("Rows.__del__", {"method": "def close(self): rmtree(self.cache)\n    __del__ = close"}),
        ("defaults of scale", {"top": "def scale(by=load('stats')): pass", "read": "scale()"}),
        ("may change AUG", {"top": "AUG = {'a': 1}\nCFG = dict(aug=AUG)", "read": "AUG['a']"}),
        (
            "sets fn_map.update",
            {"top": "from torch.collate import fn_map", "bottom": GUARD + "fn_map.update(more)"},
        ),
        (
            "overloads",
            {
                "top": "@singledispatch\ndef load(x): pass",
                "bottom": GUARD + "load.register(int, f)",
            },
        ),
        (
            "only what Rtree puts",
            {
                "top": "from rtree import Rtree",
                "read": "self.hard",
                "bottom": in_training("tree = Rtree(); rows.hard = tree"),
            },
        ),
        (
            "only what Cache puts",
            {
                "top": "class Cache:\n def __getstate__(self): return {}",
                "read": "self.labels",
                "method": "def relabel(self): self.labels = Cache()",
            },
        ),
        ("mapped memory", {"bottom": in_training("rows.labels = np.memmap(path, dtype='u1')")}),
        ("another `id`", {"read": "self.weights[id(index)]"}),
        ("`is self.IGNORE`", {"read": "index is self.IGNORE", "method": "IGNORE = -100"}),
        ("another order", {"top": "def words(text): return set(text)", "read": "[*words(index)]"}),
        (
            "the model in ema",
            {
                "read": "self.teacher",
                "bottom": in_training("rows.teacher = ema; ema.update_parameters(net)"),
            },
        ),
        (
            "a write to it",
            {
                "read": "self.labels[index]",
                "method": "def __init__(self): self.labels = torch.ones(8); self.y = self.labels",
                "bottom": in_training("rows.y[0] = 1"),
            },
        ),
        (
            "after an error",
            {"bottom": "def run():\n try: iter(loader)\n except TypeError: loader.num_workers = 0"},
        ),
    ],
)
def test_ordinary_code_that_spawn_would_change(expected, code, warning_for):
    assert expected in warning_for(**code)


def test_removing_from_a_list_changes_no_file(warning_for):
    assert warning_for(top="NAMES = ['background', 'cat']\nNAMES.remove('background')") == ""
