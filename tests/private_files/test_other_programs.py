"""Child Pythons and native programs are in the view too."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec

import pytest

import loaderdoctor
from loaderdoctor.private_files.command_lines import without_isolation
from tests.private_files.support import (
    TRAINING,
    WITHOUT_KERNEL_HELP,
    on_each_machine,
    probe,
    probe_script,
    run_with_mount,
    start,
)
from tests.support import COMMAND


@pytest.mark.parametrize("python", [sys.executable, "python3"])
def test_python_of_a_shell_that_overwrites_the_path_is_in_the_view(python, project):
    (project / "best.pt").write_text("kept")
    (project / "train.py").write_text(f'open("best.pt", "w")\n{TRAINING}')
    (project / "run.sh").write_text(f"export PYTHONPATH=$PWD; rm best.pt; {python} train.py")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    output = probe(project, "sh", "run.sh", lacks=WITHOUT_KERNEL_HELP, PATH=path)
    assert "No problems found" in output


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
    output = probe(project, sys.executable, "-c", launcher, lacks=WITHOUT_KERNEL_HELP)
    assert "No problems found" in output


def test_program_whose_first_line_isolates_its_python_is_followed(project):
    """pipx writes such programs. Its Pythons lack loaderdoctor."""
    venv.create(project / "tool", symlinks=True)
    program = project / "tool" / "bin" / "prune"
    program.write_text(f"#!{program.with_name('python')} -E\nimport os; os.remove('old.pt')")
    program.chmod(0o755)
    (project / "old.pt").touch()
    script = "import os, subprocess; subprocess.run(['prune']); assert not os.path.exists('old.pt')"
    path = f"{program.parent}:{os.environ['PATH']}"
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP, PATH=path)


def test_log_that_posix_spawn_opens_is_private(project):
    script = """
        import os
        opening = (os.POSIX_SPAWN_OPEN, 1, "prepare.log", os.O_WRONLY | os.O_CREAT, 0o644)
        child = os.posix_spawnp("echo", ["echo", "ready"], os.environ, file_actions=[opening])
        os.waitpid(child, 0)
        assert open("prepare.log").read() == "ready\\n"
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_python_that_a_shell_isolates_is_followed(project):
    (project / "train.py").write_text(f"open('best.pt', 'w')\n{TRAINING}")
    command = ("sh", "-c", '"$0" -I train.py', sys.executable)
    assert "No problems found" in probe(project, *command, lacks=WITHOUT_KERNEL_HELP)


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
    assert "No problems found" in probe(project, *command, lacks=WITHOUT_KERNEL_HELP)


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
    output = probe(project, "bash", "run.sh", lacks=WITHOUT_KERNEL_HELP)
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


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_asking_git_for_changes_leaves_its_index(project):
    (project / "model.py").write_text("SIZE = 8")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a commit -qm first"
    subprocess.run(f"{commit} && touch -d 2020-01-01 model.py", shell=True, cwd=project, check=True)
    script = """
        import subprocess
        for question in ("describe --always --dirty", "diff", "status", "-C . diff"):
            assert "dirty" not in subprocess.check_output(["git", *question.split()], text=True)
    """
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_network_mount_is_private_without_landlock(needs_overlay, project, tmp_path):
    """A ramfs stands for it, as that is no local file system either."""
    (results := tmp_path / "results").mkdir()
    tool = shlex.join([sys.executable, "-m", "fixtures.restricted", "landlock,seccomp", *COMMAND])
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
        probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)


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


@pytest.mark.parametrize(
    "launch",
    [
        "env -u PYTHONPATH",
        "env --unset=PYTHONPATH SEED=1",
        "env -u HOME PYTHONPATH=src",
        "/usr/bin/env -i",
    ],
)
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_python_without_loaderdoctor_that_env_starts_is_in_the_view(launch, shell, project):
    other = project.with_name("other")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", other], check=True)
    (project / "best.pt").touch()
    code = f"{launch} {other}/bin/python -c 'import os; os.remove(\"best.pt\")'"
    script = f"import os, subprocess\nsubprocess.run([{shell!r}, '-c', {code!r}], check=True)"
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


@pytest.mark.parametrize("lacks", [("namespaces",), WITHOUT_KERNEL_HELP])
def test_python_without_loaderdoctor_is_in_the_view_after_sh_sets_its_path(lacks, project):
    venv.create(other := project.with_name("other"), symlinks=True)
    (project / "best.pt").touch()
    (project / "run.sh").write_text(
        "#!/bin/sh\nexport PYTHONPATH=src\n"
        f"{other}/bin/python -c 'import os; os.remove(\"best.pt\")' && echo 'was\\tremoved'"
    )
    (project / "run.sh").chmod(0o755)
    assert ["was", "removed"] in map(
        str.split, probe(project, "./run.sh", lacks=lacks).splitlines()
    )


@pytest.mark.parametrize(
    "launch",
    [
        "os.system(f'unset PYTHONPATH; {prepare}') == 0",
        "subprocess.call(['sh', '-c', f'unset PYTHONPATH; {prepare}']) == 0",
        pytest.param(
            "subprocess.call(['make']) == 0",
            marks=pytest.mark.skipif(not shutil.which("make"), reason="needs make"),
        ),
    ],
)
def test_python_without_loaderdoctor_is_in_the_view_after_a_recipe_drops_its_path(launch, project):
    venv.create(other := project.with_name("other"), symlinks=True)
    (project / "best.pt").touch()
    (project / "prepare.py").write_text("import os; os.remove('best.pt')")
    prepare = f"{other}/bin/python prepare.py"
    (project / "Makefile").write_text(f"export PYTHONPATH := src\nall:\n\t{prepare}\n")
    script = f"import os, subprocess\nprepare = {prepare!r}\nassert {launch}"
    probe_script(project, script, lacks=WITHOUT_KERNEL_HELP)


def test_joblibs_workers_are_in_the_view_in_a_python_without_loaderdoctor(project):
    venv.create(other := project.with_name("other"), symlinks=True)
    (project / "raw.txt").write_text("rows")
    script = f"""
import os, sys
sys.path.append({sysconfig.get_path("purelib")!r})
import joblib
os.environ["PYTHONPATH"] = sys.path[-1]
joblib.Parallel(2)([joblib.delayed(os.remove)("raw.txt")])
print("left:", os.listdir())
"""
    output = probe(project, other / "bin" / "python", "-c", script, lacks=WITHOUT_KERNEL_HELP)
    assert "left: []" in output.splitlines()
