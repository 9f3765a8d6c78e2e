"""`bench --own-step` lets a script train a little. Its accuracy is in tools/bench_own_step.py."""

import json
import re
import sys
import textwrap

import pytest

from tests.support import check_script, cli

SCRIPT = """
import os, time, torch
from torch.utils.data import DataLoader

os.makedirs("logs", exist_ok=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
train_loader = DataLoader(torch.rand({samples}, 4), 2)
val_loader = DataLoader(torch.rand(20, 4), 2)
with torch.no_grad():
    for batch in val_loader:
        model(batch)
for step, batch in enumerate(train_loader):
    model(batch).mean().backward()
    optimizer.step()
    time.sleep(0.02)
    print(step, file=open("logs/steps.log", "a"), flush=True)
    {each_step}
torch.save(model.state_dict(), "final.pt")
"""
FLAGS = "--own-step", "--workers=0", "--budget=1"
SAVES = {
    "torch.save": "torch.save(model.state_dict(), 'old.pt')",
    "through a file": "step == 12 and torch.save(1, open('old.pt', 'wb'))",
    "by renaming": "step == 12 and (torch.save(1, 'partial'), os.replace('partial', 'old.pt'))",
    "removing": "step == 12 and os.remove('old.pt')",
}


@pytest.mark.parametrize("how", SAVES)
def test_steps_are_bounded_and_no_checkpoint_is_touched(how, tmp_path):
    (tmp_path / "old.pt").write_text("kept")
    (logs := tmp_path / "logs").mkdir()
    script = SCRIPT.format(samples=1000, each_step=SAVES[how])
    code, report = check_script(
        tmp_path, script, *FLAGS, command="bench", LOADERDOCTOR_WRITABLE=str(logs)
    )
    assert code == 0 and report["own_step"]["milliseconds"] >= 20
    assert (
        "its own" in report["benchmark"]["step"]
        and report["points"][0]["seconds_per_batch"] >= 0.02
    )
    assert len((logs / "steps.log").read_text().split()) <= 45
    assert {file.name for file in tmp_path.iterdir()} == {"old.pt", "logs", "train.py"}
    assert (tmp_path / "old.pt").read_text() == "kept"


@pytest.mark.parametrize(
    ("samples", "code", "words"), [(20, 0, "The script's step takes"), (4, 2, "its epoch ended")]
)
def test_short_epoch_never_ends_and_the_run_is_announced(samples, code, words, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent(SCRIPT.format(samples=samples, each_step=""))
    )
    done = cli("bench", *FLAGS, "--", sys.executable, "train.py", cwd=tmp_path)
    assert (done.returncode, words in done.stdout + done.stderr) == (code, True)
    assert (
        done.stderr.startswith("The command will now train")
        and not (tmp_path / "final.pt").exists()
    )


def test_only_a_command_has_a_step():
    done = cli("bench", "fixtures.basic:Numbers", "--own-step")
    assert (done.returncode, "Only a command" in done.stderr) == (2, True)


STARVED = """
import os, time, torch
from torch.utils.data import DataLoader, get_worker_info

class Slow:
    def __len__(self):
        return 9999

    def __getitem__(self, index):
        time.sleep(0.04)
        return torch.ones(4)

{setup}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = iter(train_loader)
for step in range(12):
    for batch in [next(batches) for _ in range({accumulate})]:
        model(batch).mean().backward()
    {each_step}
"""


def starved(folder, setup="train_loader = DataLoader(Slow())", accumulate=1, each_step=""):
    script = STARVED.format(setup=setup, accumulate=accumulate, each_step=each_step)
    flags = "--own-step", "--workers=0,4", "--budget=3"
    code, report = check_script(folder, script, *flags, command="bench")
    assert code == 0
    return report


def test_advice_is_confirmed_in_the_loop_and_leads_the_report(tmp_path):
    report = starved(tmp_path, each_step="step == 0 and time.sleep(2)")
    assert report["own_step"]["milliseconds"] < 200  # The slow first step is no part of it.
    assert report["confirmed"]["gain"] > 1 and len(report["confirmed"]["gains"]) >= 2
    assert report["recommended"]["workers"] == 4
    (tmp_path / "report.json").write_text(json.dumps(report))
    shown = cli("show", "report.json", cwd=tmp_path).stdout
    assert shown.startswith("Use 4 workers\n")
    assert re.search(r"\n\n[\d.]+x faster in your own loop, with num_workers=4\n", shown)


