"""A shell launcher and its file commands are in the view too."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.private_files.support import (
    TRAINING,
    WITHOUT_KERNEL_HELP,
    on_each_machine,
    probe,
    probe_script,
)

LAUNCHER = 'set -e; rm -r out; mkdir -p out/logs; "$0" -c "$1" > out/logs/train.log'


def test_shell_launcher_has_the_same_view(needs_overlay, project):
    (project / "out").mkdir()
    (project / "out/best.pt").write_text("kept")
    script = f"import os; assert os.listdir('out') == ['logs']\n{TRAINING}"
    assert "No problems found" in probe(project, "sh", "-c", LAUNCHER, sys.executable, script)


def test_common_commands_of_a_launcher_work_without_an_overlay(needs_landlock, project):
    (project / "out").mkdir()
    (project / "out/best.pt").write_text("kept")
    launcher = (
        "set -e; mv out old; mkdir -p out/logs; cp -r old out; rm -rf old; touch out/begun; "
        'echo x | tee -a out/logs/a; "$0" -c "$1"'
    )
    script = "import glob; print(sorted(glob.glob('*/*/*') + glob.glob('*/b*')))"
    output = probe(project, "sh", "-c", launcher, sys.executable, script, lacks=["namespaces"])
    assert "['out/begun', 'out/logs/a', 'out/old/best.pt']" in output


def test_shell_leaves_staged_files_in_shared_memory(needs_overlay, project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (staged := Path(f"{folder}.bin")).write_text("kept")
        (project / "new.bin").write_text("new")
        try:
            probe(project, "sh", "-c", f"cp new.bin {staged}; rm {staged}")
            assert staged.read_text() == "kept"
        finally:
            staged.unlink()


@on_each_machine
def test_shell_commands_with_options_whole_paths_and_another_path(lacks, project):
    for name in "abcdefg":
        (project / name).write_text(name)
    mode = (project / "g").stat().st_mode
    (project / "run.sh").write_text(
        "rm --force a; mv -T b moved; /bin/rm c; cp --backup=none g moved; "
        'chmod -R o+rwX .; /bin/chmod g+w g; "$@"'
    )
    script = """
import os, subprocess
os.system("/bin/rm -f d")
os.environ["PATH"] = "/usr/bin:" + os.environ["PATH"]
os.system("rm e")
subprocess.run(["rm", "f"])
print(sorted(os.listdir()), os.stat("g").st_mode & 7)
"""
    output = probe(project, "bash", "run.sh", sys.executable, "-c", script, lacks=lacks)
    assert "['g', 'moved', 'run.sh'] 6" in output and (project / "g").stat().st_mode == mode


def test_shell_is_refused_where_it_cannot_have_the_view(needs_landlock, project):
    (project / "log").write_text("kept")
    output = probe(project, "sh", "-c", "echo lost > log", lacks=["namespaces"])
    assert "LOADERDOCTOR_WRITABLE" in output


@on_each_machine
def test_launcher_that_clears_the_temporary_folder_stays_in_the_view(lacks, project):
    (project / "best.pt").write_text("kept")
    clearing = 'cp -r ../tmp/* .; rm -rf ../tmp/*; mv ../tmp/* .; rm -r ../tmp; rm best.pt; "$@"'
    script = f"import shutil; shutil.rmtree('../tmp'); open('new', 'w')\n{TRAINING}"
    output = probe(project, "sh", "-ec", clearing, "sh", sys.executable, "-c", script, lacks=lacks)
    assert "No problems found" in output


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")
@on_each_machine
def test_launcher_changes_no_owner(lacks, project):
    (best := project / "best.pt").write_text("kept")
    launcher = "chgrp -R 1234 .; /bin/chown 1234 best.pt; echo reached the end"
    output = probe(project, "bash", "-ec", launcher, lacks=lacks)
    assert "reached the end" in output.splitlines()
    assert 1234 not in (best.stat().st_uid, best.stat().st_gid)


@on_each_machine
def test_mode_that_looks_like_an_option_is_private(lacks, project):
    (data := project / "data").touch()
    mode = data.stat().st_mode
    script = "import os; print('writable:', os.stat('data').st_mode & 0o222)"
    launcher = 'chmod -R -w data; "$@"'
    output = probe(project, "sh", "-c", launcher, "sh", sys.executable, "-c", script, lacks=lacks)
    assert "writable: 0" in output.splitlines() and data.stat().st_mode == mode


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
@on_each_machine
def test_lock_of_a_launcher_is_not_that_of_a_real_job(lacks, project):
    with open(project / "gpu.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        command = ("flock", "-w", "1", "gpu.lock", sys.executable, "-c", "print('has the lock')")
        assert "has the lock" in probe(project, *command, lacks=lacks).splitlines()


@on_each_machine
def test_install_changes_no_mode(lacks, project):
    (project / "runs").mkdir(0o755)
    (project / "run.sh").write_text('install -d -m 775 runs; install -Dm 600 run.sh runs/a/b; "$@"')
    script = "import os; print(oct(os.stat('runs/a/b').st_mode))"
    assert "0o100600" in probe(project, "bash", "run.sh", sys.executable, "-c", script, lacks=lacks)


@pytest.mark.parametrize("enter", ["cd", "pushd"])
def test_launcher_enters_the_run_folder_that_it_has_made(enter, project):
    (project / "config.yaml").write_text("lr: 1")
    (project / "run.sh").write_text(
        f"ROOT=$PWD; mkdir -p runs/new; {enter} runs/new\n"
        f'{enter} missing || echo "no such folder"\n'
        'sed s/1/2/ "$ROOT/config.yaml" > config.yaml; "$@"'
    )
    command = "bash", "run.sh", sys.executable, "-c", "print(open('config.yaml').read())"
    output = probe(project, *command, lacks=WITHOUT_KERNEL_HELP)
    assert "lr: 2" in output and "no such folder" in output


def test_launcher_that_moves_the_last_run_aside_does_not_enter_it(project):
    (project / "out").mkdir()
    (project / "out/train.log").write_text("kept")
    (project / "run.sh").write_text("mv out old; mkdir out; cd -P out; echo new > train.log; cat *")
    assert "new" in probe(project, "bash", "run.sh", lacks=WITHOUT_KERNEL_HELP).split()


def test_bash_with_a_new_environment_is_in_the_view(project):
    for name in ("a.pt", "b.pt", "c.pt"):
        (project / name).write_text("kept")
    (project / "start.sh").write_text("export GREETING=hello")
    (project / "clean.sh").write_text(
        "set -e; test $GREETING = hello; PATH=/usr/bin:/bin; rm a.pt\n"
        "find . -name b.pt -exec /bin/rm {} +; echo c.pt | xargs /bin/rm"
    )
    script = """
        import glob, subprocess
        subprocess.run(["bash", "clean.sh"], env={"BASH_ENV": "start.sh"}, check=True)
        assert not glob.glob("*.pt")
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


