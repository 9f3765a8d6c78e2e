"""`bench --own-step` lets a script train a little. Its accuracy is in tools/bench_speedups.py."""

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
    assert {one.name for one in tmp_path.iterdir()} == {"old.pt", "logs", "train.py"}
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
