"""torch's compilers work without an overlay, and leave their folders as they were."""

import shutil
import subprocess
import sys

import pytest

from tests.private_files.support import WITHOUT_KERNEL_HELP, probe_script

pytestmark = pytest.mark.skipif(
    not (shutil.which("g++") and shutil.which("ninja")), reason="needs a compiler"
)
without_an_overlay = pytest.mark.parametrize("lacks", [("namespaces",), WITHOUT_KERNEL_HELP])

LOADING = """
import ctypes, os
from torch.utils.cpp_extension import load
os.makedirs("build", exist_ok=True)
built = load("gain", ["gain.cpp"], build_directory="build", is_python_module=False)
gain = ctypes.CDLL(os.path.abspath(built)).gain()
"""


@without_an_overlay
def test_extension_is_built_again_in_private(lacks, project):
    (project / "gain.cpp").write_text('extern "C" int gain() { return 1; }')
    subprocess.run([sys.executable, "-c", LOADING], cwd=project, check=True)
    (project / "gain.cpp").write_text('extern "C" int gain() { return 2; }')
    probe_script(project, f"{LOADING}assert gain == 2", lacks=lacks)


@without_an_overlay
def test_torch_compile_works_with_a_cache_in_the_project(lacks, project):
    script = """
        import os, torch
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("compiled")
        assert torch.compile(lambda x: (x - 1).cos())(torch.ones(4)).sum() == 4
    """
    probe_script(project, script, lacks=lacks)


def test_model_that_is_compiled_ahead_of_time_leaves_the_last_one(project):
    (project / "teacher.so").write_text("kept")
    script = """
        import os, torch, torch._export
        options = {"aot_inductor.output_path": os.path.abspath("teacher.so")}
        built = torch._export.aot_compile(torch.nn.ReLU(), (torch.ones(4),), options=options)
        assert os.path.getsize(built) > 1000
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)
