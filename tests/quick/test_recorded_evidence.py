"""The rules, on evidence that `python -m tools.record_evidence` took from their manual pages."""

from dataclasses import replace
from pathlib import Path

import pytest

from loaderdoctor.machine.environment import describe_environment
from loaderdoctor.model import evidence, harms
from loaderdoctor.model.report import Report
from loaderdoctor.model.saved import read_evidence
from loaderdoctor.render import text
from loaderdoctor.render.headline import headline
from loaderdoctor.rules.verdicts import conclude
from tests.support import alarms

FOLDER = Path(__file__).with_name("evidence")
BLANK = Report("recorded", describe_environment())


def judged(rule, kind=(), loader=None, **changes):
    """With `changes` made to each event of one `kind`, and those in `loader` to the loader."""

    def changed(run):
        events = (
            replace(event, **changes) if isinstance(event, kind) else event for event in run.events
        )
        return replace(run, events=tuple(events), loader=replace(run.loader, **loader or {}))

    recorded = read_evidence(FOLDER / f"{rule}.json")
    return conclude(BLANK, replace(recorded, runs=tuple(map(changed, recorded.runs))))


@pytest.mark.parametrize("rule", sorted(file.stem for file in FOLDER.glob("*.json")))
def test_fault_is_one_rules_finding_and_its_consequences_are_none(rule):
    assert {name for name, _ in alarms(judged(rule))} == {rule}


@pytest.mark.parametrize(
    ("rule", "kind", "harmless"),
    [
        ("memory-leak", harms.Leaked, {"per_sample": 100.0}),
        ("copy-on-read", harms.CopiedOnRead, {"object_bytes": 10**6}),
        ("mutation-lost", harms.Mutated, {"seconds": (0.001, 0.001)}),
        ("outlier-batch", harms.BatchSizes, {"sizes": [10**6] * 20 + [5 * 10**6]}),
        ("large-pickle", evidence.RoundTrip, {"pickled_bytes": 10**7}),
        ("duplicate-samples", harms.EpochCompared, {"duplicates": 0}),
    ],
)
def test_same_evidence_below_the_rules_threshold_is_no_finding(rule, kind, harmless):
    assert rule not in {finding.rule for finding in judged(rule, kind, **harmless).findings}


@pytest.mark.parametrize(
    ("rule", "loader"),
    [("unpicklable", {"pinned_method": "fork"}), ("repeated-epoch", {"for_training": False})],
)
def test_fault_that_cannot_harm_this_loader_is_a_note(rule, loader):
    assert [finding.severity for finding in judged(rule, loader=loader).findings] == ["note"]


def test_unused_start_method_that_failed_is_not_said_to_work():
    report = judged("unpicklable", loader={"pinned_method": "fork"})
    assert report.ok and report.start_methods["forkserver"] == "ok"
    assert headline(report).title == "Not checked with workers"
    assert "forkserver  see note" in text.render(report)


def test_start_method_that_was_not_run_gets_no_ok():
    verdicts = {"none": "ok", "fork": "skipped", "spawn": "skipped", "forkserver": "fail"}
    assert judged("unpicklable").start_methods == verdicts