@pytest.mark.parametrize(
    ("each_step", "problem"),
    [
        ("time.sleep(0.1 * train_loader.num_workers / 4)", None),
        ("assert not train_loader.num_workers", "AssertionError"),
    ],
)
def test_advice_that_the_loop_does_not_confirm_is_withdrawn(each_step, problem, tmp_path):
    report = starved(tmp_path, each_step=each_step)
    confirmed, advice = report["confirmed"], report["recommended"]
    assert confirmed["withdrawn"] and confirmed["arguments"] == "num_workers=4"
    assert (advice["workers"], advice["keep"]) == (0, True)
    assert problem in confirmed["problem"] if problem else confirmed["gain"] < 1.05


def test_loader_that_cannot_be_given_settings_says_so(tmp_path):
    setup = """
class Stubborn(DataLoader):
    num_workers = property(lambda self: 0, lambda self, count: None)

train_loader = Stubborn(Slow())
"""
    report = starved(tmp_path, setup)
    assert "cannot be given other settings" in report["confirmed"]["problem"]
    assert report["recommended"]["workers"] == 4 and not report["confirmed"]["withdrawn"]


def test_loop_that_fetches_many_batches_before_it_trains_is_timed(tmp_path):
    script = STARVED.format(setup="train_loader = DataLoader(Slow())", accumulate=16, each_step="")
    _, report = check_script(tmp_path, script.replace("0.04", "0"), *FLAGS, command="bench")
    assert report["own_step"]["batches_per_step"] == 16
    assert report["points"][0]["windows"][0]["batches"] % 16 == 0


def test_loader_that_the_loop_waits_for_most_is_tuned(tmp_path):
    setup = """
labeled, unlabeled = DataLoader(torch.rand(999, 4)), DataLoader(Slow())
train_loader = (first + second for first, second in zip(labeled, unlabeled))
"""
    report = starved(tmp_path, setup)
    assert report["own_step"]["loader"].endswith(" unlabeled")
    assert len(report["own_step"]["other_wait_shares"]) == 1
    assert report["recommended"]["workers"] == 4 and report["confirmed"]["gain"] > 1


STATISTICS_FIRST = """
import time, torch

loader = torch.utils.data.DataLoader(torch.rand(200, 4), 2)
mean = sum(batch.mean() for batch in loader) / len(loader)
model = torch.nn.Linear(4, 1)
if {trains}:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in loader:
        model(batch - mean).mean().backward()
        time.sleep(0.02)
"""


@pytest.mark.parametrize("trains", [True, False])
def test_pass_before_training_is_timed_only_if_no_training_follows(trains, tmp_path):
    script = STATISTICS_FIRST.format(trains=f"bool({trains})")
    _, report = check_script(tmp_path, script, *FLAGS, command="bench")
    assert report["own_step"]["has_backward_pass"] == trains
    assert report["own_step"]["milliseconds"] >= (20 if trains else 0)


def test_loop_in_which_no_backward_pass_is_seen_says_so(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "optimizer = torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), 0.01)\n"
        "for batch in torch.utils.data.DataLoader(range(50)): pass\n"
    )
    done = cli("bench", "--own-step", "--", sys.executable, script)
    assert done.returncode == 2
    assert "no backward pass was seen" in done.stderr and "--step-ms" in done.stderr


def test_trials_read_samples_that_no_earlier_run_has_cached(tmp_path):
    (cache := tmp_path / "cache").mkdir()
    script = STARVED.format(setup="train_loader = DataLoader(Slow())", accumulate=1, each_step="")
    script = script.replace(
        "time.sleep(0.04)",
        "os.path.exists(at := f'cache/{index}') or time.sleep(0.04); open(at, 'w').close()",
    )
    flags = "--own-step", "--workers=0,4", "--budget=3"
    _, report = check_script(
        tmp_path, script, *flags, command="bench", LOADERDOCTOR_WRITABLE=str(cache)
    )
    assert report["recommended"]["workers"] == 4 and report["confirmed"]["gain"] > 1


def test_workers_that_repeat_a_stream_are_not_advised(tmp_path):
    setup = """
class Unsharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(200):
            time.sleep(0.02)
            yield torch.full((4,), float(index))

train_loader = DataLoader(Unsharded())
"""
    script = STARVED.format(setup=setup, accumulate=1, each_step="")
    code, report = check_script(tmp_path, script, "--workers=0,4", "--budget=3", command="bench")
    assert (code, report["findings"][0]["rule"]) == (1, "duplicate-samples")
    assert report["recommended"]["workers"] == 0
    assert report["recommended"]["instead_of"].startswith("num_workers=4")
