"""A repair is unsafe where a tensor, a set or a setting reaches workers by an indirect way."""

import pytest

from tests.quick.sample_programs import GUARD, in_training

READS_A_TENSOR = "def read(self, index): return torch.tensor(self.file[index])\n    "
KEEPS_ITS_ARGUMENT = """
class Bank:
    def __init__(self, start): self.memory = start
    def update(self): self.memory.mul_(0.5)
"""
TRIES_ITS_ARGUMENT = """
def can_load(batches):
    try:
        for _ in batches: break
    except Exception:
        return False
def main(rows): can_load(DataLoader(rows, num_workers=1))
"""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "may hold what torch.tensor",
            {
                "read": "self.rows[index].div_(2)",
                "method": READS_A_TENSOR + "def __init__(self): self.rows = [self.read(0)]",
            },
        ),
        (
            "may hold what torch.ones",
            {
                "read": "self.kept(index).div_(2)",
                "method": "def kept(self, i): self.cache[i] = torch.ones(1); return self.cache[i]",
            },
        ),
        (
            "another order",
            {
                "read": "list(self.names.copy())",
                "method": "def __init__(self): self.names = set(a)",
            },
        ),
        ("getline", {"read": "linecache.getline('labels.txt', index)"}),
        ("cv2.randn", {"read": "cv2.randn(noise, 0, 1)"}),
        (
            "calls torch.autocast",
            {"top": "import torch", "bottom": "@torch.autocast()\ndef test(x):\n for _ in x: 0"},
        ),
        ("sets os.environ", {"bottom": in_training("os.environ.update(config)")}),
        (
            "sets scale",
            {
                "top": "def scale(x): return x",
                "read": "scale(index)",
                "bottom": GUARD + "\n    def scale(x): return 2 * x",
            },
        ),
        (
            "sets state.gain",
            {
                "top": "state = lambda: None",
                "read": "state.gain",
                "bottom": in_training("state.gain = 2"),
            },
        ),
        ("after an error", {"bottom": TRIES_ITS_ARGUMENT}),
        (
            "sets cfg.epoch",
            {
                "top": "class Config: pass",
                "read": "getattr(self.cfg, 'epoch', 0)",
                "bottom": in_training("cfg = Config; Rows(cfg); cfg.epoch = 1"),
            },
        ),
        (
            "sets options.gain",
            {
                "top": "options = namedtuple('Options', 'gain')\noptions.gain = 1",
                "read": "options.gain",
                "bottom": in_training("options.gain = 2"),
            },
        ),
        (
            "may change AUGMENT",
            {
                "top": "import other",
                "read": "other.AUGMENT['gain']",
                "other": "AUGMENT = {'gain': 1}",
                "bottom": in_training("getattr(other, section)[key] = 2"),
            },
        ),
        (
            "sets sys.modules",
            {"top": "import sys", "bottom": in_training("sys.modules['config'] = large")},
        ),
        (
            "calls accelerator.autocast",
            {"bottom": in_training("with accelerator.autocast(): list(loader)")},
        ),
        ("may use logging.getLogger", {"top": "log = getLogger()", "read": "log.level"}),
        ("may use torch.is_grad_enabled", {"read": "torch.is_grad_enabled()"}),
        ("makes ENCODER anew", {"top": "ENCODER = nn.LSTM(4, 4)", "read": "ENCODER(index)"}),
        (
            "sets self.size",
            {"read": "self.size", "method": "@classmethod\n    def grow(self): self.size = 8"},
        ),
        ("repeat draws", {"method": "def __init__(self): self.noise = getattr(np.random, name)"}),
        (
            "calls sys.setrecursionlimit",
            {"top": "import sys", "bottom": in_training("sys.setrecursionlimit(9999)")},
        ),
        (
            "will not find a NaN",
            {
                "read": "self.codes.get(index, 0)",
                "method": "def __init__(self): self.codes = dict.fromkeys(frame.city.unique(), 1)",
            },
        ),
        (
            "may hold what rtree.Index",
            {
                "top": "import rtree\ndef build(): return rtree.Index()",
                "read": "self.clouds",
                "method": "def __init__(self): self.clouds = build() if masked else None",
            },
        ),
        (
            "another order",
            {
                "read": "list(self.seen[index])",
                "method": "def __init__(self): self.seen = groups.apply(set).to_dict()",
            },
        ),
        (
            "may use networkx.ancestors",
            {"top": "import networkx as nx", "read": "list(nx.ancestors(index))"},
        ),
        (
            "calls plt.style.use",
            {
                "top": "import matplotlib.pyplot as plt",
                "read": "plt.figure()",
                "bottom": in_training("plt.style.use('dark_background')"),
            },
        ),
        ("changes sys.path", {"other": "import data\nsys.path.insert(0, 'vendored')"}),
        (
            "what Vocabulary puts",
            {
                "top": "class Vocabulary:\n    def __reduce__(self): ...",
                "other": "from data import *\nclass Words(Dataset):\n"
                " def __init__(self): self.words = Vocabulary()\n"
                " def __getitem__(self, index): return self.words",
            },
        ),
    ],
)
def test_state_that_reaches_workers_indirectly(expected, code, warning_for):
    assert expected in warning_for(**code)


def test_fallback_around_a_base_class_that_starts_a_process(warning_for):
    source = (
        "class Base:\n    def __init__(self): self.pool = Pool(2)\n"
        "class Reader(Base):\n    def __init__(self):\n"
        "        try: super().__init__()\n        except Exception: self.pool = None"
    )
    assert "another way after an error" in warning_for(top=source)


