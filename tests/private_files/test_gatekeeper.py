"""On Linux, native code is kept from the changes that an overlay or Landlock would get wrong."""

import os
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from loaderdoctor.private_files import seccomp
from tests.private_files.support import TRAINING, WITHOUT_KERNEL_HELP, probe, probe_script, start

pytestmark = pytest.mark.skipif(not seccomp.may_be_available(), reason="needs seccomp's listener")

OLDER_DOCKER = ("namespaces", "landlock")
NATIVE_CALLS = """
    import ctypes, errno, os, stat
    library = ctypes.CDLL(None, use_errno=True)
    def outcome(name, *arguments):
        failed = getattr(library, name)(*arguments) < 0
        return errno.errorcode[ctypes.get_errno()] if failed else "done"
"""


@pytest.fixture
def run_folder(project):
    (project / "run").mkdir()
    (project / "run" / "empty").mkdir()
    (project / "run" / "best.pt").write_text("weights")
    (project / "latest").symlink_to(project / "run")
    return project / "run"


def test_native_changes_are_refused_without_landlock(project, run_folder):
    script = """
    folder = os.open("run", os.O_RDONLY)
    own = os.fsencode(__import__("tempfile").mkdtemp())
    assert outcome("creat", own + b"/new.pt", 0o600) == "done"
    assert outcome("symlink", os.path.abspath(b"run/best.pt"), own + b"/link") == "done"
    for call in [
        ("open", b"run/best.pt", os.O_RDWR),
        ("open", b"latest/best.pt", os.O_RDONLY | os.O_TRUNC),
        ("open", own + b"/link", os.O_WRONLY),
        ("open", b"/proc/self/fd/%d/best.pt" % folder, os.O_WRONLY),
        ("openat", folder, b"empty/../new.pt", os.O_WRONLY | os.O_CREAT, 0o600),
        ("creat", b"run/best.pt", 0o600),
        ("truncate", b"run/best.pt", 0),
        ("unlink", b"latest"),
        ("unlinkat", folder, b"best.pt", 0),
        ("rmdir", b"run/empty/"),
        ("mkdir", b"run/new", 0o700),
        ("mkdir", b"/dev/shm/staged-by-a-test", 0o700),
        ("rename", b"run/best.pt", own + b"/old.pt"),
        ("renameat", folder, own + b"/new.pt", folder, b"best.pt"),
        ("symlink", b"run", b"newest"),
        ("mkfifo", b"pipe", 0o600),
    ]:
        assert outcome(*call) == "EACCES", call
    assert outcome("link", b"run/best.pt", own + b"/same.pt") == "EXDEV"
    assert outcome("mkdir", b"run", 0o700) == "EEXIST"
    assert outcome("unlink", b"missing") == outcome("open", b"missing", os.O_RDWR) == "ENOENT"
    assert outcome("unlink", own + b"/link") == outcome("open", b"/dev/stdout", 1) == "done"
    """
    probe_script(project, NATIVE_CALLS + script, lacks=OLDER_DOCKER)


@pytest.mark.parametrize("lacks", [("namespaces",), OLDER_DOCKER])
def test_native_code_sets_no_mode_or_time_of_an_original(lacks, project, run_folder):
    script = """
    assert outcome("chmod", b"latest/best.pt", 0) == "done"
    assert outcome("fchmod", os.open("run", os.O_RDONLY), 0o500) == "done"
    assert outcome("futimens", os.open("run/best.pt", os.O_RDONLY), None) == "done"
    assert outcome("chmod", b"missing", 0) == "ENOENT"
    own = __import__("tempfile").mkstemp()[1]
    assert outcome("chmod", os.fsencode(own), 0o751) == "done"
    assert stat.S_IMODE(os.stat(own).st_mode) == 0o751
    """
    paths = run_folder, run_folder / "best.pt"
    before = [path.stat().st_ctime_ns for path in paths]
    probe_script(project, NATIVE_CALLS + script, lacks=lacks)
    assert [path.stat().st_ctime_ns for path in paths] == before


def test_launcher_is_refused_its_log_and_workers_run_without_landlock(project, run_folder):
    (project / "train.py").write_text(TRAINING)
    launcher = f"echo new > run/best.pt; sed -i s/w/W/ run/best.pt; {sys.executable} train.py"
    output = probe(project, "sh", "-c", launcher, lacks=OLDER_DOCKER)
    assert "Permission denied" in output and "No problems found" in output


@pytest.mark.parametrize(
    ("handling", "call"),
    [
        (
            "torch.utils.data._utils.signal_handling._set_SIGCHLD_handler()",
            "outcome('chmod', own, 0o600)",
        ),
        ("signal.signal(signal.SIGCHLD, lambda *_: None)", "os.chmod(own, 0o600) or 'done'"),
    ],
)
def test_child_that_ends_does_not_fail_a_held_call(handling, call, project):
    script = f"""
    import signal, subprocess, tempfile, torch
    {handling}
    own = os.fsencode(tempfile.mkstemp()[1])
    sending = "for _ in $(seq 500); do builtin kill -CHLD $PPID; sleep 0.001; done"
    sender = subprocess.Popen(["bash", "-c", sending])
    while sender.poll() is None:
        assert ({call}) == "done"
    assert sender.returncode == 0
    """
    probe_script(project, NATIVE_CALLS + script)


