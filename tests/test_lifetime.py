"""The loader as it was written: its own code, its second epoch and its checkpoints."""

import subprocess
import sys

import pytest

import loaderdoctor
from fixtures import lifetime
from fixtures.basic import Numbers
from tests.support import ROOT, alarms, check_script, found, needs_fork


def check(target, **settings):
    return loaderdoctor.check(target, **{"start_methods": "fork"} | settings)


def only_finding(target):
    (finding,) = check(target).findings
    return finding


@pytest.mark.parametrize("name", lifetime.FAULTY)
def test_faulty(name):
    make, *expected = lifetime.FAULTY[name]
    assert alarms(check(make)) == {tuple(expected)}


@pytest.mark.parametrize("name", lifetime.HEALTHY)
def test_healthy(name):
    report = check(lifetime.HEALTHY[name])
    assert (report.findings, report.loaders[0].as_written) == ((), ("none", "fork"))
    assert [gap for gap in report.not_checked if "you chose" not in gap] == []


def three_faults():
    return {name: lifetime.FAULTY[name][0]() for name in ("last batch", "endless", "prefetched")}


def test_own_code_runs_in_workers_that_are_not_forked():
    report = check(f"{__name__}:three_faults", start_methods="forkserver")
    assert [(finding.rule, finding.start_methods) for finding in report.findings] == [
        ("missing-samples", ("none", "forkserver")),
        ("stale-workers", ("forkserver",)),
        ("resume-differs", ("forkserver",)),
    ]


@pytest.mark.parametrize(
    "make", [lambda: lifetime.LooksAhead(True, size=800), lambda: lifetime.short_stream(1608)]
)
def test_loss_of_under_one_percent_is_a_note(make):
    finding = only_finding(make)
    assert (finding.rule, finding.severity) == ("missing-samples", "note")


@pytest.mark.parametrize(
    ("target", "figures", "cause"),
    [
        (lifetime.counts_prefetched, "16 were lost and 0 repeated", "prefetched"),
        (lifetime.Positioned, "0 were lost and 12 repeated", "main process's copy"),
        ("fixtures.lifetime:skipping(seeded=False)", "Of the 96 samples", "another order"),
    ],
)
def test_resume_says_how_many_and_why(target, figures, cause):
    detail = only_finding(target).detail
    assert figures in detail and cause in detail


@pytest.mark.parametrize(
    ("slip", "said"),
    [
        ("twice", "0 were lost and 12 repeated"),
        ("next epoch", "12 were lost and 0 repeated"),
        ("last step", "The 48 samples of the saved epoch came again"),
    ],
)
def test_resumes_as_jobs_make_them(slip, said):
    finding = only_finding(lambda: lifetime.Resumable(slip))
    assert (finding.rule, finding.start_methods) == ("resume-differs", ("none", "fork"))
    assert said in finding.detail


def test_resumes_at_the_end_of_a_long_epoch_are_said_to_be_left_out():
    report = check(lambda: lifetime.skipping(seeded=True, size=10**6))
    assert report.findings == () and "at an epoch's last step" in " ".join(report.not_checked)


def test_buffer_that_is_not_saved_loses_samples_without_workers():
    report = check(lambda: lifetime.Positioned(buffer=10), start_methods="none")
    assert "10 were lost" in report.findings[0].detail
    assert "shuffle buffer" in report.findings[0].detail


@needs_fork
def test_live_object_keeps_its_epoch_also_in_shared_memory():
    plain, shared = lifetime.Scheduled(), lifetime.SharedEpoch()
    assert alarms(check(lifetime.persistent(plain))) == {("stale-workers", "dataset.epoch")}
    report = check(lifetime.persistent(shared))
    assert (plain.epoch, shared.epoch.value, report.findings) == (0, 7, ())
    assert "could write to your shared memory" not in " ".join(report.not_checked)


IN_A_MANAGER = """
import multiprocessing, loaderdoctor
from fixtures import lifetime

dataset = lifetime.SharedEpoch()
with multiprocessing.get_context("fork").Manager() as manager:
    dataset.epoch = manager.Value("i", 7)
    report = loaderdoctor.check(lifetime.persistent(dataset), start_methods="fork")
    print(dataset.epoch.value, report.findings, *report.not_checked)
"""


@needs_fork
def test_live_object_whose_epoch_is_in_a_manager_gets_no_second_epoch():
    printed = subprocess.check_output([sys.executable, "-c", IN_A_MANAGER], cwd=ROOT, text=True)
    assert printed.startswith("7 ()") and "could write to your shared memory" in printed


def test_live_loader_keeps_its_running_workers_and_their_batches():
    endless = lifetime.Endless(range(32), 4, num_workers=2)
    (loader,) = check(endless).loaders
    assert loader.as_written == () and "its workers are running already" in loader.remarks[0]
    assert [number for batch in endless for number in batch.tolist()] == list(range(32))


def test_loader_with_a_start_method_of_its_own_gets_a_stand_in_under_others():
    def make():
        return lifetime.Merges(Numbers(), 4, num_workers=2, multiprocessing_context="spawn")

    (loader,) = check(make).loaders
    assert loader.as_written == ("none",) and "as it asks for spawn" in loader.remarks[1]


def test_overridden_batch_size_is_the_one_that_is_resumed():
    (finding,) = check(lifetime.Positioned, batch_size=2).findings
    assert "0 were lost and 6 repeated" in finding.detail


def test_own_code_that_fails_only_with_workers():
    finding = only_finding("fixtures.lifetime:needs_no_workers")
    assert (finding.rule, finding.start_methods) == ("worker-crash", ("fork",))
    assert "_dataset_fetcher" in finding.source.code


def test_own_code_that_hangs_in_our_copy_is_not_a_finding(write_module):
    module = write_module(
        "import threading, torch\n"
        "class Waits(torch.utils.data.DataLoader):\n"
        "    def __iter__(self): threading.Event().wait()\n"
        "def build(): return Waits(range(8))"
    )
    report = check(module.build, patience=1)
    assert report.findings == () and "a copy of it hung" in report.loaders[0].remarks[0]


def test_script_with_a_model_and_two_loaders(tmp_path):
    script = """
        import torch
        from fixtures.lifetime import Endless, LooksAhead, Scheduled
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if __name__ == "__main__":
            train_loader = Endless(Scheduled(), 4, num_workers=2)
            val_loader = LooksAhead(faulty=True)
            for epoch in range(3):
                train_loader.dataset.set_epoch(epoch)
                for batch in train_loader:
                    model(batch).sum().backward()
                    open("trained", "w").close()
    """
    _, report = check_script(tmp_path, script)
    assert found(report) == [("stale-workers", "dataset.epoch"), ("missing-samples", "loader")]
    assert not (tmp_path / "trained").exists()
