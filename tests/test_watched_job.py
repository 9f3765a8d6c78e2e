"""A watched job runs as it would alone, whatever happens to `watch`."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import loaderdoctor
from tests.support import (
    COMMAND,
    ROOT,
    cli,
    environment,
    interruptible,
    wait_until,
    with_small_mount,
)

JOB = [sys.executable, str(ROOT / "fixtures" / "job.py")]
COUNTS_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.6)
sys.exit(40 + len(seen))
"""


def start(*arguments, **variables):
    return subprocess.Popen(
        [*COMMAND, "watch", *map(str, arguments)],
        env=environment(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=interruptible,
    )


def test_stdin_stdout_and_exit_code_are_the_jobs():
    watcher = start("--", "sh", "-c", "cat; exit 7")
    out, err = watcher.communicate("typed\n")
    assert (out, watcher.returncode) == ("typed\n", 7)
    assert "no DataLoader was seen" in " ".join(err.split())


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signal_reaches_the_job_once(number, send):
    watcher = start("--", sys.executable, "-c", COUNTS_SIGNALS, int(number))
    watcher.stdout.readline()
    send(watcher.pid, number)
    watcher.communicate()
    assert watcher.returncode == 41


def start_reading(folder, *flags):
    watcher = start(*flags, "--", *JOB, "--sample-seconds=0.03", TMPDIR=str(folder))
    wait_until(lambda: list(folder.glob("loaderdoctor-*/*.stack")))
    return watcher


def test_job_outlives_its_watcher(tmp_path):
    watcher = start_reading(tmp_path)
    watcher.kill()
    assert watcher.communicate()[0].startswith("digest ")


def test_paused_job_is_no_stall(tmp_path):
    watcher = start_reading(tmp_path, "--stall=2", "--output-file", file := tmp_path / "out.json")
    job = psutil.Process(watcher.pid).children(recursive=True)
    for process in job:
        process.suspend()
    with pytest.raises(subprocess.TimeoutExpired):
        watcher.wait(4)
    for process in job:
        process.resume()
    assert watcher.communicate()[0].startswith("digest ")
    assert loaderdoctor.load(file).findings == ()


def test_job_goes_on_when_the_disk_is_full(tmp_path):
    done = with_small_mount(tmp_path, "40k", "watch", "--", *JOB, TMPDIR=str(tmp_path))
    assert done.returncode == 0 and done.stdout.startswith("digest ")
    assert "could not write its status" in " ".join(done.stderr.split())


def test_job_goes_on_when_the_report_cannot_be_written(tmp_path):
    done = cli("watch", "--output-file", tmp_path, "--", "sh", "-c", "echo trained")
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "Cannot write" in done.stderr


@pytest.mark.parametrize("arguments", [["train.py"], ["--", "no-such-program"]])
def test_call_without_a_job_is_refused(arguments):
    done = cli("watch", *arguments)
    assert done.returncode == 2 and done.stderr.startswith("error: ")
