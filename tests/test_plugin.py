import re

import pytest

import loaderdoctor
from fixtures.basic import Numbers
from loaderdoctor.testing import assert_throughput
from tests.support import ROOT

SUITE = """
from fixtures.basic import Numbers
from fixtures.faulty import EndsEarly
from loaderdoctor.testing import assert_worker_safe

def test_passes():
    assert assert_worker_safe(Numbers()).start_methods["spawn"] == "skipped"

def test_fails():
    assert_worker_safe(EndsEarly())

def test_ignores(loaderdoctor_check):
    loaderdoctor_check(EndsEarly(), ignore="sample-fails")

def test_each(loaderdoctor_check, loaderdoctor_start_method):
    loaderdoctor_check(Numbers())
"""


@pytest.fixture(autouse=True)
def fixtures_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def test_pass_fail_ignore_and_saved_reports(pytester):
    pytester.makepyfile(test_data=SUITE)
    result = pytester.runpytest_subprocess(
        "-v", "--loaderdoctor-start-method=fork", "--loaderdoctor-save=reports"
    )
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(
        ["*test_each[[]fork[]] PASSED*", "*error[[]sample-fails[]]*", "*Fix: *"]
    )
    assert not re.search(r"loaderdoctor/\w+\.py", result.stdout.str())
    saved = loaderdoctor.load(pytester.path / "reports" / "test_data.py-test_fails.json")
    assert saved.findings[0].path == "dataset[6]"


def test_ignore_option_under_xdist(pytester):
    pytester.makepyfile(test_data=SUITE)
    options = ("--loaderdoctor-start-method=fork", "--loaderdoctor-ignore=sample-fails")
    pytester.runpytest_subprocess("-n1", *options).assert_outcomes(passed=4)


def test_one_test_for_each_start_method(pytester):
    pytester.makepyfile("def test_each(loaderdoctor_start_method): pass")
    result = pytester.runpytest_subprocess("--collect-only", "-q")
    assert re.findall(r"\[(\w+)\]", result.stdout.str()) == ["fork", "spawn", "forkserver"]


def test_unused_plugin_is_silent_and_does_not_import_torch(pytester):
    pytester.makepyfile(
        "import sys\ndef test_light():\n"
        "    assert 'loaderdoctor.pytest_plugin' in sys.modules and 'torch' not in sys.modules"
    )
    result = pytester.runpytest_subprocess("-q")
    result.assert_outcomes(passed=1)
    assert "loaderdoctor" not in result.stdout.str() + result.stderr.str()


def test_assert_throughput_states_limit_and_measurement():
    quick = {"workers": 0, "budget": 0.5}
    assert assert_throughput(Numbers(), min_samples_per_second=1e-3, **quick).ok
    with pytest.raises(AssertionError, match="samples/s, below the minimum of 1,000,000,000"):
        assert_throughput(Numbers(), min_samples_per_second=10**9, **quick)
    with pytest.raises(AssertionError, match="keeps the step waiting"):
        assert_throughput(Numbers(), max_wait_share=0, step_ms=1, **quick)
    with pytest.raises(loaderdoctor.UsageError, match="needs a step"):
        assert_throughput(Numbers(), max_wait_share=0.1)
