"""A repair is safe only if all that a dataset may hold is made by code that gives plain data."""

import textwrap
from pathlib import Path

import pytest

from loaderdoctor.model.code import Place
from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.runs import Run
from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from tests.quick.sample_programs import with_usual_imports

PROGRAM = """
from torch.utils.data import DataLoader, Dataset

class Rows(Dataset):
    def __init__(self, given=None, unread=None):
        self.held = given
        self.unread = unread
{init}

    def __getitem__(self, index):
        return {read}

{top}

def main(option):
{main}
"""


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(main="pass", init="", top="", read="self.held.value[index]"):
        init, main = textwrap.indent(init, " " * 8), textwrap.indent(main, " " * 4)
        text = with_usual_imports(PROGRAM.format(main=main, init=init, top=top, read=read))
        Path("data.py").write_text(text)
        source = SourceFile(tmp_path / "data.py", text.encode())
        return what_sending_may_change(source, Project(), ())

    return run


ROUTES = [
    {"main": "Rows(MADE)"},
    {"main": "Rows(given=MADE if option else None)"},
    {"main": "Rows(*[MADE])"},
    {"main": "Rows(**dict(given=MADE))"},
    {"main": "first, second = 1, MADE\nRows(second)"},
    {"main": "for one in [MADE]: Rows(one)"},
    {"main": "with MADE as one: Rows(one)"},
    {"main": "kept = []\nkept.append(MADE)\nRows(kept)"},
    {"main": "kept = {}\nkept.setdefault(0, []).append(MADE)\nRows(kept)"},
    {"main": "kept = {}\nkept[0] = MADE\nRows(kept)"},
    {"main": "option.value = MADE\nRows(option)"},
    {"main": "setattr(option, 'value', MADE)\nRows(option)"},
    {"main": "Rows(Namespace(value=MADE))"},
    {"main": "kept = []\nfill(kept)\nRows(kept)", "top": "def fill(into): into.append(MADE)"},
    {"main": "Rows(make())", "top": "def make(): return MADE"},
    {"main": "Rows(list(map(make, option)))", "top": "def make(path): return MADE"},
    {"main": "build(MADE)", "top": "def build(it): return Rows(it)"},
    {"top": "def build(it=MADE): return Rows(it)"},
    {"main": "spawn(rank, args=[MADE])", "top": "def rank(number, it): Rows(it)"},
    {"main": "Rows(Box(MADE))", "top": "class Box:\n def __init__(self, it): self.value = it"},
    {"main": "Rows(Box().size)", "top": "class Box:\n def __init__(s): s.size = MADE"},
    {"main": "Rows(Box().size)", "top": "class Box:\n @property\n def size(self): return MADE"},
    {"top": "class More(Rows):\n def __init__(self): super().__init__(MADE)"},
    {"top": "class More(Rows):\n def __init__(self): Rows.__init__(self, MADE)"},
    {"top": "class Data:\n def __init__(self): self.it = MADE\n def rows(self): Rows(self.it)"},
    {"init": "for number, record in enumerate(self.held): record['pixels'] = MADE"},
    {"init": "records = self.held\nrecords.append(MADE)"},
    {"init": "self.__dict__.update(held=MADE)"},
    {"init": "if given: self.held = MADE"},
    {"init": "self.raw = MADE\nself.held = self.raw[0]"},
    {"init": "setattr(self, 'held', MADE)"},
    {"main": "DataLoader(option, collate_fn=Labels(MADE))"},
    {"main": "DataLoader(Wrapper(Rows(), MADE))"},
]


@pytest.mark.parametrize("route", ROUTES)
def test_each_way_into_the_dataset_is_followed(route, verdict):
    def with_value(made):
        return verdict(**{part: code.replace("MADE", made) for part, code in route.items()})

    assert "may hold what torch.ones gives" in with_value("torch.ones(4)")
    assert with_value("np.ones(4)") == ""


