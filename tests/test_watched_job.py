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


NOTICES = """
import gc, os, sys, threading, torch, weakref
from torch.utils.data import DataLoader

torch.multiprocessing.set_start_method("fork")  # The script has no main guard.

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        try:
            yield from range(100)
        finally:
            print("the stream was closed")

class Threads:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return threading.active_count()

def main():
    settings = locals()
    for batch in DataLoader(Stream(), 2):
        break
    print("after the loop", sorted(settings))

def frees(workers):
    teacher, student = torch.ones(8), torch.ones(8)
    class Distilled(list):
        model = student
    alive = weakref.ref(teacher), weakref.ref(student)
    settings = {"num_workers": workers, "persistent_workers": workers > 0}
    for batch in DataLoader(Distilled(range(4)), 2, **settings):
        pass
    del teacher, student, Distilled
    print("freed at once", alive[0]() is None)
    gc.collect()
    print("freed by a collection", alive[1]() is None)

gc.disable()
main()
print("threads", threading.active_count(), len(sys._current_frames()))
frees(0)
frees(1)
print("threads in a worker", list(DataLoader(Threads(), num_workers=1)))
"""


def test_job_frees_the_same_objects_at_the_same_moments_and_has_the_same_threads(tmp_path):
    (tmp_path / "job.py").write_text(NOTICES)
    alone = subprocess.check_output([sys.executable, "job.py"], cwd=tmp_path, text=True)
    assert cli("watch", "--", sys.executable, "job.py", cwd=tmp_path).stdout == alone


def test_signal_to_every_process_that_names_the_script_arrives_once(tmp_path):
    (script := tmp_path / "train.py").write_text(COUNTS_SIGNALS)
    watcher = start("--", sys.executable, script, int(signal.SIGTERM))
    watcher.stdout.readline()
    for process in (own := psutil.Process(watcher.pid), *own.children()):
        if str(script) in process.cmdline():  # As `pkill -f` chooses them.
            process.terminate()
    watcher.communicate()
    assert watcher.returncode == 41


def test_ctrl_c_ends_watch_as_it_ends_the_job():
    # Python misses a signal that comes just before one long wait.
    job = "import time\nprint(flush=True)\nwhile True: time.sleep(0.01)"
    watcher = start("--", sys.executable, "-c", job)
    watcher.stdout.readline()
    os.killpg(watcher.pid, signal.SIGINT)
    assert watcher.wait(60) == -signal.SIGINT
    watcher.communicate()


STALLS = """
import ctypes, time
from torch.utils.data import DataLoader

class Slow:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return ctypes.CDLL(None).sleep(4) if index else time.sleep(4) or 0

print([int(batch) for batch in DataLoader(Slow())])
"""


def test_stall_without_workers_cuts_no_sleep_short(tmp_path):
    (tmp_path / "job.py").write_text(STALLS)
    flags = "--stall=1", "--output-file=out.json"
    done = cli("watch", *flags, "--", sys.executable, "job.py", cwd=tmp_path)
    assert done.stdout == "[0, 0]\n"
    first = loaderdoctor.load(tmp_path / "out.json").findings[0]
    assert first.path == "dataset[0]" and (first.stack or sys.version_info < (3, 11))


ODD_BATCHES = """
import torch
from torch.utils.data import DataLoader

class Downloads:
    def __getitem__(self, url):
        if url.endswith("bad"):
            raise OSError("refused")
        return torch.nested.nested_tensor([torch.ones(1)]), {1: torch.ones(1).to_sparse()}

urls = ["https://me:" + "s3cret" * 40 + f"@example.com/{name}" for name in ("good", "bad")]
for batch in DataLoader(Downloads(), None, sampler=urls):
    print("a batch")
"""


def test_long_password_in_an_index_is_hidden(tmp_path):
    (tmp_path / "job.py").write_text(ODD_BATCHES)
    done = cli("watch", "--output-file=out.json", "--", sys.executable, "job.py", cwd=tmp_path)
    (finding,) = loaderdoctor.load(tmp_path / "out.json").findings
    assert done.stdout == "a batch\n" and "example.com/bad" in finding.path
    assert "s3crets3cret" not in (tmp_path / "out.json").read_text()
