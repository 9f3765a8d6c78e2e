"""A repair that lets spawn start is unsafe where a spawned worker would then read other data."""

import pytest

from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from tests.quick.sample_programs import GUARD, in_training
from tests.support import ROOT

SCRATCH = "class Scratch:\n    def __del__(self): shutil.rmtree(self.folder)"
VOCABULARY = "class Vocabulary:\n    def __call__(self, word): self.ids[word] = len(self.ids)"
CLOSURE = "def encoder():\n    ids = {}\n    return lambda word: ids.setdefault(word, len(ids))"
DATACLASS = "@dataclass\nclass Config: crop: int = 4"


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "sets GAIN",
            {
                "top": "GAIN = 1\ndef scaled(x): return x * GAIN",
                "read": "scaled(index)",
                "bottom": "def ramp():\n    global GAIN\n    GAIN += 1",
            },
        ),
        (
            "sets gain",
            {"top": "gain = 1", "read": "gain", "bottom": GUARD + "gain *= 2"},
        ),
        (
            "may change CONFIG",
            {"top": "CONFIG = {}", "read": "CONFIG", "method": "def f(self): CONFIG['a'] = 1"},
        ),
        ("sets type(self).crop", {"method": "def resize(self): type(self).crop = 1"}),
        (
            "sets attributes of Config",
            {"top": "class Config: pass", "bottom": "def load(key): setattr(Config, key, 1)"},
        ),
        (
            "sets cls.level",
            {"top": "from other import Base", "other": "class Base:\n def f(cls): cls.level = 1"},
        ),
        ("sets data.Rows.crop", {"other": "import data\ndef main(): data.Rows.crop = 1"}),
        ("Scratch.__del__", {"top": "import other", "other": SCRATCH}),
        (
            "Rows.__del__",
            {"method": "def __del__(self): self.close()\n    def close(self): os.remove('a')"},
        ),
        (
            "so calls numpy.memmap",
            {"read": "np.memmap('a', mode='r')", "other": "import data\nnp.memmap('a', mode='r+')"},
        ),
        (
            "sets other.CROP",
            {
                "top": "import other",
                "read": "other.CROP",
                "other": "CROP = 4",
                "bottom": "def train(): other.CROP = 8",
            },
        ),
        (
            "attributes of other",
            {
                "top": "import other\ndef override(module, key): setattr(module, key, 1)",
                "read": "other.CROP",
                "bottom": "def train(): override(other, 'CROP')",
            },
        ),
        (
            "may change schedule",
            {
                "top": "schedule = Schedule()",
                "read": "schedule.crop",
                "bottom": in_training("schedule.step()"),
            },
        ),
        (
            "may change STEPS",
            {
                "top": "STEPS = [Crop()]",
                "read": "STEPS",
                "bottom": in_training("for s in STEPS: s.p = 1"),
            },
        ),
        (
            "may change options",
            {
                "read": "self.options['crop']",
                "method": "options = {'crop': 4}",
                "bottom": in_training("rows.options['crop'] = 8"),
            },
        ),
        (
            "may change settings",
            {
                "top": "@lru_cache\ndef settings(): return Settings()",
                "read": "settings().crop",
                "bottom": in_training("settings().crop = 8"),
            },
        ),
        (
            "sets CROP",
            {
                "other": "from data import Rows\nCROP = 4\nclass Small(Rows):\n"
                " def size(self): return CROP\ndef main():\n global CROP\n CROP = 8"
            },
        ),
        (
            "os.environ['CROP']",
            {"read": "os.getenv('CROP')", "bottom": in_training("os.environ['CROP'] = '8'")},
        ),
        ("makes BAD anew", {"top": "if LISTED: BAD = load('bad.json')", "read": "1 in BAD"}),
        ("so calls atexit.register", {"top": "atexit.register(clean, 'scratch')"}),
        ("so calls shutil.rmtree", {"top": "def reset(): shutil.rmtree('cache')\nreset()"}),
        (
            "sets cfg.scale",
            {
                "top": "class CFG: scale = 1",
                "read": "CFG.scale",
                "bottom": "def f(cfg): cfg.scale *= 2",
            },
        ),
        (
            "may change NAMED",
            {
                "top": "NAMED = {'a': Ramp()}\ndef get(key): return NAMED[key]",
                "read": "get('a').level",
            },
        ),
        (
            "sets other.NOISE",
            {
                "top": "import other",
                "read": "getattr(other, 'NOISE', 0)",
                "bottom": in_training("other.NOISE = 10"),
            },
        ),
        (
            "sets LEVEL",
            {
                "other": "import data\nLEVEL = 1\ndef augment(x): return x * LEVEL\n"
                "def main():\n global LEVEL\n LEVEL += 1\n data.Rows(augment)"
            },
        ),
        (
            "sets os.environ",
            {"read": "os.getenv('A')", "bottom": in_training("os.environ.update(a)")},
        ),
        ("may change IDS", {"top": "IDS = {}", "read": "IDS.setdefault(index, len(IDS))"}),
        (
            "may change CLASSES",
            {
                "top": "CLASSES = ['cat', 'dog']",
                "read": "CLASSES[index]",
                "method": "def __init__(self): self.classes = CLASSES",
                "bottom": in_training("rows.classes.append('bird')"),
            },
        ),
        (
            "may change AUG",
            {
                "top": "AUG = {'gain': 1}",
                "read": "AUG['gain']",
                "other": "def main():\n from data import AUG\n AUG['gain'] /= 2",
            },
        ),
        (
            "may use torch.distributed.is_initialized",
            {"read": "dist.get_rank() if dist.is_initialized() else 0"},
        ),
        ("makes MARK anew", {"top": "MARK = float(np.random.uniform())", "read": "MARK"}),
        (
            "so calls shutil.rmtree",
            {"top": "class Store:\n def __init__(self): shutil.rmtree('a')\nstore = Store()"},
        ),
        (
            "changes self.left",
            {"read": "self.left.fill_(0)", "method": "def f(self): self.left = self.canvas[:1]"},
        ),
        (
            "sets LEVEL",
            {
                "top": "@register\ndef gain(x): return x * LEVEL",
                "bottom": "def ramp():\n global LEVEL\n LEVEL = 2",
            },
        ),
        (
            "sets other.LEVEL",
            {
                "top": "import other",
                "method": "def __init__(self, name): self.step = getattr(other, name)",
                "other": "LEVEL = 1\ndef gain(x): return x * LEVEL",
                "bottom": in_training("other.LEVEL = 2"),
            },
        ),
        (
            "attributes of CFG",
            {
                "top": "class CFG: scale = 1\ndef override(cfg, key): setattr(cfg, key, 2)",
                "read": "self.cfg.scale",
                "bottom": in_training("override(CFG, 'scale')"),
            },
        ),
        (
            "calls set_video_backend",
            {
                "top": "from torchvision import *",
                "bottom": in_training("set_video_backend('pyav')"),
            },
        ),
        (
            "sets ImageFile.LOAD_TRUNCATED_IMAGES",
            {
                "top": "from PIL import ImageFile",
                "bottom": in_training("ImageFile.LOAD_TRUNCATED_IMAGES = True"),
            },
        ),
        (
            "may change STEPS",
            {
                "top": "STEPS = ['crop']",
                "read": "STEPS[0]",
                "other": "from data import STEPS\nif __name__ == '__main__': STEPS += ['flip']",
            },
        ),
        (
            "members of self.classes",
            {"method": "def __init__(self): self.classes = set(a)", "read": "list(self.classes)"},
        ),
        ("makes PROJECT anew", {"top": "PROJECT = nn.Linear(4, 1)", "read": "PROJECT(index)"}),
        (
            "sets ImageFile.LOAD",
            {"other": "import data\nfrom PIL import ImageFile\ndef main(): ImageFile.LOAD = 1"},
        ),
        ("calls np.seterr", {"top": "import numpy as np", "bottom": in_training("np.seterr()")}),
        (
            "calls register_heif_opener",
            {
                "top": "from pillow_heif import register_heif_opener",
                "bottom": in_training("register_heif_opener()"),
            },
        ),
        (
            "sets data.SCALE",
            {
                "top": "SCALE = 1",
                "read": "SCALE",
                "other": "import data\ndata.SCALE = 2",
                "bottom": in_training("import other"),
            },
        ),
        ("its globals", {"bottom": "def override(text): exec(text, globals())"}),
        ("its globals", {"bottom": in_training("importlib.reload(config)")}),
        (
            "may change scale",
            {
                "top": "@cache\ndef scale(): return float(open('a').read())",
                "read": "scale()",
                "bottom": in_training("print(scale())"),
            },
        ),
        (
            "sets CROP",
            {"top": "from config import CROP", "read": "CROP", "bottom": GUARD + "CROP *= 2"},
        ),
        (
            "sets SCALE",
            {"top": "from config import *", "read": "SCALE", "bottom": GUARD + "SCALE = 3"},
        ),
        (
            "sets flip",
            {"top": "def flip(x): return -x", "read": "flip(1)", "bottom": GUARD + "flip = abs"},
        ),
        ("sets epoch", {"read": "epoch", "bottom": GUARD + "epoch = 1"}),
        *(
            (
                "sets GAIN",
                {
                    "top": "GAIN = 1\ndef loud(x): return x * GAIN",
                    "method": f"def __init__(self, name): self.transform = {members}[name]",
                    "bottom": "def ramp():\n    global GAIN\n    GAIN += 1",
                },
            )
            for members in ("globals()", "vars(data)", "sys.modules[__name__].__dict__")
        ),
        (
            "sets cfg.crop",
            {
                "top": DATACLASS,
                "read": "self.cfg.crop",
                "bottom": in_training("cfg = Config; cfg.crop = 8"),
            },
        ),
        ("calls cv2.setRNGSeed", {"top": "import cv2", "bottom": in_training("cv2.setRNGSeed(1)")}),
        (
            "may change encode",
            {
                "top": f"{VOCABULARY}\nencode = Vocabulary()",
                "read": "encode(index)",
            },
        ),
        (
            "makes MASKS anew",
            {
                "top": "MASKS = abspath('masks')",
                "read": "MASKS",
                "bottom": in_training("os.chdir('run')"),
            },
        ),
        ("so calls shutil.copy", {"top": "import shutil\nshutil.copy('first.npy', 'labels.npy')"}),
        (
            "changes rows.teacher",
            {
                "read": "self.teacher(index)",
                "bottom": in_training("Adam(net.parameters()); rows.teacher = net"),
            },
        ),
        (
            "changes rows.soft",
            {
                "read": "self.soft[index]",
                "bottom": in_training("rows.soft = ones(4); rows.soft.mul_(2)"),
            },
        ),
        (
            "changes self.weight",
            {
                "read": "self.weight",
                "method": "def set_weight(self, new): self.weight = new",
                "bottom": in_training("rows.set_weight(weights); weights.mul_(2)"),
            },
        ),
        (
            "changes rows.scale",
            {
                "top": "class Scaler:\n    def __getstate__(self): return {}",
                "read": "self.scale(index)",
                "other": "import data\nrows.scale = data.Scaler().fit()",
            },
        ),
        ("repeat draws", {"other": "import data\ndata.Rows(partial(np.random.normal, 0, 1))"}),
        (
            "so calls numpy.ctypeslib.as_array",
            {"other": "import data\nnp.ctypeslib.as_array(mp.RawArray('f', 4))"},
        ),
        (
            "may change mean",
            {"read": "self.mean()", "method": "@cache\n    def mean(self): return self.sum"},
        ),
        (
            "may change config",
            {
                "top": "@memoize\ndef config(): return {'gain': 1}",
                "read": "config()['gain']",
                "bottom": in_training("config()['gain'] = 2"),
            },
        ),
        (
            "may change ids",
            {"top": "def label(name, ids={}): return ids.setdefault(name, 0)", "read": "label(0)"},
        ),
        (
            "calls np.set_printoptions",
            {"top": "import numpy as np", "bottom": in_training("np.set_printoptions(2)")},
        ),
        ("`is STRONG`", {"top": "STRONG = 'strong'", "read": "self.policy is STRONG"}),
        (
            "lacks the subclasses",
            {
                "read": "Base.__subclasses__()",
                "other": "class Flip(Base): pass",
                "bottom": in_training("import other"),
            },
        ),
        ("may list", {"other": "def load(file, scope): exec(file.read(), scope)"}),
        ("may list", {"other": "text = Path(name).read_text()\nexec(text, scope)"}),
        ("may change ENCODE", {"top": CLOSURE + "\nENCODE = encoder()", "read": "ENCODE(index)"}),
        ("may change NEXT", {"top": "NEXT = count().__next__", "read": "NEXT()"}),
        (
            "changes sys.argv",
            {"top": "RAW = '-r' in sys.argv", "read": "RAW", "bottom": GUARD + "sys.argv.pop()"},
        ),
        (
            "calls jieba.add_word",
            {"top": "import jieba", "read": "jieba.cut(0)", "bottom": GUARD + "jieba.add_word(1)"},
        ),
        ("`is 'train'`", {"read": "self.split is 'train'"}),
        (
            "calls torch.set_float32_matmul_precision",
            {"top": "import torch", "bottom": GUARD + "torch.set_float32_matmul_precision('high')"},
        ),
        ("another order", {"top": "KINDS = {'t1', 't2'}", "read": "[kind for kind in KINDS]"}),
        ("another order", {"read": "list(set(self.all) - set(self.seen))"}),
        ("changes sys.path", {"bottom": in_training("sys.path.insert(0, 'teacher')")}),
        ("another `hash`", {"read": "hash(str(index))"}),
        (
            "self.step may show its address",
            {
                "top": "class Spectrum: pass",
                "method": "def __init__(self): self.step = Spectrum()",
                "read": "load(md5(f'{index}-{self.step}'))",
            },
        ),
        (
            "scale may show its address",
            {"top": "def scale(): pass", "read": "'%s' % (scale,)"},
        ),
        ("may list", {"other": "import data\nfor source in (data,): list(vars(source))"}),
    ],
)
def test_state_that_a_spawned_worker_would_miss(expected, code, warning_for):
    assert expected in warning_for(**code)


