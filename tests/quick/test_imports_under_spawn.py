"""A spawned worker imports some of the user's files again, and never imports the others."""

from pathlib import Path

import pytest

from tests.quick.sample_programs import GUARD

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
        "def ensure(path): os.makedirs(path)\nensure(str(time.time()))",
        "def new(): return open('log', 'w')\nclass Config: log = field(default_factory=new)",
    ],
)
def test_top_level_changes_files_through_a_function(top, warning_for):
    assert "their top level may change files" in warning_for(top=top)


def test_star_import_under_the_guard_may_replace_any_global(warning_for):
    assert "sets GAIN" in warning_for("GAIN = 1", "GAIN", bottom=f"{GUARD}from other import *")
