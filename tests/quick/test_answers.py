"""A report opens with what is wrong, and ends with the command to run next."""

import importlib
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

import loaderdoctor
from loaderdoctor.model.code import Frame
from loaderdoctor.model.repairs import Declined, Fixing, Repair
from loaderdoctor.model.throughput import Stage
from loaderdoctor.model.watched import Epochs, Watched, WatchedLoader
from loaderdoctor.render import comparison, phrases, text
from loaderdoctor.render.headline import headline
from loaderdoctor.render.next_step import next_step
from loaderdoctor.render.phrases import scope
from loaderdoctor.render.repairs import outcome
from loaderdoctor.repairing.moved_lines import with_lines_moved
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.targets.edited_modules import edited_modules
from loaderdoctor.targets.roles import labels_meant_by, short_name
from tests.support import ROOT

SAVED = loaderdoctor.load(ROOT / "tests" / "samples" / "report-v1.json")
FAULTY = replace(SAVED, target_words=("data:Rows",), benchmark=None, recommended=None, points=())
HEALTHY = replace(
    FAULTY, findings=(), start_methods=dict.fromkeys(SAVED.start_methods, "ok"), loaders=()
)
REPAIR = Repair("unpicklable", "dataset.lock", "", safe=True, fault="dataset.lock cannot be sent")


def watched(exit_code=0, wait_share=0.01):
    epochs = (Epochs(0, 0, 10, wait_share, 1.0, 0),)
    loader = WatchedLoader(
        "train.py:3 loader", "Rows", None, 2, "fork", 10, wait_share, 60 * wait_share, epochs, ()
    )
    loader = replace(loader, starves_training=wait_share > 0.1)
    words = ("--", "python", "train.py")
    job = Watched(1.0, exit_code, (loader,))
    return replace(HEALTHY, start_methods={}, target_words=words, watched=job)


def test_text_opens_with_the_fault_and_ends_with_a_command():
    findings = tuple(replace(finding, has_remedy=True) for finding in FAULTY.findings)
    lines = text.render(replace(FAULTY, findings=findings)).splitlines()
    assert lines[0].startswith("Fails") and lines[2].startswith("error[")
    assert lines[-1].strip() == "loaderdoctor fix data:Rows"


def test_repair_that_is_not_written_is_not_green():
    proved = replace(HEALTHY, repairs=(REPAIR,), fixing=Fixing())
    assert headline(proved).tone == "fail" and REPAIR.fault in headline(proved).detail
    assert phrases.tally(proved) == "In the patched copy: no problems found."
    assert next_step(proved).command == "loaderdoctor fix --apply data:Rows"
    assert headline(replace(proved, fixing=Fixing(written=("data.py",)))).tone == "ok"


def test_repair_that_was_not_allowed_is_the_next_step():
    declined = Declined("unpicklable", "dataset.transform", "", needs_unsafe=True)
    report = replace(FAULTY, fixing=Fixing((declined,)))
    assert next_step(report).command == "loaderdoctor fix --unsafe data:Rows"


@pytest.mark.parametrize(
    ("report", "tone", "command"),
    [
        (watched(), "ok", "check"),
        (watched(exit_code=1), "fail", "watch"),
        (watched(wait_share=0.6), "warn", "bench --own-step"),
    ],
)
def test_watched_job_is_green_only_if_it_went_well(report, tone, command):
    assert headline(report).tone == tone
    assert next_step(report).command == f"loaderdoctor {command} -- python train.py"


def test_live_object_gets_a_call_in_python():
    report = replace(FAULTY, target_words=(), from_python=True)
    assert next_step(report).command == "loaderdoctor.check(...)"


def test_comparison_leads_with_findings_and_folds_what_is_the_same():
    compared = comparison.compare(FAULTY, HEALTHY, ("before", "after"))
    title, rows = compared.sections[0]
    assert title == "Findings" and rows[0].message == FAULTY.findings[0].message
    assert "Python" in [row.label for row in compared.same_setup]


def test_watched_jobs_are_compared_by_their_figures():
    compared = comparison.compare(watched(), watched(1, 0.6), ("before", "after"))
    differing = [row.label for _, rows in compared.sections for row in rows if row.differs]
    assert differing == ["exit code", "loader waiting"]


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("train.py:12 val_loader", "val_loader"),
        ("my scripts/a.py:3 loaders['val'] #2", "loaders.val-2"),
        ("bin/yolo:8 #2", "bin/yolo:8-2"),
        ("train", "train"),
    ],
)
def test_loader_has_a_name_that_can_be_typed(label, name):
    assert short_name(label) == name
    assert labels_meant_by(name, ["other.py:1 other", label]) == [label]


