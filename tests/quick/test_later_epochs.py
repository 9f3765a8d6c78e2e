"""A repair is unsafe where only a later epoch or another option would show what it changes."""

import pytest

from tests.quick.sample_programs import in_training

LOSSY = "class Relabel:\n    def __getstate__(self): return {}"


PROBE_FIRST = """
def usable_workers(rows):
    try:
        next(iter(DataLoader(rows, num_workers=1)))
        return 1
    except TypeError:
        print("Loading in the main process")
    return 0
"""


RETRY = """
def make(rows, count): return DataLoader(rows, num_workers=count)
def epoch(rows, count): return list(make(rows, count))
def train(rows, count): epoch(rows, count)
def main(rows):
    try:
        train(rows, 2)
    except TypeError as error:
        if "pickle" not in str(error): raise
        train(rows, 0)
"""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        ("after an error", {"bottom": RETRY}),
        ("", {"bottom": RETRY + "        raise"}),
        (
            "np.split is a copy",
            {
                "method": "def cut(self): self.tiles = np.split(self.canvas, 2)\n"
                "    def clear(self):\n        for _, tile in enumerate(self.tiles): tile[:] = 0"
            },
        ),
        (
            "sets chosen.level",
            {
                "read": "getattr(self, 'level', 1)",
                "bottom": in_training("chosen = [Rows][0]; chosen(); chosen.level = 2"),
            },
        ),
        (
            "changes rows.steps",
            {
                "top": LOSSY,
                "read": "self.steps",
                "bottom": in_training("rows.steps.append(Relabel())"),
            },
        ),
        (
            "may hold what rtree.index.Index",
            {
                "top": "from rtree.index import Index",
                "read": "self.tree",
                "method": "def __init__(self, near): self.tree = Index() if near else None",
            },
        ),
        ("sets os.environ['TZ']", {"bottom": in_training("os.environ['TZ'] = 'JST-9'")}),
        ("sets os.environ['TZ']", {"top": "import os\nos.environ['TZ'] = 'JST-9'"}),
        ("", {"top": "import os\nos.environ['HDF5_USE_FILE_LOCKING'] = 'FALSE'"}),
        ("", {"bottom": in_training("os.environ['MASTER_PORT'] = '1234'")}),
        (
            "add_safe_globals",
            {
                "top": "import torch",
                "bottom": in_training("torch.serialization.add_safe_globals([Meta])"),
            },
        ),
        ("NaN", {"read": "self.kinds[index] in (np.nan, None)"}),
        (
            "may hold what np.load",
            {
                "method": "def __init__(self): self.labels = np.load('a.npy', mmap_mode='r')",
                "bottom": in_training("np.save('a.npy', relabelled)"),
            },
        ),
        (
            "sets a seed",
            {"method": "def noisy(self):\n        import other", "other": "np.random.seed(1)"},
        ),
        ("after an error", {"bottom": PROBE_FIRST}),
        (
            "sets GAIN",
            {
                "top": "GAIN = 1\nclass Steps:\n    def brighten(self): return GAIN",
                "read": "getattr(self.steps, self.name)()",
                "bottom": in_training("global GAIN; GAIN = 2"),
            },
        ),
        (
            "sets step.size",
            {
                "top": "def shift(): return shift.size",
                "read": "shift()",
                "bottom": in_training("for step in rows.steps: step.size = 2"),
            },
        ),
        (
            "sets Source.REAL.weight",
            {
                "top": "class Source(Enum):\n    def __init__(self, folder): self.weight = 1",
                "read": "self.source.weight",
                "bottom": in_training("Source.REAL.weight = 2"),
            },
        ),
        (
            "changes rows.labeller",
            {
                "read": "self.labeller",
                "bottom": in_training("net.parameters(); rows.labeller = partial(label, net)"),
            },
        ),
        (
            "what Relabel puts",
            {"top": LOSSY, "bottom": "def main(flag): Rows(Relabel() if flag else None)"},
        ),
        (
            "torch.autocast",
            {
                "top": "import torch\ndef run(batches):\n    for batch in batches: pass",
                "bottom": in_training("with torch.autocast('cpu'): run(rows)"),
            },
        ),
        (
            "may change WEIGHTS",
            {
                "top": "WEIGHTS = [1, 3]\ndef normalize(numbers): numbers[0] = 0",
                "read": "WEIGHTS[index]",
                "bottom": in_training("normalize(WEIGHTS)"),
            },
        ),
        ("mp.dps", {"top": "from mpmath import mp", "bottom": in_training("mp.dps = 40")}),
        (
            "",
            {
                "top": "import torch.multiprocessing as mp",
                "bottom": in_training("mp.set_start_method('spawn')"),
            },
        ),
        (
            "decimal.getcontext",
            {
                "top": "import decimal",
                "bottom": in_training("money = decimal.getcontext(); money.prec = 2"),
            },
        ),
        (
            "may change AUGMENT",
            {"top": "import albumentations as A\nAUGMENT = A.Compose([])", "read": "AUGMENT(0)"},
        ),
        (
            "attributes of a module",
            {
                "top": "import other",
                "read": "other.GAIN",
                "other": "GAIN = 1",
                "bottom": in_training("setattr(import_module(name), key, 2)"),
            },
        ),
        (
            "calls torch.autocast",
            {
                "top": "import torch",
                "bottom": in_training("mixed = torch.autocast()\n    with mixed: list(loader)"),
            },
        ),
        ("`hash`", {"read": "list(map(hash, self.words))"}),
        ("another order", {"read": "f'tags: {set(self.tags)}'"}),
    ],
)
def test_what_only_a_later_epoch_or_another_option_would_show(expected, code, warning_for):
    warning = warning_for(**code)
    assert expected in warning and bool(warning) == bool(expected)
