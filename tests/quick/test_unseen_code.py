"""A repair is judged by the programs and the state that the check did not meet, too."""

import json
from pathlib import Path

import pytest

from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.runs import Run
from tests.quick.sample_programs import GUARD, in_training


def test_file_that_only_the_running_program_showed_is_searched_too(warning_for):
    Path("callbacks.py").write_text("def on_epoch(config): config.SCALE = 2")
    code = {"top": "SCALE = 1", "read": "SCALE"}
    assert warning_for(**code) == ""
    trip = RoundTrip((), (), 0, user_files=(str(Path("callbacks.py").absolute()),))
    assert "sets config.SCALE" in warning_for(**code, runs=[Run("spawn", None, (trip,))])


def test_script_that_reaches_the_dataset_through_another_file_is_searched(warning_for):
    Path("train.py").write_text("import other\ndef main(config): config.SCALE = 2")
    warning = warning_for(top="SCALE = 1", read="SCALE", other="import data")
    assert "sets config.SCALE" in warning


def test_file_that_a_program_may_import_by_name_is_searched(warning_for):
    Path("settings.py").write_text("GAIN = 1")
    Path("loud.py").write_text("import settings\nsettings.GAIN = 4")
    code = {"top": "import settings", "read": "settings.GAIN"}
    assert warning_for(**code) == ""
    assert "sets settings.GAIN" in warning_for(**code, bottom=in_training("import_module(name)"))


def test_module_that_one_file_hands_to_another_may_be_listed(warning_for):
    Path("names.py").write_text("def run_name(settings): return str(vars(settings))")
    assert warning_for(other="import data\nprint(data.Rows)") == ""
    assert "may list" in warning_for(other="import data, names\nnames.run_name(data)")
    assert "may list" in warning_for(other="names.run_name(import_module(chosen))")


def test_notebook_is_searched_as_a_caller(warning_for):
    cells = [["%%bash\n", "ls -l a b"], ["%matplotlib inline\n", "import data"], "data.SCALE = 10"]
    notebook = {"cells": [{"cell_type": "code", "source": source} for source in cells]}
    Path("explore.ipynb").write_text(json.dumps(notebook))
    Path("empty.ipynb").touch()
    assert "sets data.SCALE" in warning_for(top="SCALE = 1", read="SCALE")


@pytest.mark.parametrize(
    ("expected", "script"),
    [
        (
            "sets PAD",
            "def collate(rows): return PAD\n"
            "def main():\n global PAD; PAD = 1; DataLoader(data.Rows(), collate_fn=collate)",
        ),
        (
            "sets CFG.scale",
            "class CFG: scale = 1\nclass Scaled:\n def __getitem__(self, i): return CFG.scale\n"
            "def main(): CFG.scale = 2",
        ),
        ("calls shutil.rmtree", "shutil.rmtree('runs')\n" + GUARD + "main()"),
        ("copy of its generator", "from random import uniform\ndef main(): data.Rows(uniform)"),
        ("", "from random import uniform\ndef main(): data.Rows(uniform(0, 1))"),
    ],
)
def test_script_that_was_not_run_is_searched_like_one_that_was(expected, script, warning_for):
    warning = warning_for(other=f"import data\n{script}")
    assert expected in warning and bool(warning) == bool(expected)


def test_script_that_takes_the_datasets_class_from_a_configuration_is_searched(warning_for):
    Path("settings.py").write_text("GAIN = 1")
    script = "import settings\ndef main(name): settings.GAIN = 4; import_module(name)"
    warning = warning_for("import settings", "settings.GAIN", other=f"{script}\n{GUARD}main()")
    assert "sets settings.GAIN" in warning


def test_top_level_of_a_packages_main_module_does_not_reach_workers(warning_for):
    script = f"import data, torch\ntorch.set_default_dtype(torch.float64)\n{GUARD}main()"
    assert warning_for(other=script) == ""
    Path("__main__.py").write_text(script)
    assert "calls torch.set_default_dtype" in warning_for()


