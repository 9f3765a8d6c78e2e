import pytest

import loaderdoctor
from fixtures.faulty import EndsEarly

SETTINGS = """
[tool.loaderdoctor]
start-methods = ["fork"]
ignore = ["sample-fails:dataset[6]"]
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_settings_apply_and_ignored_findings_are_counted(settings, encoding, newline):
    settings.write_text(SETTINGS, encoding, newline=newline)
    report = loaderdoctor.check(EndsEarly())
    assert (report.ok, report.ignored, report.start_methods["spawn"]) == (True, 1, "skipped")
    assert "(1 ignored)" in repr(report)


def test_arguments_win_and_a_path_ignores_only_that_path(settings):
    settings.write_text(SETTINGS)
    assert not loaderdoctor.check(EndsEarly(), ignore="sample-fails:dataset[7]").ok
    assert loaderdoctor.check(EndsEarly(), ignore="sample-fails:dataset[*]").ok


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('start-method = ["fork"]', "Did you mean 'start-methods'"),
        ('ignore = ["unpickleable"]', "Did you mean 'unpicklable'"),
        ('fail-on = "warn"', "Did you mean 'warning'"),
        ("ignore = [1]", "must be a list of strings"),
        ("ignore = [", "Cannot read"),
    ],
)
def test_mistake_names_the_near_match(settings, line, expected):
    settings.write_text(f"[tool.loaderdoctor]\n{line}\n")
    with pytest.raises(loaderdoctor.UsageError, match=expected) as raised:
        loaderdoctor.check(EndsEarly())
    assert str(settings) in str(raised.value)