@on_each_machine
@pytest.mark.parametrize("has_old_copy", [True, False])
def test_launcher_runs_the_copy_of_the_code_that_it_has_made(has_old_copy, lacks, project):
    (project / "train.py").write_text("print('the new code')")
    if has_old_copy:
        (project / "run").mkdir()
        (project / "run" / "train.py").write_text("print('the old code')")
    launcher = f"mkdir -p run && cp train.py run && {sys.executable} run/train.py"
    assert "the new code" in probe(project, "sh", "-c", launcher, lacks=lacks).splitlines()


@on_each_machine
def test_shell_makes_links_in_the_view(lacks, project):
    (project / "last.pt").write_text("weights")
    (project / "runs").mkdir()
    (project / "latest").symlink_to("runs")
    script = """
        import os, subprocess
        links = "ln last.pt a; cp -l last.pt b; ln -sr last.pt runs; ln -sfn last.pt latest"
        subprocess.run(["sh", "-ec", links], check=True)
        assert {open(name).read() for name in ("a", "b", "runs/last.pt", "latest")} == {"weights"}
        assert os.readlink("runs/last.pt") == "../last.pt"
    """
    probe_script(project, script, lacks=lacks)


def test_file_command_goes_on_after_one_file_has_failed(project):
    for name in ("a", "b", "scratch/data/a"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(name)
    (project / "data").symlink_to("scratch/data")
    script = """
        import os
        assert os.system("ln -sr a b data") != 0 and open("data/b").read() == "b"
        assert os.system("rm missing a") != 0 and not os.path.exists("a")
    """
    probe_script(project, script, lacks=["namespaces"])


@pytest.mark.parametrize("launcher", [["./prepare.sh"], ["sh", "prepare.sh"], None])
def test_python_that_sh_activates_and_gives_another_path_is_in_the_view(launcher, project):
    other = project.with_name("other")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", other], check=True)
    (project / "split.json").touch()
    (project / "prepare.sh").write_text(
        f"#!/bin/sh\n. {other}/bin/activate\nexport PYTHONPATH=$PWD\n"
        'python -c \'import os; os.remove("split.json"); print("removed")\''
    )
    (project / "prepare.sh").chmod(0o755)
    from_python = [sys.executable, "-c", "import subprocess; subprocess.run(['./prepare.sh'])"]
    output = probe(project, *launcher or from_python, lacks=WITHOUT_KERNEL_HELP)
    assert "removed" in output.splitlines()


def test_bash_empties_no_log_without_the_kernel(project):
    (project / "train.log").write_text("the last run")
    launcher = "mv train.log train.log.1; echo new > train.log"
    output = " ".join(probe(project, "bash", "-c", launcher, lacks=WITHOUT_KERNEL_HELP).split())
    assert "one by a shell or by native code was refused" in output


def test_copy_keeps_its_parents_without_an_overlay(project):
    (project / "configs").mkdir()
    (project / "configs" / "base.yaml").write_text("rate: 1")
    script = """
        import os
        assert not os.system("mkdir --parents run/code && cp --parents configs/* run/code")
        assert open("run/code/configs/base.yaml").read() == "rate: 1"
    """
    probe_script(project, script, lacks=["namespaces"])