CACHES = "def __init__(self, cache):\n        if cache: self.rows = torch.tensor(self.file[:])"


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        ("may hold what torch.tensor", {"read": "self.rows[index].div_(2)", "method": CACHES}),
        (
            "attributes of CFG",
            {
                "top": "class CFG: gain = 1",
                "read": "CFG.gain",
                "bottom": in_training("parser.parse_args(namespace=CFG)"),
            },
        ),
        (
            "in another order",
            {
                "read": "list(self.tags[index])",
                "method": "def __init__(self): self.tags = defaultdict(set)",
            },
        ),
        (
            "sets LENGTH",
            {
                "top": "class Example:\n def __init__(self): self.ids = LENGTH\n"
                "class Labelled(Example):\n def __init__(self): super().__init__()",
                "read": "Labelled()",
                "bottom": in_training("global LENGTH; LENGTH = 4"),
            },
        ),
        (
            "may change TRAIN",
            {
                "top": "import other",
                "other": "TRAIN = {'gain': 1}",
                "read": "getattr(other, self.split)",
                "bottom": GUARD + "other.TRAIN['gain'] = 3",
            },
        ),
        (
            "sets cfg",
            {"top": "import base as cfg", "read": "cfg.GAIN", "bottom": GUARD + "import b as cfg"},
        ),
        (
            "in another order",
            {
                "read": "[name == index for name in self.classes]",
                "method": "def __init__(self, classes): self.classes = classes",
                "bottom": in_training("names = set(everything) - left_out; Rows(names)"),
            },
        ),
        ("in another order", {"read": "max(set(self.votes), key=self.votes.count)"}),
        ("", {"read": "len(set(self.votes)), sorted(set(self.votes)), index in {'a', 'b'}"}),
        (
            "variables of .env",
            {
                "top": "SCALE = os.getenv('A')",
                "read": "SCALE",
                "other": f"import data\nload_dotenv()\n{GUARD}main()",
            },
        ),
        ("", {"top": "load_dotenv()\nSCALE = os.getenv('A')", "read": "SCALE"}),
        ("may change files", {"top": "RUN = time.strftime('%H')\nos.makedirs(RUN)"}),
        ("", {"top": "RUN = Path('runs') / 'a'\nRUN.mkdir(exist_ok=True)"}),
        ("makes LABELS anew", {"top": "LABELS = os.path.isdir('pseudo')", "read": "LABELS"}),
        ("makes RUN anew", {"top": "RUN = secrets.token_hex(4)", "read": "RUN"}),
        ("", {"top": "MEAN = np.array([0.5]).reshape(1, 1)", "read": "index - MEAN"}),
        (
            "may change weight",
            {"top": "@lru_cache\ndef weight(i): return query(i)", "read": "weight(index)"},
        ),
        ("may change files", {"top": "np.savez_compressed('state')"}),
        ("sets PL_GLOBAL_SEED", {"top": "SEED = os.getenv('PL_GLOBAL_SEED')", "read": "SEED"}),
        (
            "sets GAIN",
            {
                "top": "GAIN = 1\ndef louder(x): return x * GAIN",
                "method": "def __init__(self, name): self.step = getattr(import_module(a), name)",
                "bottom": in_training("global GAIN; GAIN = 2"),
            },
        ),
        (
            "sets collate_map",
            {
                "top": "from torch import collate_map",
                "bottom": in_training("collate_map[list] = f"),
            },
        ),
        (
            "calls torch.autocast",
            {
                "top": "import torch",
                "bottom": in_training("with torch.autocast():\n     for _ in x: 0"),
            },
        ),
        (
            "sets data.GAIN",
            {
                "top": "GAIN = 1",
                "read": "GAIN",
                "bottom": in_training("import other"),
                "other": f"import data\ndata.GAIN = 2\n{GUARD}print(1)",
            },
        ),
        (
            "sets SCALE",
            {
                "top": "scale = os.getenv('SCALE')",
                "read": "scale",
                "other": f"import data\nos.environ.setdefault('SCALE', '2')\n{GUARD}main()",
            },
        ),
    ],
)
def test_state_that_the_check_did_not_meet(expected, code, warning_for):
    warning = warning_for(**code)
    assert expected in warning and bool(warning) == bool(expected)


def test_attribute_of_a_model_does_not_name_the_class_that_it_is_spelled_like(warning_for):
    models = """
import data
from options import table
class resnet(Module):
    def __init__(self): self.resnet = table("depth")
    def forward(self, x): return self.resnet(x)
def main(): table.parse_file("a"); resnet()
"""
    assert warning_for(other=models) == ""
    assert "table.parse_file" in warning_for(other=models.replace("self.resnet(x)", "resnet()"))


def test_device_that_is_chosen_at_import_is_the_same_in_a_worker(warning_for):
    top = 'import os, torch\nDEVICE = "cuda" if torch.cuda.is_available() else "cpu"'
    assert warning_for(top=top, read="DEVICE") == ""
    hiding = in_training('os.environ["CUDA_VISIBLE_DEVICES"] = ""')
    assert warning_for(top=top, read="DEVICE", bottom=hiding) != ""


def test_late_import_is_not_hidden_by_a_script_that_imports_the_same_at_its_top(warning_for):
    Path("precise.py").write_text("import torch\ntorch.set_default_dtype(torch.float64)")
    Path("gradcheck.py").write_text(f"import data, precise\n{GUARD}pass")
    assert warning_for() == ""
    assert "set_default_dtype" in warning_for(other=f"import data\n{GUARD}import precise")
