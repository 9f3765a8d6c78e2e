"""Everyday idioms under which a spawned worker would differ from a forked one."""

from pathlib import Path

import pytest

from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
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
        ("so calls shutil.rmtree", {"top": "class Config: shutil.rmtree('out')"}),
        ("may change files", {"top": "connect('runs.db').execute('DROP TABLE runs')"}),
        ("so calls os.remove", {"top": "os.remove('log')"}),
        (
            "may use rtree.index.Index",
            {
                "top": "from rtree import index",
                "read": "self.hard",
                "method": "def mark_hard(self): self.hard = index.Index()",
            },
        ),
        (
            "so calls rtree.Rtree",
            {"other": "import data, rtree\nboxes = rtree.Rtree()\ndata.Rows(boxes)"},
        ),
        (
            "after an error",
            {"bottom": "def count():\n try: iter(DataLoader(rows))\n except Exception: return 0"},
        ),
        ("so calls os.replace", {"top": "os.replace('log', 'log.old')"}),
        ("may change files", {"top": "LOG = open('log', MODE)"}),
        ("so calls os.chdir", {"top": "os.chdir('..')"}),
        ("Rows.__del__", {"method": "def close(self): rmtree(self.cache)\n    __del__ = close"}),
        ("defaults of scale", {"top": "def scale(by=load('stats')): pass", "read": "scale()"}),
        ("may change AUG", {"top": "AUG = {'a': 1}\nCFG = dict(aug=AUG)", "read": "AUG['a']"}),
        (
            "calls fn_map.update",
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
            "changes rows.hard",
            {
                "top": "from rtree import Rtree",
                "read": "self.hard",
                "bottom": in_training("tree = Rtree(); rows.hard = tree"),
            },
        ),
        (
            "changes self.labels",
            {
                "top": "class Cache:\n def __getstate__(self): return {}",
                "read": "self.labels",
                "method": "def relabel(self): self.labels = Cache()",
            },
        ),
        ("another `id`", {"read": "self.weights[id(index)]"}),
        ("`is self.IGNORE`", {"read": "index is self.IGNORE", "method": "IGNORE = -100"}),
        ("another order", {"top": "def words(text): return set(text)", "read": "[*words(index)]"}),
        (
            "changes rows.teacher",
            {
                "read": "self.teacher",
                "bottom": in_training("rows.teacher = ema; ema.update_parameters(net)"),
            },
        ),
        (
            "after an error",
            {"bottom": "def run():\n try: iter(loader)\n except TypeError: loader.num_workers = 0"},
        ),
        (
            "after an error",
            {
                "top": "def report(rows): pass",
                "bottom": "try: Process(report).start()\nexcept TypeError: report(rows)",
            },
        ),
        (
            "after an error",
            {
                "top": "def score(batches): return sum(batches)",
                "bottom": "def run():\n fast = DataLoader(rows)\n try: score(fast)\n"
                " except TypeError: score(rows)",
            },
        ),
        (
            "sets getcontext().rounding",
            {
                "top": "from decimal import getcontext",
                "bottom": GUARD + "getcontext().rounding = UP",
            },
        ),
        (
            "calls add_type",
            {
                "top": "from mimetypes import add_type, guess_type",
                "read": "guess_type(index)",
                "bottom": GUARD + "add_type('image/x-scan', '.scan')",
            },
        ),
        (
            "calls loader.add_implicit_resolver()",
            {
                "top": "import yaml",
                "read": "yaml.safe_load(index)",
                "bottom": in_training("loader = yaml.SafeLoader; loader.add_implicit_resolver(1)"),
            },
        ),
        (
            "is a copy and no view",
            {
                "top": "from torchvision.transforms import Normalize",
                "bottom": "def build(): Rows(np.load('x').T, Normalize(0, 1, inplace=True))",
            },
        ),
        (
            "what torch.zeros gives",
            {
                "read": "self.x[index]",
                "method": "@cached_property\n    def x(self): return torch.zeros(8)",
            },
        ),
        (
            "go on in another way",
            {"bottom": "def retry(run):\n try: return run(2)\n except TypeError: return run(0)"},
        ),
        (
            "misses logging.captureWarnings",
            {"bottom": in_training("logging.captureWarnings(True)")},
        ),
        ("flushes the files", {"read": "open('log', 'a').write(index)"}),
        (
            "will not find a NaN",
            {
                "method": "def __init__(self): self.sites = Counter(pd.read_csv('x').site)",
                "read": "self.sites[index]",
            },
        ),
        ("sets PL_GLOBAL_SEED", {"read": "os.getenv('PL_GLOBAL_SEED')"}),
        ("byte order", {"read": "self.x[index].byteswap()"}),
        (
            "may change WEIGHTS",
            {
                "top": "WEIGHTS = [1, 1]",
                "read": "WEIGHTS[index]",
                "bottom": "def reweight(WEIGHTS=WEIGHTS): WEIGHTS[0] = 2",
            },
        ),
        (
            "sets GAIN",
            {
                "top": "GAIN = 1",
                "read": "self.table.eval('a * @GAIN')",
                "bottom": GUARD + "GAIN = 2",
            },
        ),
        (
            "what Mixed puts",
            {"bottom": "class Mixed(list):\n def __iter__(self): ...\ndef f(): Rows(Mixed())"},
        ),
        ("may use pickle.dumps", {"top": "import pickle", "read": "pickle.dumps(self.config)"}),
        ("calls torch.autocast()", {"bottom": in_training("rows.amp = torch.autocast('cpu')")}),
        (
            "sets attributes of sys.modules[__name__]",
            {
                "top": "GAIN = 1",
                "read": "GAIN",
                "bottom": in_training("module = sys.modules[__name__]; setattr(module, key, 2)"),
            },
        ),
        ("sets its globals", {"bottom": in_training("names = globals(); names[key] = 2")}),
        (
            "may change CFG",
            {
                "top": "BASE = {'aug': {'gain': 1}}\nCFG = {k: v for k, v in BASE.items()}",
                "read": "CFG['aug']['gain']",
                "bottom": in_training("CFG['aug']['gain'] = 2"),
            },
        ),
        ("what torch.zeros gives", {"bottom": in_training("{'collate_fn': Mean(torch.zeros(1))}")}),
        ("what torch.ones gives", {"bottom": in_training("k['collate_fn'] = Mean(torch.ones(1))")}),
        (
            "mp.Process spawns will start too",
            {"bottom": f"{GUARD}rows = Rows(); mp.Process(target=train, args=(rows,))"},
        ),
        (
            "sets ImageFile",
            {"top": "from PIL import ImageFile", "bottom": in_training("setattr(ImageFile, a, 1)")},
        ),
        (
            "use_deterministic_algorithms",
            {
                "read": "torch.empty(4)",
                "bottom": in_training("torch.use_deterministic_algorithms(1)"),
            },
        ),
        (
            "sets cfg.gain",
            {
                "top": "class CFG:\n gain = 1\n def all(cls): return dict(vars(cls))",
                "read": "self.cfg.all()",
                "bottom": in_training("cfg = CFG; cfg.gain = 2"),
            },
        ),
        (
            "sets other.FOLDER",
            {
                "top": "import other",
                "read": "'{0.FOLDER}'.format(other)",
                "bottom": in_training("other.FOLDER = 'b'"),
            },
        ),
        (
            "may change AUG",
            {
                "top": "AUG = {'gain': 1}",
                "read": "AUG['gain']",
                "bottom": in_training("aug = options.get('aug', AUG); aug['gain'] = 2"),
            },
        ),
    ],
)
def test_ordinary_code_that_spawn_would_change(expected, code, warning_for):
    assert expected in warning_for(**code)


