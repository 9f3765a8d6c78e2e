"""torch's compilers work without an overlay, and leave their folders as they were."""

import shutil
import subprocess
import sys

import pytest

from tests.private_files.support import WITHOUT_KERNEL_HELP, probe_script

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which("g++") and shutil.which("ninja")), reason="needs a compiler"
    ),
    pytest.mark.parametrize("lacks", [("namespaces",), WITHOUT_KERNEL_HELP]),
]

LOADING = """
import ctypes, os
from torch.utils.cpp_extension import load
os.makedirs("build", exist_ok=True)
built = load("gain", ["gain.cpp"], build_directory="build", is_python_module=False)
gain = ctypes.CDLL(os.path.abspath(built)).gain()
"""


def test_extension_is_built_again_in_private(lacks, project):
    (project / "gain.cpp").write_text('extern "C" int gain() { return 1; }')
    subprocess.run([sys.executable, "-c", LOADING], cwd=project, check=True)
    (project / "gain.cpp").write_text('extern "C" int gain() { return 2; }')
    probe_script(project, f"{LOADING}assert gain == 2", lacks=lacks)


def test_torch_compile_works_with_a_cache_in_the_project(lacks, project):
    script = """
        import os, torch
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("compiled")
        assert torch.compile(lambda x: (x - 1).cos())(torch.ones(4)).sum() == 4
    """
    probe_script(project, script, lacks=lacks)
