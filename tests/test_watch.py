"""What `watch` says of a job's incidents."""

import shlex
import subprocess
import sys
import textwrap

import pytest

import loaderdoctor
from loaderdoctor.render import text
from tests.support import (
    QUICKEST,
    QUICKEST_THAT_PICKLES,
    ROOT,
    alarms,
    cli,
    environment,
    needs_fork,
    torchrun,
)

JOB = ROOT / "fixtures" / "job.py"
BAD = "dataset[37]"
LONG = "--epochs=1", "--workers=1", "--samples=500", "--sample-seconds=0.012"


@pytest.fixture
def watch(tmp_path):
    def run(*flags, launcher=(sys.executable,), stall=60):
        file = tmp_path / "watched.json"
        done = cli("watch", "--stall", stall, "--output-file", file, "--", *launcher, JOB, *flags)
        report = loaderdoctor.load(file)
        assert not report.not_checked
        assert report.watched.exit_code == done.returncode
        return done, report

    return run


@pytest.mark.parametrize(
    "flags",
    ["--workers=0", "--persistent", "--stream", "--start-method=spawn --epochs=1"]
    + [f"--start-method={QUICKEST_THAT_PICKLES} --persistent"],
)
def test_healthy_job_gets_the_same_batches_and_no_finding(flags, watch):
    done, report = watch(*flags.split())
    command = [sys.executable, JOB, *flags.split()]
    assert done.stdout == subprocess.check_output(command, env=environment(), text=True)
    assert (done.returncode, report.findings) == (0, ())
    (loader,) = report.watched.loaders
    assert [row.batches for row in loader.epochs] == [16] * (1 if "epochs" in flags else 3)
    assert loader.label.endswith("train_loader") and 0 < loader.wait_share <= 1


@pytest.mark.parametrize(
    "flags, rule, says",
    [
        ("--fault=segfault", "worker-crash", "SIGSEGV"),
        ("--fault=segfault --workers=0", "worker-crash", "the main process ended with SIGSEGV"),
        ("--fault=killed --persistent", "worker-crash", "of memory was free"),
        ("--fault=exits", "worker-crash", "exit code 3"),
        ("--fault=raises", "sample-fails", "the header is cut short"),
        ("--fault=raises --workers=0", "sample-fails", "the main process"),
        ("--fault=ragged", "collate-fails", "(9,)"),
        ("--fault=huge", "outlier-batch", "(4, 800)"),
    ],
)
def test_incident_names_its_sample_and_epoch(flags, rule, says, watch):
    done, report = watch(*flags.split())
    (finding,) = report.findings
    assert (finding.rule, finding.path) == (rule, BAD)
    assert says in f"{finding.message} {finding.detail}" and "epoch 1" in finding.detail
    assert done.returncode == (139 if flags == "--fault=segfault --workers=0" else 1)


@pytest.mark.skipif(sys.platform == "win32", reason="an abort is no signal there")
@pytest.mark.parametrize(
    "flags, code, found",
    [
        ("--last-step=3", 0, []),
        ("--fault=huge --always", 1, [("outlier-batch", BAD)]),
        ("", 1, [("worker-crash", None)]),
    ],
)
def test_abort_of_an_exiting_worker_counts_only_if_the_job_fails_of_it(flags, code, found, watch):
    done, report = watch("--at-exit=aborts", "--start-method=spawn", "--epochs=1", *flags.split())
    assert "killed by signal: Aborted" in done.stderr
    assert done.returncode == code
    assert [(finding.rule, finding.path) for finding in report.findings] == found
    crashes = [finding for finding in report.findings if finding.rule == "worker-crash"]
    assert all("SIGABRT while shutting down" in crash.message for crash in crashes)


def test_error_in_a_stream_names_its_position(watch):
    (finding,) = watch("--fault=raises", "--stream")[1].findings
    assert "sample 18 of its share" in finding.message and "worker 1" in finding.detail
    assert not finding.fix_code


def test_printed_command_reads_that_sample_alone(watch):
    (finding,) = watch("--fault=raises", "--always", "--samples=4000")[1].findings
    program, *arguments = shlex.split(finding.fix_code)
    done = cli(arguments[0], f"--start-method={QUICKEST}", *arguments[1:])
    assert (program, done.returncode) == ("loaderdoctor", 1)
    assert f"error[sample-fails] {BAD}" in done.stdout


@pytest.mark.parametrize(
    "fault, code",
    [("sleeps", "time.sleep(5)"), pytest.param("holds-gil", "PyDLL", marks=needs_fork)],
)
def test_stall_has_its_stack_and_the_job_goes_on(fault, code, watch):
    done, report = watch(f"--fault={fault}", stall=1.5)
    (finding,) = report.findings
    assert (done.returncode, finding.rule, finding.path) == (0, "worker-hang", BAD)
    assert code in finding.source.code and "It ended after" in finding.symptom


def test_long_checkpoint_is_no_stall(watch):
    assert watch("--fault=checkpoints", stall=1.5)[1].findings == ()


