"""A repair is unsafe where options or programs that the check did not run would then differ."""

import json
from pathlib import Path

import pytest

from loaderdoctor.repairing import nearby_files
from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile
from tests.quick.sample_programs import GUARD, in_training

CACHED_MASK = "@lru_cache\ndef mask(size): return np.ones(size)"


def keeping(value, parameters=""):
    return f"def __init__(self, {parameters}): self.kept = {value}"


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "misses sys.stdout",
            {
                "method": keeping("log", "log=print"),
                "read": "self.kept(index)",
                "bottom": in_training("sys.stdout = Tee()"),
            },
        ),
        ("`hash`", {"method": keeping("key", "key=hash"), "read": "self.kept(index)"}),
        (
            "sets GAMMA",
            {
                "top": "class Steps:\n def gamma(self, x): return x ** GAMMA",
                "method": keeping("getattr(Steps(), name)", "name"),
                "read": "self.kept(index)",
                "bottom": "GAMMA = 1\n" + GUARD + "GAMMA = 2",
            },
        ),
        (
            "what transform gives",
            {
                "method": keeping("list(map(transform, rows))", "transform, rows"),
                "read": "self.kept[index]",
            },
        ),
        (
            "NaN",
            {
                "read": "self.ids.get(self.names[index], 0)",
                "bottom": GUARD + "Rows(pd.read_csv(path).reset_index())",
            },
        ),
        ("NaN", {"read": "len(set(self.kept[index]))", "method": keeping("pd.read_csv('a')")}),
        (
            "attributes of data",
            {
                "top": "GAIN = 1",
                "read": "GAIN",
                "other": "import data\ndef main(key): known = vars(data); known[key] = 2",
            },
        ),
        ("__mp_main__", {"top": "IS_SCRIPT = __name__ == '__main__'", "read": "IS_SCRIPT"}),
        ("__mp_main__", {"read": "self.transform.__module__"}),
        (
            "NaN",
            {"read": "self.kept[index] == self.kept[0]", "method": keeping("pd.read_csv('a')")},
        ),
        ("'TZ'", {"top": "os.environ.setdefault('TZ', 'UTC')"}),
        ("'TZ'", {"top": "os.environ.update(TZ='UTC')"}),
        (
            "makes scale anew",
            {
                "top": "if os.path.exists('a'):\n def scale(x): 2\nelse:\n def scale(x): 1",
                "read": "scale(index)",
            },
        ),
        (
            "mp.Process spawns",
            {
                "top": "class Job:\n def run(self): ...",
                "bottom": GUARD + "job = Job(); mp.Process(target=job.run)",
            },
        ),
        ("Trainer spawns", {"bottom": "def main(args): Trainer(strategy=args.strategy)"}),
        (
            "sets GAIN",
            {
                "top": "GAIN = 1\nclass Shard(Dataset):\n def __init__(self): self.gain = GAIN",
                "method": keeping("kind", "kind=Shard"),
                "read": "self.kept()",
                "bottom": GUARD + "GAIN = 2",
            },
        ),
        (
            "what Labels puts",
            {
                "top": "class Labels(OrderedDict):\n def __init__(self): self.update(cat=0)",
                "method": keeping("Labels()"),
                "read": "self.kept",
            },
        ),
        ("may change mask", {"top": CACHED_MASK, "read": "mask(4)"}),
        (
            "what Volume puts",
            {
                "top": "class Volume(np.ndarray): pass",
                "method": keeping("np.load('a').view(Volume)"),
                "read": "self.kept[index]",
            },
        ),
    ],
)
def test_code_that_would_differ(expected, code, warning_for):
    assert expected in warning_for(**code)


@pytest.mark.parametrize(
    "code",
    [
        {"top": "log = getLogger(__name__)"},
        {"top": "@lru_cache\ndef words(): return re.compile('a')", "read": "words()"},
        {"read": "self.kept[index].get('size')", "method": keeping("pd.read_csv('a')")},
        {"read": "self.kept", "method": keeping("list(map(int, rows))", "rows")},
        {"top": "GAIN = 1", "read": "GAIN", "bottom": "def f(args): wandb.init(config=vars(args))"},
    ],
)
def test_code_that_would_not(code, warning_for):
    assert warning_for(**code) == ""


@pytest.mark.parametrize("line", ["files = !ls *.h5", "data.Rows?"])
def test_cell_with_a_line_for_ipython_is_searched(line, warning_for):
    cell = {"cell_type": "code", "source": f"import data\n{line}\ndata.GAIN = 2"}
    Path("explore.ipynb").write_text(json.dumps({"cells": [cell]}))
    assert "sets data.GAIN" in warning_for(top="GAIN = 1", read="GAIN")


@pytest.mark.parametrize(("folder", "marker"), [("src", "README.md"), ("code", "pyproject.toml")])
def test_program_above_the_current_folder_is_searched(folder, marker, tmp_path, monkeypatch):
    (tmp_path / marker).touch()
    (tmp_path / "evaluate.py").write_text("import data\ndef main(): data.GAIN = 2")
    (path := tmp_path / folder / "data.py").parent.mkdir()
    path.write_text("GAIN = 1\nclass Rows:\n def __getitem__(self, index): return GAIN")
    monkeypatch.chdir(path.parent)
    source = SourceFile(path, path.read_bytes())
    assert "sets data.GAIN" in what_sending_may_change(source, Project(), ())


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("name", ["bin/train", "experiments/tuned/first/train.py"])
def test_program_is_found_beside_many_folders_of_data(name, warning_for):
    for number in range(400):
        Path(f"images/{number}").mkdir(parents=True)
    write(name, "#!/usr/bin/env python\nimport data\ndef main(): data.GAIN = 2")
    Path(name).chmod(0o755)
    assert "sets data.GAIN" in warning_for(top="GAIN = 1", read="GAIN")


def test_search_that_is_cut_short_declines(warning_for):
    for number in range(nearby_files.MOST_FOLDERS):
        Path(f"{number // 50}/{number}").mkdir(parents=True)
    assert "too many to search" in warning_for()


def test_module_on_a_changed_path_is_searched(warning_for):
    write("common/runtime.py", "import torch\ndef start(): torch.set_default_dtype(torch.double)")
    other = "import data, sys\nsys.path.append('common')\nfrom runtime import start"
    assert "set_default_dtype" in warning_for(other=other)


def test_file_that_is_named_like_tests_counts_if_a_program_imports_it(warning_for):
    write("test_engine.py", "import data\ndef test_net(): data.GAIN = 2")
    assert warning_for(top="GAIN = 1", read="GAIN") == ""
    assert "sets data.GAIN" in warning_for(top="GAIN = 1", read="GAIN", other="import test_engine")


def test_script_that_another_imports_still_imports_late(warning_for):
    write("precision.py", "import torch\ntorch.set_default_dtype(torch.double)")
    write("train.py", f"import data\n{GUARD}import precision")
    assert "set_default_dtype" in warning_for(other=f"import precision, train\n{GUARD}pass")
