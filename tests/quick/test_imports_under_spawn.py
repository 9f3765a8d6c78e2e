"""A spawned worker imports some of the user's files again, and never imports the others."""

from pathlib import Path

import pytest

from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from tests.quick.sample_programs import DATA, GUARD

SETTING = "from PIL import ImageFile\nImageFile.LOAD_TRUNCATED_IMAGES = True"


@pytest.mark.parametrize(
    ("script", "is_late"),
    [
        ("import utils", False),
        ("import engine", False),
        ("def main(): import engine", True),
        ("from torch.utils.data import DataLoader\ndef main(): import utils", True),
        ("if TYPE_CHECKING: import utils\ndef main(): import utils", True),
    ],
)
def test_setting_is_lost_unless_top_levels_lead_to_its_file(script, is_late, warning_for):
    Path("utils.py").write_text(SETTING)
    Path("engine.py").write_text("import utils")
    warning = warning_for(other=f"import data\n{script}\n{GUARD}main()")
    assert "sets ImageFile.LOAD_TRUNCATED_IMAGES" in warning if is_late else warning == ""


def test_file_that_the_repaired_one_imports_is_never_late(warning_for):
    Path("utils.py").write_text(SETTING)
    assert warning_for(top="import utils", other=f"{GUARD}import data, utils") == ""


@pytest.mark.parametrize(
    "top",
    [
        "def make():\n folder = Path(str(time.time()))\n folder.mkdir()\nRUN = make()",
        "parser = ArgumentParser()\nparser.add_argument('--out', default=time.strftime('%s'))\n"
        "args = parser.parse_args()\nos.makedirs(args.out)",
        "os.makedirs('runs/first')\ndef main(): os.chdir('runs/first')",
        "def ensure(path): os.makedirs(path)\nensure(str(time.time()))",
        "def new(): return open('log', 'w')\nclass Config: log = field(default_factory=new)",
    ],
)
def test_top_level_changes_other_files_in_each_worker(top, warning_for):
    assert "their top level may change files" in warning_for(top=top)


def test_star_import_under_the_guard_may_replace_any_global(warning_for):
    assert "sets GAIN" in warning_for("GAIN = 1", "GAIN", bottom=f"{GUARD}from other import *")


DOUBLE = "import torch\ntorch.set_default_dtype(torch.float64)"


def test_file_that_is_named_like_a_library_does_not_hide_it(warning_for):
    Path("utils").mkdir()
    Path("utils/torch.py").write_text("def seed(): ...")
    top = "import torch\nfrom utils.torch import seed"
    assert warning_for(top) == ""
    assert "set_default_dtype" in warning_for(top, bottom=f"{GUARD}torch.set_default_dtype(kind)")
    assert "torch.distributed.get_rank" in warning_for(top, "torch.distributed.get_rank()")


def test_folder_that_is_named_like_a_library_does_not_hide_it(tmp_path, monkeypatch):
    (folder := tmp_path / "torch" / "audio").mkdir(parents=True)
    monkeypatch.chdir(folder)
    text = DATA.format(
        top="import torch", read="torch.distributed.get_rank()", method="", bottom=""
    )
    (file := folder / "data.py").write_text(text)
    assert "get_rank" in what_sending_may_change(SourceFile(file, text.encode()), Project(), ())


def test_any_module_may_be_the_one_that_is_imported_by_name(warning_for):
    Path("configs").mkdir()
    Path("configs/double.py").write_text(DOUBLE)
    assert warning_for() == ""
    assert "set_default_dtype" in warning_for(bottom=f"{GUARD}import_module(name)")


def test_script_that_names_the_dataset_only_in_its_settings_is_searched(warning_for):
    script = f"def main(name): import_module(name); torch.set_default_dtype(kind)\n{GUARD}main()"
    assert "set_default_dtype" in warning_for(other=script)


def test_unrelated_module_that_imports_by_name_is_not_searched(warning_for):
    assert (
        warning_for(other="def load(name): import_module(name); torch.set_default_dtype(a)") == ""
    )
