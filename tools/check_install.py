"""Installs a built wheel, and then the git HEAD by URL, and uses each from outside the checkout.

To save a download of torch, the new environments borrow this one's dependencies.
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST = """
import loaderdoctor

def test_data(loaderdoctor_check):
    assert "site-packages" in loaderdoctor.__file__
    loaderdoctor_check(list(range(8)), start_methods="fork")
"""
TRAIN = 'import torch\nif __name__ == "__main__": list(torch.utils.data.DataLoader(range(8)))'
USES = (
    ("loaderdoctor", "check", "rows:rows", "--start-method=spawn", "--output-file=report.html"),
    ("loaderdoctor", "check", "--start-method=fork", "--", "{python}", "train.py"),
    ("loaderdoctor", "bench", "rows:rows", "--workers=0,1", "--budget=2"),
    ("loaderdoctor", "explain", "state is not a dictionary"),
    ("python", "-m", "pytest", "-q"),
)


def run(*words, cwd=None):
    subprocess.run(list(map(str, words)), cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def install_and_use(source, folder):
    venv.create(folder / "venv")
    scripts = folder / "venv" / "bin"
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    run(*pip, "install", "--no-deps", source)
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (project := folder / "project").mkdir()
    files = {"rows.py": "rows = list(range(999))", "test_data.py": TEST, "train.py": TRAIN}
    for name, text in files.items():
        (project / name).write_text(text)
    for program, *words in USES:
        run(
            scripts / program,
            *(word.format(python=scripts / "python") for word in words),
            cwd=project,
        )
    assert "Works under spawn" in (project / "report.html").read_text()
    print(f"ok: {source}")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", "--quiet", ROOT, folder / "clone")
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "clone")
        (wheel,) = folder.glob("*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert "loaderdoctor/py.typed" in names
        assert all(name.startswith(("loaderdoctor/", "loaderdoctor-")) for name in names)
        install_and_use(wheel, folder / "wheel")
        install_and_use(f"git+{ROOT.as_uri()}", folder / "git")


if __name__ == "__main__":
    main()