def test_handler_of_the_users_still_ends_a_wait(project):
    script = """
        import signal, subprocess, threading
        ended = threading.Event()
        signal.signal(signal.SIGCHLD, lambda *_: ended.set())
        subprocess.Popen(["sleep", "0.5"])
        ended.wait()
    """
    probe_script(project, script)


def test_data_that_is_staged_in_shared_memory_is_kept_from_a_shell(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (shard := Path(folder, "shard")).write_text("staged")
        script = f"import os; assert os.system('echo new > {shard} || unlink {shard}')"
        probe_script(project, script, lacks=["namespaces"])
        assert shard.read_text() == "staged"


@pytest.mark.parametrize("lacks", [("namespaces",), OLDER_DOCKER])
def test_shell_does_not_write_at_the_top_of_shared_memory(lacks, project):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as staged:
        Path(staged.name).write_text("rows")
        launcher = f"echo a > {staged.name}; echo b >> {staged.name}; echo c > {staged.name}.new"
        assert probe(project, "bash", "-c", launcher, lacks=lacks).count("Permission denied") >= 3
        assert Path(staged.name).read_text() == "rows" and not Path(f"{staged.name}.new").exists()


@pytest.mark.parametrize("lacks", [("namespaces",), OLDER_DOCKER])
def test_programs_neither_remove_nor_unpack_at_the_top_of_shared_memory(lacks, project):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as staged:
        (project / f"{Path(staged.name).name}.new").touch()
        launcher = (
            f"find {staged.name} -delete; unlink {staged.name}; sed -i 1d {staged.name}; "
            "tar -c *.new | tar -xC /dev/shm"
        )
        Path(staged.name).write_text("rows")
        before = set(os.listdir("/dev/shm"))
        assert probe(project, "bash", "-c", launcher, lacks=lacks).count("Permission denied") >= 4
        assert Path(staged.name).read_text() == "rows" and not Path(f"{staged.name}.new").exists()
        assert not [name for name in set(os.listdir("/dev/shm")) - before if name.startswith("sed")]


def test_gatekeeper_is_an_ancestor_and_its_death_ends_the_check(project):
    """Under Yama, which Ubuntu has, no other process could read the paths of a session's calls."""
    script = "import psutil, time; print(psutil.Process().parents()[1].pid); time.sleep(60)"
    tool = start(project, "check", "--", sys.executable, "-c", script, lacks=OLDER_DOCKER)
    gatekeeper = psutil.Process(int(tool.stdout.readline()))
    held = [os.readlink(link) for link in Path(f"/proc/{gatekeeper.pid}/fd").iterdir()]
    assert gatekeeper.ppid() == tool.pid and "anon_inode:seccomp notify" in held
    gatekeeper.kill()
    output = tool.communicate(timeout=50)[0]
    assert tool.returncode == 2 and "has ended" in output and "error[" not in output


def test_allowed_folder_is_really_written_without_landlock(project):
    (allowed := project.with_name("allowed")).mkdir()
    script = f"import os; assert os.system('echo kept > {allowed}/log') == 0"
    probe_script(project, script, lacks=OLDER_DOCKER, LOADERDOCTOR_WRITABLE=str(allowed))
    assert (allowed / "log").read_text() == "kept\n"


def test_overlay_copies_no_large_file_for_native_code(needs_overlay, project):
    """A copy would not fit under the script's limit on the size of files."""
    with closing(sqlite3.connect(large := project.with_name("large.db"))) as database:
        database.executescript("CREATE TABLE labels (name); INSERT INTO labels VALUES ('cat')")
    os.truncate(large, 5 * 10**9)
    script = """
    import resource, sqlite3, subprocess
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    subprocess.run("echo resumed >> ../large.db", shell=True, check=True)
    assert os.read(library.open(b"../large.db", os.O_RDWR), 6) == b"SQLite"
    database = sqlite3.connect(":memory:")
    database.execute("ATTACH ? AS large", ["../large.db"])
    assert database.execute("SELECT name FROM labels").fetchall() == [("cat",)]
    open("../large.db", "w").close()
    subprocess.run("echo own >> ../large.db", shell=True, check=True)
    assert open("../large.db").read() == "own\\n"
    """
    probe_script(project, NATIVE_CALLS + script)
    assert large.stat().st_size == 5 * 10**9


@pytest.mark.parametrize(("lacks", "is_said"), [(OLDER_DOCKER, True), (WITHOUT_KERNEL_HELP, False)])
def test_bench_says_when_the_gatekeeper_slows_its_workers(lacks, is_said, project):
    (project / "rows.py").write_text("rows = list(range(100_000))")
    tool = start(project, "bench", "rows:rows", "--workers=1", "--budget=8", lacks=lacks)
    output = " ".join(tool.communicate(timeout=300)[0].split())
    assert "transfer" in output
    assert ("more slowly here than in training" in output) == is_said
