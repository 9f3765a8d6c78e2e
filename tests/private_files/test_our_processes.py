"""The supervisor, the session server and the watcher are outside the view, and run no user code."""

import enum
import pickle
import subprocess
import sys

import numpy as np
import pytest

from fixtures.file_operations import describe_tree
from loaderdoctor.process import plain_pickle
from tests.private_files.support import start
from tests.support import environment

LOGS_ON_IMPORT = """
import os
with open("imports.log", "a") as log:
    print(os.getpid(), file=log)

class Section(dict):
    pass

class Count(int):
    pass
"""
TRAIN = """
from torch.utils.data import DataLoader
from config import Count, Section

def build():
    off = Section()
    return DataLoader(range(64), 4, num_workers=Count(1), pin_memory=off, persistent_workers=off)

if __name__ == "__main__":
    list(build())
"""


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("config", ["check", "--", sys.executable, "train.py"]),
        ("config", ["bench", "--budget=1", "train:build"]),
        ("cuda", ["check", "train:build"]),  # torch tries to import a package of that name.
    ],
)
def test_module_that_writes_on_import_is_imported_only_in_the_view(module, words, project):
    (project / f"{module}.py").write_text(LOGS_ON_IMPORT)
    (project / "train.py").write_text(TRAIN.replace("config", module))
    before = describe_tree(project)
    tool = start(project, words[0], "--start-method=fork", *words[1:])
    output = tool.communicate(timeout=300)[0]
    assert (tool.returncode, describe_tree(project)) == (0, before), output


def check_leaves_alone(folder, *words, **variables):
    before = describe_tree(folder)
    done = subprocess.run(
        [sys.executable, "-B", *words],
        cwd=folder / "run",
        env=environment() | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Works under fork" in done.stdout, done.stdout + done.stderr
    assert describe_tree(folder) == before


@pytest.fixture
def run_folder(project):
    (run := project / "run").mkdir()
    (run / "train.py").write_text("def build():\n    return range(8)")
    return run


SPEC = "-m", "loaderdoctor", "check", "--start-method=fork", "train:build"


def test_module_on_the_search_path_is_imported_only_in_the_view(project, run_folder):
    (project / "cuda.py").write_text(LOGS_ON_IMPORT)
    check_leaves_alone(project, *SPEC, PYTHONPATH=f"{project}:{environment()['PYTHONPATH']}")


def test_torchs_own_log_is_written_only_in_the_view(project, run_folder):
    check_leaves_alone(project, *SPEC, TORCH_LOGS="recompiles", TORCH_LOGS_OUT="torch.log")


def test_python_call_runs_no_script_that_is_named_like_a_standard_module(project, run_folder):
    for name in ("resource", "shlex", "getopt", "colorsys"):
        (run_folder / f"{name}.py").write_text(LOGS_ON_IMPORT)
    call = "import loaderdoctor; print(loaderdoctor.check('train:build', start_methods='fork'))"
    check_leaves_alone(project, "-c", call)


def test_watcher_imports_no_module_of_the_job(project):
    (project / "config.py").write_text(LOGS_ON_IMPORT)
    (project / "train.py").write_text(TRAIN.replace("Count(1)", "Count(0)"))
    tool = start(project, "watch", "--", sys.executable, "train.py")
    output = tool.communicate(timeout=300)[0]
    assert tool.returncode == 0, output
    assert len((project / "imports.log").read_text().split()) == 1


class Split(str, enum.Enum):
    TRAIN = "train"


class Settings:
    pass


def test_foreign_objects_are_sent_as_plain_values():
    sent = [
        Split.TRAIN,
        np.int64(3),
        np.float32(0.5),
        np.False_,
        Settings(),
        {"kept": (1, range(2))},
    ]
    loaded = pickle.loads(plain_pickle.dumps(sent))
    assert loaded == ["train", 3, 0.5, False, "Settings", {"kept": (1, range(2))}]
    assert list(map(type, loaded)) == [str, int, float, bool, str, dict]