@pytest.mark.parametrize("maker", ["type(self)", "self.__class__", "dataclasses.replace"])
def test_constructor_runs_in_a_worker_that_does_not_name_its_class(maker, warning_for):
    top = (
        "import dataclasses\nSIZE = 1\n@dataclass\nclass Box:\n"
        f" def __post_init__(self): self.size = SIZE\n def scaled(self): return {maker}(self)"
    )
    assert "sets SIZE" in warning_for(top, "self.box.scaled()", bottom=f"{GUARD}SIZE = 2")


def test_attribute_may_be_named_after_the_view_that_it_holds(warning_for):
    method = "def __init__(self): self.keys = dict(a=1).keys()"
    assert warning_for(read="len(self.keys)", method=method) == ""


def test_removing_from_a_list_changes_no_file(warning_for):
    assert warning_for(top="NAMES = ['background', 'cat']\nNAMES.remove('background')") == ""


def test_error_that_is_only_reported_is_no_fallback(warning_for):
    training = "def run():\n try: sum(DataLoader(rows))\n except Exception: traceback.print_exc()"
    assert warning_for(bottom=training) == ""


def test_module_that_hides_one_of_pythons_matters_unless_torch_is_imported(warning_for):
    Path("select.py").touch()
    assert "your select.py" in warning_for()
    assert warning_for(top="import torch") == ""


def test_current_folder_is_searched_for_a_file_outside_it(tmp_path, monkeypatch):
    for folder in ("lib", "experiment"):
        (tmp_path / folder).mkdir()
    (file := tmp_path / "lib" / "corpora.py").write_text("class Rows: pass")
    monkeypatch.chdir(tmp_path / "experiment")
    Path("train.py").write_text("import corpora, inspect\ndef f(): inspect.getmembers(corpora)")
    warning = what_sending_may_change(SourceFile(file, file.read_bytes()), Project(), ())
    assert "may list what corpora.py defines" in warning