@pytest.mark.parametrize(
    "code",
    [
        {"top": "GAIN = 2", "read": "GAIN", "bottom": "def main():\n    GAIN = {}; GAIN[0] = 1"},
        {"top": "losses = []", "bottom": GUARD + "losses.append(1)"},
        {"method": "def __del__(self): self.close()\n    def close(self): self.file.close()"},
        {
            "top": "CLASSES = ['cat', 'dog']",
            "read": "CLASSES.index(self.classes[index])",
            "method": "def __init__(self): self.classes = CLASSES",
        },
        {"other": SCRATCH},
        {"top": "sys.path.insert(0, '..')", "read": "sorted(set(self.names)) is not None"},
        {"other": "def run(line): exec(line, {})"},
        {"top": "import cv2", "read": "cv2.imread(0)", "bottom": in_training("cv2.imwrite(0, 1)")},
        {"top": "RAW = '-r' in sys.argv", "read": "RAW", "bottom": GUARD + "print(sys.argv[1])"},
        {"top": "class Mode(Enum): TRAIN = 1", "read": "self.mode is Mode.TRAIN"},
        {"top": "def scale(x, mean=[0.5]): return x - mean[0]", "read": "scale(random.random())"},
        {
            "read": "self.epoch",
            "method": "def set_epoch(self, epoch): self.epoch = epoch",
            "bottom": in_training("for epoch in range(9): rows.set_epoch(epoch); steps += 1"),
        },
        {"read": "index", "bottom": GUARD + "index = 0"},
        {"read": "f'{self.root}/{index}'", "method": "def __init__(self): self.root = Path('a')"},
        {"read": "self.fail()", "method": "def fail(self): raise IndexError(f'{self} is empty')"},
        {"top": DATACLASS, "read": "self.cfg.crop", "bottom": "def f(cfg: Config): cfg.crop = 8"},
        {
            "top": "HERE = abspath(__file__)",
            "read": "HERE",
            "bottom": in_training("os.chdir('run')"),
        },
        {"method": "def __init__(self): self.bad = set(a)", "read": "index in self.bad"},
        {"top": "import torch", "bottom": in_training("torch.set_num_threads(1)")},
        {"top": "import warnings", "bottom": in_training("warnings.simplefilter('ignore')")},
        {"top": "import torch", "bottom": in_training("torch.backends.cudnn.benchmark = True")},
        {"top": "MEAN = np.array([0.4, 0.5])", "read": "index - MEAN"},
        {"top": "NAMES = ['a', 'b']", "read": "NAMES[0]", "bottom": in_training("len(NAMES)")},
        {"top": "log = getLogger()", "bottom": in_training("log.info(1)")},
        {"top": "STEPS = Compose([Crop()])", "read": "STEPS(index)"},
        {"read": "os.getenv('ROOT')", "bottom": in_training("os.environ['WANDB_MODE'] = 'off'")},
        {"other": "import data\nprint(data.Rows, vars(options))"},
    ],
)
def test_state_that_no_worker_depends_on(code, warning_for):
    assert warning_for(**code) == ""


@pytest.mark.parametrize("name", ["video.py", "train.py"])
def test_examples_of_the_docs_get_a_safe_repair_in_a_clone(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = (ROOT / "fixtures" / name).resolve()
    assert what_sending_may_change(SourceFile(path, path.read_bytes()), Project(), ()) == ""


def test_file_that_is_opened_to_write_is_no_mapped_memory(warning_for):
    assert warning_for(bottom="config = open('config.yaml', 'r+').read()") == ""
