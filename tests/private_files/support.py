"""Probing a command on machines that lack an overlay or Landlock, and comparing its folder."""

import subprocess
import sys
import textwrap

import pytest

from fixtures.file_operations import describe_tree
from fixtures.restricted import forbid
from tests.support import COMMAND, environment, interruptible

WITHOUT_KERNEL_HELP = ("namespaces", "landlock", "seccomp")
"""Only Python's redirection is left, as on macOS and Windows."""
WITHOUT_PRIVILEGES = ("unshare", "--user", "--map-user=1", "--map-group=1")
MACHINES = {
    "as it is": (),
    "no namespaces": ("namespaces",),
    "no namespaces or Landlock": ("namespaces", "landlock"),
    "no help from the kernel": WITHOUT_KERNEL_HELP,
}


on_each_machine = pytest.mark.parametrize("lacks", MACHINES.values(), ids=MACHINES)


TRAINING = """
from torch.utils.data import DataLoader
for batch in DataLoader(range(8), 4):
    pass
"""


def start(folder, *words, lacks=(), **variables):
    def prepare():
        interruptible()
        forbid(*lacks)

    (temporary := folder.with_name("tmp")).mkdir(exist_ok=True)
    return subprocess.Popen(
        [*COMMAND, *map(str, words)],
        cwd=folder,
        env=environment(TMPDIR=str(temporary), **variables),
        preexec_fn=prepare,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def probe(folder, *command, **settings):
    """What a check of the command prints. The folder must be as it was afterwards."""
    before = describe_tree(folder)
    tool = start(folder, "check", "--start-method=fork", "--", *command, **settings)
    output = tool.communicate(timeout=300)[0]
    assert describe_tree(folder) == before, output
    assert list(folder.with_name("tmp").iterdir()) == []
    return output


def probe_script(folder, source, **settings):
    """For a script that asserts what it sees. It need not have a loader."""
    (folder / "train.py").write_text(textwrap.dedent(source) + "\nprint('reached the end')")
    output = probe(folder, sys.executable, "train.py", **settings)
    assert "reached the end" in output.splitlines(), output


def run_with_mount(mount, script, folder):
    """Run shell code in a mount namespace of its own, after the command `mount`."""
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", f"{mount} && echo mounted >&2 && {{ {script}; }}"],
        cwd=folder,
        env=environment(),
        capture_output=True,
        text=True,
    )
    if not done.stderr.startswith("mounted"):
        pytest.skip("needs the right to mount")
    return done


def run_as_main(project, source):
    """What a script that calls the API prints, on one line."""
    (project / "main.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "main.py"], cwd=project, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())