@pytest.mark.parametrize(
    "fault, rules",
    [
        ("leaks", ["memory-leak"]),
        ("keeps-files", ["fd-leak"]),
        ("fills-cache", []),
        ("caches-each", []),
    ],
)
def test_growth_is_reported_only_if_it_goes_on(fault, rules, watch):
    findings = watch(f"--fault={fault}", *LONG)[1].findings
    assert [finding.rule for finding in findings] == rules
    assert all("At that rate" in finding.detail for finding in findings)


def test_leak_is_not_withdrawn_when_its_worker_frees_it_at_exit(watch):
    findings = watch("--fault=leaks", "--start-method=spawn", "--at-exit=frees", *LONG)[1].findings
    assert [finding.rule for finding in findings] == ["memory-leak"]


def test_changed_value_is_stale_only_in_persistent_workers(watch):
    stale = {("stale-workers", "dataset.scale")}
    assert alarms(watch("--fault=rescales", "--persistent")[1]) == stale
    assert alarms(watch("--fault=rescales")[1]) == set()


@pytest.mark.parametrize("fault, rules", [("none", []), ("same-order", ["epoch-not-set"])])
def test_each_rank_is_followed(fault, rules, watch):
    done, report = watch(f"--fault={fault}", launcher=torchrun(2))
    assert sorted(loader.rank for loader in report.watched.loaders) == [0, 1]
    assert [(finding.rule, finding.ranks) for finding in report.findings] == [
        (rule, (0, 1)) for rule in rules
    ]


def test_saved_report_is_shown_with_its_chart(watch, tmp_path):
    watch("--fault=raises")
    assert "2 epochs" in cli("show", tmp_path / "watched.json").stdout
    page = cli("show", tmp_path / "watched.json", "--output-format=html").stdout
    assert "Waiting and worker memory by epoch" in page and "dataset[37]" in page


def watch_script(folder, source, launcher=(sys.executable,)):
    (folder / "job.py").write_text(textwrap.dedent(source))
    done = cli("watch", "--output-file=watched.json", "--", *launcher, "job.py", cwd=folder)
    return done, loaderdoctor.load(folder / "watched.json")


def test_fault_after_a_sigint_that_the_job_survived(tmp_path):
    script = """
        import os, signal, time, torch

        class Rows:
            def __len__(self):
                return 40

            def __getitem__(self, index):
                return 1 // (39 - index)

        if __name__ == "__main__":
            signal.signal(signal.SIGINT, lambda *_: None)
            for step, _ in enumerate(torch.utils.data.DataLoader(Rows(), num_workers=1)):
                if step == 0:
                    os.kill(os.getppid(), signal.SIGINT)
                time.sleep(0.05)
    """
    assert alarms(watch_script(tmp_path, script)[1]) == {("sample-fails", "dataset[39]")}


def test_killed_job_is_not_called_healthy(tmp_path):
    script = """
        import os, torch
        for batch in torch.utils.data.DataLoader(range(8)):
            os.kill(os.getpid(), 9)
    """
    done, report = watch_script(tmp_path, script)
    assert (done.returncode, report.findings) == (137, ())
    assert "of memory was free" in report.not_checked[0]
    assert "No problems" not in text.render(report)


def test_rank_that_sets_its_epoch_does_not_excuse_the_other(tmp_path):
    script = """
        import os, time
        from torch.utils.data import DataLoader, DistributedSampler
        rank = int(os.environ["RANK"])
        train_loader = DataLoader(range(8), sampler=DistributedSampler(range(8), 2, rank))
        for epoch in range(8):
            if rank == 0:
                train_loader.sampler.set_epoch(epoch)
            list(train_loader)
            time.sleep(0.7)
    """
    done, report = watch_script(tmp_path, script, torchrun(2))
    assert [(finding.rule, finding.ranks) for finding in report.findings] == [
        ("epoch-not-set", (1,))
    ]
    assert done.stderr.count("[epoch-not-set]") <= 1


def test_job_that_fails_outside_its_loader_is_shown_with_its_error(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "from torch.utils.data import DataLoader\n"
        "for batch in DataLoader(range(8)):\n"
        "    raise ValueError('the loss is nan')\n"
    )
    cli("watch", "--output-file", file := tmp_path / "job.json", "--", sys.executable, script)
    report = loaderdoctor.load(file)
    assert report.watched.error.startswith("ValueError: the loss is nan at ")
    assert report.watched.error.endswith("train.py:3") and not report.findings
    assert "It raised ValueError: the loss is nan" in str(report)


def test_error_inside_numpy_is_shown_at_the_users_line(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import numpy, torch\n"
        "class Crops(list):\n"
        "    def __getitem__(self, index): return numpy.random.randint(0, 0)\n"
        "list(torch.utils.data.DataLoader(Crops([1])))\n"
    )
    cli("watch", "--output-file", file := tmp_path / "job.json", "--", sys.executable, script)
    (finding,) = loaderdoctor.load(file).findings
    assert finding.source.location.endswith("train.py:3")
