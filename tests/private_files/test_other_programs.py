"""Shells, launchers and child Pythons are in the view too."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

import loaderdoctor
from loaderdoctor.private_files.children import without_isolation
from tests.private_files.support import (
    TRAINING,
    on_each_machine,
    probe,
    probe_script,
    run_with_mount,
    start,
)
from tests.support import COMMAND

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


@pytest.mark.parametrize("python", [sys.executable, "python3"])
def test_python_of_a_shell_that_overwrites_the_path_is_in_the_view(python, project):
    (project / "best.pt").write_text("kept")
    (project / "train.py").write_text(f'open("best.pt", "w")\n{TRAINING}')
    (project / "run.sh").write_text(f"export PYTHONPATH=$PWD; rm best.pt; {python} train.py")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    output = probe(project, "sh", "run.sh", lacks=["namespaces", "landlock"], PATH=path)
    assert "No problems found" in output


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


@pytest.mark.parametrize(
    "launch",
    [
        "subprocess.run(command, env={'PYTHONPATH': 'src'})",
        "os.environ['PYTHONPATH'] = 'src'; subprocess.run(command)",
        "os.execve(sys.executable, command, {})",
        "subprocess.run([sys.executable, '-uI', 'train.py'])",
        "subprocess.run([sys.executable, '-W', 'ignore', '-Xutf8', '-E', 'train.py'])",
        "subprocess.run(['nice', sys.executable, '-I', 'train.py'])",
    ],
)
def test_python_launcher_that_replaces_the_environment_is_followed(launch, project):
    (project / "train.py").write_text(f"open('best.pt', 'w')\n{TRAINING}")
    launcher = f"import os, subprocess, sys; command = [sys.executable, 'train.py']; {launch}"
    output = probe(project, sys.executable, "-c", launcher, lacks=["namespaces", "landlock"])
    assert "No problems found" in output


def test_python_that_a_shell_isolates_is_followed(project):
    (project / "train.py").write_text(f"open('best.pt', 'w')\n{TRAINING}")
    command = ("sh", "-c", '"$0" -I train.py', sys.executable)
    assert "No problems found" in probe(project, *command, lacks=["namespaces", "landlock"])


def test_other_python_that_ignores_the_environment_is_stopped(project, tmp_path):
    venv.create(tmp_path / "other")
    packages = os.path.dirname(find_spec("torch").submodule_search_locations[0])
    script = f"import sys, time; sys.path.append({packages!r}); import torch; time.sleep(200)"
    python = tmp_path / "other/bin/python"
    assert "-I or -E" in probe(project, "sh", "-c", '"$0" -I -c "$1"', python, script)


@pytest.mark.parametrize(
    "given, started",
    [
        ("-W ignore -X utf8 -S tool.py -I", "-W ignore -X utf8 -B tool.py -I"),
        ("-uWignore::ImportWarning -EX dev -I", "-uWignore::ImportWarning -BX dev -B"),
        ("-Im tool -E", "-Bm tool -E"),
        ("-mSomeTool -S", "-mSomeTool -S"),
    ],
)
def test_only_pythons_own_flags_for_isolation_are_dropped(given, started):
    assert without_isolation(["python", *given.split()]) == ["python", *started.split()]


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-E", "train.py"], ["bash", "-c", f"env -i {sys.executable} train.py"]],
)
def test_python_that_is_meant_to_run_in_a_clean_environment_is_in_the_view(command, project):
    (project / "best.pt").write_text("kept")
    (project / "train.py").write_text(f"open('best.pt', 'w')\n{TRAINING}")
    assert "No problems found" in probe(project, *command, lacks=["namespaces", "landlock"])


def test_native_child_with_a_copied_environment_has_a_temporary_folder(project):
    script = """
        import os, subprocess
        subprocess.run("mktemp", env=os.environ.copy(), check=True)
    """
    probe_script(project, script, lacks=["namespaces"])


@pytest.mark.parametrize(
    "line", ["PYTHONPATH=. python clean.py", "export PYTHONPATH=.; ../other/bin/python clean.py"]
)
def test_python_of_an_environment_that_a_shell_activates_is_in_the_view(line, project):
    venv.create(other := project.with_name("other"), symlinks=True)
    (project / "best.pt").write_text("kept")
    (project / "clean.py").write_text("import os, sys; os.remove('best.pt'); print(sys.prefix)")
    (project / "run.sh").write_text(f"set -eu; source ../other/bin/activate; {line}")
    output = probe(project, "bash", "run.sh", lacks=["namespaces", "landlock"])
    assert any(os.path.normpath(line) == str(other) for line in output.splitlines()), output


@on_each_machine
def test_helpers_and_sockets_of_a_script_are_in_the_view(lacks, project):
    (project / "prepare.py").write_text("open('labels.txt', 'a').write('+')")
    (project / "labels.txt").write_text("kept")
    script = """
        import os, shutil, subprocess, sys
        from multiprocessing.connection import Client, Listener
        os.system(f"PYTHONPATH=. {sys.executable} prepare.py")
        shutil.copytree(".", "runs/code", ignore=lambda *_: ["runs"])
        subprocess.run([sys.executable, "runs/code/prepare.py"], check=True)
        assert open("labels.txt").read() == "kept++"
        with Listener("metrics.sock"):
            Client("metrics.sock")
    """
    probe_script(project, script, lacks=lacks)


def test_rank_that_a_scheduler_started_is_ended(project, tmp_path):
    """As with srun, the command only asks a daemon to start the script, and waits."""
    (mailbox := tmp_path / "mailbox").mkdir()
    os.mkfifo(requests := mailbox / "requests")
    (project / "train.py").write_text(f"open('best.pt', 'w')\n{TRAINING}")
    ask = f"import os, time; print(dict(os.environ), file=open({str(requests)!r}, 'w'))"
    ask += "; time.sleep(200)"
    tool = start(
        project,
        *("check", "--start-method=fork", "--", sys.executable, "-c", ask),
        LOADERDOCTOR_WRITABLE=str(mailbox),
    )
    rank = subprocess.Popen(
        [sys.executable, "train.py"], cwd=project, env=eval(requests.read_text())
    )
    try:
        assert "No problems found" in tool.communicate(timeout=120)[0]
        rank.wait(10)
    finally:
        rank.kill()
    assert os.listdir(project) == ["train.py"]


def test_command_that_runs_elsewhere_is_refused():
    with pytest.raises(loaderdoctor.UsageError, match="inside the container"):
        loaderdoctor.check(loaderdoctor.Command("sudo", "docker", "run", "image", "train"))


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
def test_python_child_gets_its_arguments_as_they_were_given(lacks, project):
    script = """
        import pathlib, subprocess, sys
        pathlib.Path("prepare.py").write_text("import sys; assert sys.argv[1] == 'new.json'")
        pathlib.Path("new.json").write_text("{}")
        subprocess.run([sys.executable, "-u", "-W", "ignore", "prepare.py", "new.json"], check=True)
    """
    probe_script(project, script, lacks=lacks)


def test_native_code_leaves_no_socket(needs_landlock, project):
    script = """
        import _socket, pytest
        with pytest.raises(PermissionError):
            _socket.socket(_socket.AF_UNIX).bind("metrics.sock")
    """
    probe_script(project, script, lacks=["namespaces"])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_answers_in_a_new_run_folder(project):
    subprocess.run(["git", "init", "-q", project], check=True)
    script = """
        import os, subprocess
        top = os.getcwd()
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        answer = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], text=True)
        assert answer.strip() == top
    """
    probe_script(project, script, lacks=["namespaces"])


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
    output = probe(project, *command, lacks=["namespaces", "landlock"])
    assert "lr: 2" in output and "no such folder" in output


def test_launcher_that_moves_the_last_run_aside_does_not_enter_it(project):
    (project / "out").mkdir()
    (project / "out/train.log").write_text("kept")
    (project / "run.sh").write_text("mv out old; mkdir out; cd -P out; echo new > train.log; cat *")
    assert "new" in probe(project, "bash", "run.sh", lacks=["namespaces", "landlock"]).split()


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
    probe_script(project, script, lacks=["namespaces", "landlock"])


def test_network_mount_is_private_without_landlock(needs_overlay, project, tmp_path):
    """A ramfs stands for it, as that is no local file system either."""
    (results := tmp_path / "results").mkdir()
    tool = shlex.join([sys.executable, "-m", "fixtures.restricted", "landlock", *COMMAND])
    script = (
        f"echo kept > {results}/log; "
        f"{tool} check -- sh -c 'echo new > {results}/log; cat {results}/log'; cat {results}/log"
    )
    done = run_with_mount(f"mount -t ramfs none {results}", script, project)
    assert "new" in done.stderr.split() and done.stdout == "kept\n"


@on_each_machine
def test_code_that_a_script_writes_can_be_imported_and_run(lacks, project):
    (project / "settings.py").write_text("SIZE = 8")
    script = """
        import os, pathlib, settings, subprocess, sys
        pathlib.Path("labels.py").write_text("NAMES = ['cat']")
        import labels
        pathlib.Path("trial.py").write_text("import labels, settings; print(__file__)")
        printed = subprocess.check_output([sys.executable, "trial.py"], text=True)
        assert printed.strip() == os.path.abspath("trial.py")
    """
    probe_script(project, script, lacks=lacks)


def test_crash_may_write_no_core_file(project):
    resource = pytest.importorskip("resource")
    script = "import resource\nassert resource.getrlimit(resource.RLIMIT_CORE)[0] == 0"
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (limits[1], limits[1]))
    try:
        probe_script(project, script, lacks=("namespaces", "landlock"))
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)


@on_each_machine
@pytest.mark.parametrize("has_old_copy", [True, False])
def test_launcher_runs_the_copy_of_the_code_that_it_has_made(has_old_copy, lacks, project):
    (project / "train.py").write_text("print('the new code')")
    if has_old_copy:
        (project / "run").mkdir()
        (project / "run" / "train.py").write_text("print('the old code')")
    launcher = f"mkdir -p run && cp train.py run && {sys.executable} run/train.py"
    assert "the new code" in probe(project, "sh", "-c", launcher, lacks=lacks).splitlines()


def test_python_behind_another_program_gets_a_new_file_by_its_own_name(project):
    (project / "trial.py").write_text("import sys; print(sys.argv[1])")
    script = """
        import os, subprocess, sys
        open("settings.json", "w").close()
        command = ["nice", sys.executable, "trial.py", "settings.json"]
        given = subprocess.check_output(command, text=True).strip()
        assert given == os.path.abspath("settings.json")
    """
    probe_script(project, script, lacks=["namespaces"])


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
