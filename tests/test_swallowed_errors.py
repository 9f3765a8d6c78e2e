"""Errors that a dataset hides, and exceptions that are only its control flow."""

import pytest
from torch.utils.data import Subset

import loaderdoctor
from fixtures import swallowing
from fixtures.swallowing import BAD, SIZE


def check(target):
    return loaderdoctor.check(target, start_methods="fork")


@pytest.mark.parametrize("make", swallowing.HIDING)
def test_hidden_samples_are_counted_and_named(make):
    (finding,) = (one for one in check(make).findings if one.rule == "errors-swallowed")
    assert (finding.severity, finding.start_methods) == ("warning", ("none", "fork"))
    assert f"{len(BAD)} of {SIZE} samples (12.5%)" in finding.message
    assert "OSError: image" in finding.detail and finding.source.code.startswith("except")
    named = ["dataset"] if make is swallowing.SkippingStream else [f"dataset[{at}]" for at in BAD]
    assert [finding.path, *finding.also_at] == named


@pytest.mark.parametrize("make", swallowing.RECOVERING)
def test_healthy_control_flow(make):
    assert check(make).findings == ()


def test_one_in_hundreds_is_a_note_also_behind_a_subset():
    (finding,) = check(Subset(swallowing.Recurses(), [5] * 300 + [19])).findings
    assert (finding.path, finding.severity) == ("dataset[300]", "note")
