import re
import signal
import subprocess
import sys

import psutil
import pytest

import loaderdoctor
from loaderdoctor import UsageError
from loaderdoctor.process.reaping import is_alive
from loaderdoctor.render import progress
from loaderdoctor.targets.target import open_target
from tests.support import COMMAND, ROOT, cli, cli_json, environment, interruptible, wait_until


def test_readme_example_reads_well_at_80_columns():
    done = cli("check", "fixtures.video:Frames")
    assert done.returncode == 1
    assert "error[shared-handle]" in done.stdout
    assert "error[unpicklable] dataset.capture" in done.stdout
    assert "self.capture = cv2.VideoCapture(path)" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_json_stays_valid_whatever_is_printed_and_skipped_is_not_ok():
    code, report = cli_json("check", "fixtures/saboteurs.py:Chatty(8)", "--start-method", "fork")
    assert (code, report["schema_version"], report["findings"]) == (0, 1, [])
    assert report["start_methods"] == {
        "none": "ok",
        "fork": "ok",
        "spawn": "skipped",
        "forkserver": "skipped",
    }
    assert report["coverage"] == {"samples_read": 8, "samples": 8, "complete": True}
    assert {"python", "torch", "cores", "default_start_method"} <= report["environment"].keys()


def test_ignored_rule_is_counted_and_does_not_fail():
    code, report = cli_json(
        "check", "fixtures.faulty:EndsEarly", "--start-method", "fork", "--ignore", "sample-fails"
    )
    assert (code, report["findings"], report["ignored"]) == (0, [], 1)


def test_says_that_it_uses_the_datasets_collate_fn():
    done = cli("check", "fixtures.healthy:Ragged", "--start-method", "fork")
    assert (done.returncode, "Using Ragged.collate_fn" in done.stdout) == (0, True)


def test_lone_transform_gets_a_round_trip(tmp_path):
    (tmp_path / "steps.py").write_text("import functools\nstep = functools.partial(map, lambda: 1)")
    code, report = cli_json("check", "steps:step", "--start-method", "forkserver", cwd=tmp_path)
    assert (code, report["findings"][0]["path"]) == (1, "transform.args[0]")
    assert [file.name for file in tmp_path.iterdir()] == ["steps.py"]


def test_faults_under_a_method_that_the_code_does_not_use_are_notes(tmp_path):
    (tmp_path / "pinned.py").write_text(
        "import multiprocessing\nmultiprocessing.set_start_method('fork')\n"
        "from fixtures.basic import Numbers\ndata = Numbers(step=lambda: 1)"
    )
    code, report = cli_json("check", "pinned:data", "--start-method=forkserver", cwd=tmp_path)
    assert (code, [finding["severity"] for finding in report["findings"]]) == (0, ["note"])


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("fixtures.basic", "is not a target"),
        ("fixtures.basic:Numbers(open('x'))", "is not a literal"),
        ("fixtures.basik:Numbers", "Did you mean 'basic'?"),
        ("fixtures/basik.py:Numbers", "Did you mean 'basic.py'?"),
        ("fixtures.basic:Numbrs", "Did you mean 'Numbers'?"),
        ("fixtures.basic:Numbers(0)", "Numbers is empty"),
        ("fixtures.saboteurs:NeedsArguments", "'fixtures.saboteurs:NeedsArguments(root=...)'"),
        ("fixtures.saboteurs:NOT_A_DATASET", "is an int, not a dataset"),
        ("fixtures.saboteurs:returns_nothing", "is a `return` missing?"),
        ("fixtures.saboteurs:exits_in_build", "sys.exit(4)"),
    ],
)
def test_unusable_target_names_the_cause(target, expected, monkeypatch):
    monkeypatch.chdir(ROOT)
    with (
        pytest.raises(UsageError, match=re.escape(expected)),
        open_target(target, None, None) as it,
    ):
        it.build()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("fixtures.saboteurs:raises_in_build", "in raises_in_build"),
        ("fixtures.saboteurs:crashes_in_build", "SIGSEGV"),
        ("fixtures.saboteurs:hangs_in_build", "time.sleep(600)"),
    ],
)
def test_unusable_target_gets_a_short_message(target, expected):
    done = cli("check", target, "--patience", "2")
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr
    assert len(done.stderr.splitlines()) <= 5
    assert "pathlib" not in done.stderr


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--ignore", "shared-handel", "Did you mean 'shared-handle'?"),
        ("--start-method", "spwan", "Did you mean 'spawn'?"),
        ("--workers", "0", "above 0"),
        ("--patience", "nan", "above 0"),
        ("--output-file", "no/such/folder/report.txt", "does not exist"),
    ],
)
def test_bad_flag_names_the_cause(flag, value, expected):
    done = cli("check", "fixtures.basic:Numbers", flag, value)
    assert (done.returncode, expected in done.stderr) == (2, True)


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9), (0, 1)])
@pytest.mark.usefixtures("probes_really_write")
def test_nothing_is_left_however_the_tool_ends(ending, code, tmp_path):
    log, scratch = tmp_path / "pids", tmp_path / "tmp"
    scratch.mkdir()
    target = f"fixtures.saboteurs:LeavesProcesses({str(log)!r})"
    tool = subprocess.Popen(
        [*COMMAND, "check", target, "--start-method=fork", f"--patience={60 if ending else 2}"],
        cwd=ROOT,
        env=environment(TMPDIR=str(scratch)),
        preexec_fn=interruptible,
        stdout=subprocess.DEVNULL,
    )
    wait_until(lambda: log.exists() and len(log.read_text().split()) >= 5)
    started = [psutil.Process(int(pid)) for pid in log.read_text().split()]
    started += psutil.Process(tool.pid).children(recursive=True)
    if ending:
        tool.send_signal(ending)
    assert tool.wait(60) == code
    wait_until(
        lambda: not any(map(is_alive, started)) and not list(scratch.iterdir()),
        seconds=20 if ending == signal.SIGKILL else 0,
    )


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "unloadable"]])
def test_light_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "loaderdoctor", *arguments]
    imported = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert "loaderdoctor.cli" in imported
    assert "| torch" not in imported.replace("  ", "")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["python", "train.py", "--epochs", "3"], "loaderdoctor check -- python ..."),
        (["fixtures/basic:Numbers"], "Did you mean 'fixtures/basic.py'?"),
    ],
)
def test_near_miss_says_what_to_type(words, expected):
    done = cli("check", *words)
    assert (done.returncode, expected in done.stderr) == (2, True)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_stdout_that_cannot_be_written_is_one_line(redirection):
    words = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "explain", "unloadable"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_progress_reaches_a_log(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01, raising=False)
    loaderdoctor.check([1, 2], start_methods="fork")
    assert re.search(r"^loaderdoctor, \d+ s: .*(building|starting|sample)", capsys.readouterr().err)