def test_line_is_followed_through_an_earlier_edit():
    path = Path("data.py").resolve()
    before = Project({}, {path: b"a = 1\nb = 2\nc = 3\n"})
    after = Project({path: b"import os\na = 1\nb = os.sep\nc = 3\n"}, before.originals)
    assert with_lines_moved(Frame("data.py", 3, "", ""), before, after).line == 4
    with pytest.raises(NoRepair):
        with_lines_moved(Frame("data.py", 2, "", ""), before, after)


def test_module_that_was_edited_after_its_import_is_noticed(write_module):
    module = write_module("class Rows:\n    def __len__(self):\n        return 1\n")
    assert module.__name__ not in edited_modules()
    file = Path(module.__file__)
    file.write_text(file.read_text().replace("1", "22"))
    os.utime(file, (time.time() + 2,) * 2)
    assert module.__name__ in edited_modules()
    importlib.reload(module)
    assert module.__name__ not in edited_modules()


def test_report_is_saved_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    SAVED.save("~/report.json")
    assert loaderdoctor.load(tmp_path / "report.json").findings == SAVED.findings


def test_check_that_cannot_vouch_for_the_job_is_not_green():
    of_command = replace(HEALTHY, target_words=("--", "python", "train.py"))
    for report in (
        replace(of_command, command_failed=True),
        replace(of_command, chosen_samples=("13",)),
    ):
        assert headline(report).tone != "ok"
        assert next_step(report).command == "loaderdoctor watch -- python train.py"


def test_fault_of_a_loader_that_fix_cannot_reach_is_left_to_the_user():
    finding = replace(FAULTY.findings[0], has_remedy=True, loader="train.py:9 test_loader")
    words = ("--", "python", "train.py")
    report = replace(FAULTY, findings=(finding,), target_words=words, command_loaders="all")
    assert next_step(report).command == "loaderdoctor check --loaders all -- python train.py"


def benchmarked(step, **advice):
    return replace(
        HEALTHY,
        start_methods={},
        target_words=("--", "python", "train.py"),
        benchmark=replace(SAVED.benchmark, step=step, noisy=False, speedup_notes=()),
        recommended=replace(SAVED.recommended, workers=24, keep=False, **advice),
    )


def test_workers_that_were_timed_without_a_step_are_not_advised():
    assert headline(benchmarked("a step of 50 ms")).title == "Use 24 workers"
    assert headline(benchmarked("")).title.startswith("With no training step")
    compared = comparison.compare(benchmarked(""), benchmarked("a step of 50 ms"), ("a", "b"))
    assert compared.warnings == ["Only b includes a training step, so follow its advice."]


@pytest.mark.parametrize("wait_share", [0.02, 0.6])
def test_benchmark_opens_with_the_slowest_stage_only_if_the_step_would_still_wait(wait_share):
    stages = (Stage("collate_fn", "", 0.1), Stage("dataset.transform", "Blur", 0.3))
    report = replace(
        SAVED,
        loaders=(),
        findings=(),
        start_methods={},
        points=tuple(replace(point, wait_share=wait_share) for point in SAVED.points),
        benchmark=replace(SAVED.benchmark, step="a step of 50 ms", noisy=False, stages=stages),
    )
    names_the_stage = "dataset.transform, with 75%" in headline(report).detail
    assert names_the_stage == (wait_share == 0.6)


@pytest.mark.parametrize(("persistent", "name"), [(True, "watch"), (False, "check")])
def test_persistent_workers_are_proved_by_watching_several_epochs(persistent, name):
    report = benchmarked("a step of 50 ms", persistent_workers=persistent)
    # The speed-up stands for a run after which no other benchmark is due.
    step = next_step(replace(report, speedups=(object(),)))
    assert step.command == f"loaderdoctor {name} -- python train.py"


def test_finding_in_one_loader_of_a_script_names_it_once():
    finding = replace(FAULTY.findings[0], loader="train.py:19 loader", start_methods=("spawn",))
    assert scope(finding) == "spawn; loader at train.py:19"


def test_launcher_is_shown_as_it_can_be_run_again():
    assert loaderdoctor.Command("./run.sh").shown_words == ("./run.sh",)


def test_interrupted_fix_does_not_say_that_there_is_nothing_to_repair():
    report = replace(FAULTY, fixing=Fixing(), repairs=(), interrupted=True)
    assert outcome(report) == "No file was changed."