SCHEDULES_A_GLOBAL = """
STRENGTH = 0
class Brighten:
    def __init__(self): self.by = STRENGTH
"""
HOLDS_A_TENSOR = {
    "read": "self.weights[index]",
    "method": "def __init__(self): self.weights = torch.ones(8)",
}


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "sets STRENGTH",
            {
                "top": SCHEDULES_A_GLOBAL + "def grow():\n    global STRENGTH\n    STRENGTH += 1",
                "read": "self.steps[0]().by",
            },
        ),
        (
            "sets STRENGTH",
            {
                "top": SCHEDULES_A_GLOBAL,
                "read": "self.steps[0]().by",
                "method": "def __init__(self): self.steps = [Brighten]",
                "bottom": GUARD + "STRENGTH = 2",
            },
        ),
        (
            "sets STRENGTH",
            {
                "top": SCHEDULES_A_GLOBAL,
                "read": "self.step().by",
                "method": "def __init__(self, step=Brighten): self.step = step",
                "bottom": GUARD + "STRENGTH = 2",
            },
        ),
        (
            "sets LEAST",
            {
                "top": "LEAST = 0",
                "read": "self.boxes.query('score > @LEAST')",
                "bottom": GUARD + "LEAST = 2",
            },
        ),
        (
            "",
            {"bottom": "best = 0\ndef note(score):\n    global best\n    best = max(best, score)"},
        ),
        (
            "misses sys.stdout",
            {"read": "print(index)", "bottom": in_training("sys.stdout = Tee()")},
        ),
        ("", {"bottom": in_training("sys.stdout = Tee()")}),
        ("logging.info may not reach", {"read": "logging.info(index)"}),
        ("self.log.warning may not reach", {"read": "self.log.warning(index)"}),
        ("", {"read": "self.logits.log()"}),
    ],
)
def test_state_that_reaches_workers_through_a_class_a_string_or_a_log(expected, code, warning_for):
    warning = warning_for(**code)
    assert expected in warning if expected else warning == ""


JOINS_ITS_TAGS = """def joined(self, words):
        tags = set(words) if self.unique else words
        return ' '.join(tags)"""
CHOOSES_AN_INDEX = """
from rtree import index
def make_index(kind):
    if kind == "list":
        return []
    return index.Index()
"""
WRITES_INTO_A_WRAPPED_TENSOR = """
def main():
    labels = torch.ones(8)
    base = TensorDataset(labels)
    for x in DataLoader(Rows(base)): labels[0] = 2
"""
GOES_ON_WITHOUT_WORKERS = """
def main(loader):
    with contextlib.suppress(TypeError): batches = iter(loader)
"""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        ("after an error", {"bottom": GOES_ON_WITHOUT_WORKERS}),
        ("", {"bottom": GOES_ON_WITHOUT_WORKERS.replace("TypeError", "FileNotFoundError")}),
        (
            "may hold what rtree.index.Index",
            {
                "top": CHOOSES_AN_INDEX,
                "read": "self.tiles",
                "method": "def __init__(self, kind): self.tiles = make_index(kind)",
            },
        ),
        (
            "socket.setdefaulttimeout",
            {"top": "import socket", "bottom": in_training("socket.setdefaulttimeout(1)")},
        ),
        (
            "warnings.simplefilter",
            {"top": "import warnings", "bottom": in_training("warnings.simplefilter(args.action)")},
        ),
        ("", {"top": "import warnings", "bottom": in_training("warnings.simplefilter('ignore')")}),
        (
            "may hold what networkx.Graph",
            {
                "top": "import networkx",
                "read": "list(self.graph.subgraph(index).nodes)",
                "method": "def __init__(self): self.graph = networkx.Graph()",
            },
        ),
        (
            "members of tags",
            {
                "read": "self.joined(index)",
                "method": JOINS_ITS_TAGS,
            },
        ),
        ("calls wandb.init", {"top": "if options.wandb: wandb.init()"}),
        ("so calls threading.Thread", {"top": "Thread(target=watch).start()"}),
        (
            "NaN",
            {
                "read": "self.ids.get(index)",
                "method": "def __init__(self): self.ids = count(pd.read_csv('a'))",
            },
        ),
        ("NaN", {"read": "index in self.missing", "bottom": GUARD + "Rows(missing=[np.nan])"}),
        ("over 30,000 lines", {"bottom": "\n" * 30_000 + "pass"}),
        ("members of set(", {"read": "Counter().update(set(self.words))"}),
        ("change state", {"top": "def schedule(state={}): return state", "read": "schedule()"}),
        ("may change files", {"top": "logging.basicConfig(filename=options.log)"}),
        (
            "misses sys.stderr",
            {"read": "traceback.print_exc()", "bottom": in_training("sys.stderr = log")},
        ),
        (
            "your own print",
            {
                "read": "print(1)",
                "bottom": in_training("builtins.print = partial(print, file=log)"),
            },
        ),
        ("", {"read": "print(1)", "bottom": in_training("builtins.print = on_first_rank(print)")}),
        (
            "misses logging.captureWarnings",
            {"read": "warnings.warn('')", "bottom": in_training("logging.captureWarnings(True)")},
        ),
    ],
)
def test_state_behind_a_wrapper_a_factory_or_a_library(expected, code, warning_for):
    warning = warning_for(**code)
    assert expected in warning if expected else warning == ""


def test_unique_values_that_a_function_looks_up_may_have_a_nan(warning_for):
    assert "NaN" in warning_for(
        top="def id_of(ids, value): return ids.get(value, 0)",
        read="id_of(self.ids, index)",
        method="def __init__(self, column): self.ids = number(column.unique())",
    )