@pytest.mark.parametrize(
    "code",
    [
        {"main": "Rows(unread=wandb.init())"},
        {"main": "option.run = wandb.init()\noption.run.log(torch.ones(1))\nRows(option)"},
        {"main": "Rows(Namespace(value=1, run=wandb.init()))"},
        {"main": "Rows(len(torch.ones(4)))"},
        {"main": "Rows(scale)", "top": "def scale(row): return torch.tensor(row)"},
        {"main": "rows = Rows()\nfor batch in DataLoader(rows): nn.Linear(1, 1)(batch)"},
        {"main": "Rows(np.ones(4)[:2])"},
    ],
)
def test_what_does_not_reach_workers_is_left_alone(code, verdict):
    assert verdict(**code) == ""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        ("what torch.nn.Linear gives", {"main": "net = nn.Linear(1, 1)\nRows(net.weight)"}),
        ("what scipy.stats.norm gives", {"main": "Rows(stats.norm())"}),
        ("what logging.getLogger gives", {"main": "Rows(getLogger())"}),
        ("what numpy.memmap gives", {"main": "Rows(np.memmap(option))"}),
        ("what PIL.Image.open gives", {"main": "Rows(Image.open(option))"}),
        ("what given gives", {"init": "self.held = [given(row) for row in unread]"}),
        ("what option.encode gives", {"main": "Rows(option.encode(return_tensors='pt'))"}),
        ("may hold samples", {"init": "self.held = [self[row] for row in given]"}),
        ("may hold samples", {"main": "inner = Rows()\nRows([one for one in inner])"}),
        (
            "what Options puts into its pickle",
            {"main": "Rows(Options())", "top": "class Options:\n def __init__(s): s.__dict__ = s"},
        ),
        (
            "what types.MethodType gives",
            {"top": "import types", "init": "self.held = types.MethodType(given, self)"},
        ),
        (
            "whole[2:] is a copy",
            {"main": "whole = np.ones(4)\nRows([whole, whole[2:]])", "read": "self.held.fill(0)"},
        ),
    ],
)
def test_what_spawn_may_share_or_copy_untruly(expected, code, verdict):
    assert expected in verdict(**code)


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "may use accelerate.PartialState",
            {"top": "from accelerate import *", "read": "PartialState()"},
        ),
        ("may use os.getppid", {"top": "from os import getppid as parent", "read": "parent()"}),
        ("may use torch.get_num_threads", {"read": "torch.get_num_threads()"}),
        ("calls atexit.register", {"top": "import atexit\n@atexit.register\ndef clean(): pass"}),
        ("calls gc.disable", {"top": "import gc\ngc.disable()"}),
        ("", {"top": "import wandb", "read": "[wandb for wandb in index]"}),
        ("", {"read": "torch.from_numpy(np.flip(cv2.imread(index)))"}),
    ],
)
def test_only_known_functions_pass_in_a_worker_and_at_import(expected, code, verdict):
    warning = verdict(**code)
    assert expected in warning if expected else warning == ""


MODEL = """
class Net(nn.Module):
    def __init__(self): self.layer = nn.Linear(1, 1)
    def forward(self, x): x += torch.is_autocast_enabled()
"""


def test_model_is_no_code_of_workers_and_no_dataset_may_hold_one(verdict):
    assert verdict(top=MODEL, main="Net()") == ""
    assert "what torch.nn.Linear gives" in verdict(top=MODEL, main="Rows(Net())")


@pytest.mark.parametrize(
    ("expected", "seen"),
    [
        ("moves dataset.x to shared memory", {"tensor": Place("dataset.x", "Tensor")}),
        ("dataset.x is monai's", {"libraries_held": (("monai", "dataset.x"),)}),
        ("dataset.x is a copy", {"array_view": Place("dataset.x", "ndarray")}),
        ("members of self.x", {"attributes_with_sets": ("x",)}),
    ],
)
def test_what_the_check_saw_counts_whatever_the_source_shows(expected, seen, warning_for):
    runs = [Run("spawn", None, (RoundTrip((), (), 0, **seen),))]
    assert warning_for(read="shuffle(self.x)") == ""
    assert expected in warning_for(read="shuffle(self.x)", runs=runs)
