"""What only another option, or a later epoch, puts into the dataset makes a repair unsafe."""

import pytest

from tests.quick.sample_programs import in_training

INDEXES = """
from rtree import index
class Brute: pass
class Tree:
    def __init__(self): self.tree = index.Index()
INDEXES = {'brute': Brute, 'tree': Tree}
"""
BANK = """
class Bank:
    def targets(self): return self.ema
    def update(self): self.ema.mul_(0.9)
"""
SYNCHRONIZED = """
def synchronized(function):
    {made}
    def wrapper(): return state, function()
    return wrapper
@synchronized
def count(): pass
"""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "may hold what torchvision.io.read_image",
            {
                "top": "from torchvision.io import read_image",
                "method": "def __init__(self, p): self.images = p and [read_image(p)]",
                "read": "self.images[index].zero_()",
            },
        ),
        (
            "changes replay",
            {"bottom": in_training("replay = []; rows = Rows(replay)\n    replay.append(1)")},
        ),
        (
            "changes seen",
            {
                "top": "def remember(seen): pass",
                "bottom": in_training("seen = {}; rows = Rows(seen)\n    remember(seen)"),
            },
        ),
        (
            "may use rtree.index.Index",
            {"top": INDEXES, "bottom": in_training("Rows(INDEXES[name]())")},
        ),
        (
            "may use rtree.index.Index",
            {"top": INDEXES, "bottom": in_training("Rows(Tree() if fast else Brute())")},
        ),
        (
            "may get numpy.random.normal",
            {"top": "import numpy.random as npr", "bottom": in_training("Rows(npr.normal)")},
        ),
        ("get_logger().warning may not", {"read": "get_logger().warning(index)"}),
        ("self.out.info may not", {"read": "self.out.info(f'row {index} is bad')"}),
        ("sets its globals", {"top": "globals().update(json.load(open('a.json')))"}),
        ("so calls tempfile.mkdtemp", {"top": "SCRATCH = tempfile.mkdtemp()"}),
        ("may change files", {"top": "if asked: history = Path('runs').open('a')"}),
        ("`is math.inf`", {"top": "import math", "read": "self.clip is not math.inf"}),
        (
            "makes state anew",
            {"top": SYNCHRONIZED.format(made="state = Lock()"), "read": "count()"},
        ),
        (
            "makes state anew",
            {"top": SYNCHRONIZED.format(made="state = time()"), "read": "count()"},
        ),
        (
            "calls set_determinism()",
            {
                "top": "from monai import set_determinism",
                "bottom": in_training("set_determinism()"),
            },
        ),
        (
            "another TensorDataset",
            {"bottom": in_training("for epoch in range(2): rows + TensorDataset(x)")},
        ),
        (
            "anew, and may get",
            {
                "top": "class Config: gain = 1\nConfig.gain = json.load(state)",
                "read": "Config.gain",
            },
        ),
        ("changes loader.collate_fn", {"bottom": in_training("loader.collate_fn = Label(net)")}),
        (
            "calls np.printoptions()",
            {
                "top": "import numpy as np",
                "bottom": in_training("with np.printoptions(2): list(loader)"),
            },
        ),
        (
            "members of self.ids - seen",
            {"method": "def __init__(self): self.ids = a.keys()", "read": "[*self.ids - seen]"},
        ),
        (
            "members of set()",
            {"method": "def add(s): s.tags.setdefault(0, set())", "read": "[*self.tags[index]]"},
        ),
        (
            "members of a.apply(set)",
            {"method": "def __init__(s): s.seen = a.apply(set)", "read": "[*self.seen.loc[0]]"},
        ),
        ("may use wandb.run", {"read": "wandb.run and index"}),
        (
            "may hold what multiprocessing.RawArray",
            {"bottom": in_training("raw = RawArray(1); Rows(frombuffer(raw))")},
        ),
        (
            "may hold what PIL.Image.open",
            {"method": "def __init__(s, p): s.x = [Image.open(p)] if p else 0", "read": "self.x"},
        ),
        ("`is self.unknown`", {"read": "index is self.unknown"}),
        ("may use atexit.register", {"read": "atexit.register(print)"}),
        (
            "makes CROP anew",
            {"top": "import albumentations as A\nCROP = A.RandomCrop()", "read": "CROP(index)"},
        ),
    ],
)
def test_what_the_check_cannot_have_seen(expected, code, warning_for):
    assert expected in warning_for(**code)


@pytest.mark.parametrize(
    "code",
    [
        {"top": "FLIP = Compose([RandomHorizontalFlip()])", "read": "FLIP(index)"},
        {"top": SYNCHRONIZED.format(made="state = 2"), "read": "count()"},
        {"top": "import torch", "read": "index.dtype is torch.float32"},
        {
            "top": "import torch",
            "read": "torch.ones(1)",
            "bottom": in_training("with torch.no_grad(): list(loader)"),
        },
        {"top": "import cv2", "read": "cv2.imread(index)", "method": "def f(self): cv2.circle(a)"},
        {"read": "soundfile.info(f'{index}.wav')"},
        {"bottom": in_training("a = []\n    for one in names: a.append(one)\n    Rows(a)")},
    ],
)
def test_everyday_code_that_is_like_it_stays_safe(code, warning_for):
    assert warning_for(**code) == ""
