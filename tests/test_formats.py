"""Saved reports, and each format of them."""

import contextlib
import dataclasses
import json
import os
import re
import resource
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from torch.utils.data import DataLoader

import loaderdoctor
from fixtures.faulty import Corrupt, EndsEarly, Slow
from loaderdoctor.model.code import Frame
from loaderdoctor.model.points import Point
from loaderdoctor.model.report import Part
from loaderdoctor.model.saved import from_json
from loaderdoctor.model.throughput import Stage
from loaderdoctor.render.files import FORMATS, rendered
from tests.support import COMMAND, ROOT, cli

SAMPLE = ROOT / "tests" / "samples" / "report-v1.json"
HOSTILE = "<script>alert(1)</script> [/red] \n::error::x ##[error] \x1b[2J\x00 größe 数据 \udc80"


@pytest.fixture(scope="module")
def hostile():
    report = loaderdoctor.load(SAMPLE)
    texts = dict.fromkeys(("path", "message", "fix", "detail", "symptom", "fix_code"), HOSTILE)
    source = Frame(HOSTILE, 1, HOSTILE, HOSTILE)
    finding = dataclasses.replace(report.findings[0], **texts, source=source, stack=(source,) * 2)
    return dataclasses.replace(report, target=HOSTILE, findings=(finding,))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_version_1_sample_opens_whole():
    reopened = json.loads(rendered(loaderdoctor.load(SAMPLE), "json"))
    assert holds(reopened, json.loads(SAMPLE.read_text()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_report_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "saved.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert loaderdoctor.load(tmp_path / "saved.json") == loaderdoctor.load(SAMPLE)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda text: text[:500], "is cut off"),
        (lambda text: '{"name": "package"}', "not a loaderdoctor report"),
        (lambda text: "[]", "not a loaderdoctor report"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "Upgrade"),
        (lambda text: text.replace('"count": 1', '"count": "1"'), "findings[0].count"),
    ],
)
def test_unreadable_report_gets_one_line(damage, expected, tmp_path):
    (tmp_path / "saved.json").write_text(damage(SAMPLE.read_text()))
    done = cli("show", tmp_path / "saved.json")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert expected in done.stderr


def test_show_renders_what_was_saved():
    done = cli("show", SAMPLE)
    assert (done.returncode, done.stdout) == (1, repr(loaderdoctor.load(SAMPLE)))
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_two_reports_side_by_side(tmp_path):
    report = loaderdoctor.load(SAMPLE)
    mac = dataclasses.replace(report.environment, platform="macOS arm64")
    dataclasses.replace(report, environment=mac, findings=()).save(tmp_path / "mac.json")
    shown = cli("show", SAMPLE, tmp_path / "mac.json").stdout
    assert re.search(r"^\* platform +Linux x86_64 +macOS arm64$", shown, re.MULTILINE)
    assert re.search(r"^The same in both: .*Python", shown, re.MULTILINE)
    assert re.search(r"\* unpicklable dataset\S+\s+error +-$", shown, re.MULTILINE)
    assert max(map(len, shown.splitlines())) <= 80
    assert (
        "macOS arm64" in cli("show", SAMPLE, tmp_path / "mac.json", "--output-format=html").stdout
    )


def test_failed_write_leaves_the_earlier_file_whole(tmp_path):
    (file := tmp_path / "report.html").write_text("earlier")
    done = subprocess.run(
        [*COMMAND, "show", SAMPLE, "--output-file", file],
        cwd=ROOT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Cannot write" in done.stderr) == (2, True)
    assert (file.read_text(), os.listdir(tmp_path)) == ("earlier", ["report.html"])


@pytest.mark.parametrize("name", FORMATS)
def test_no_format_passes_control_characters(hostile, name):
    assert not re.search("[\x00\x1b\udc80]", rendered(hostile, name))


def test_hostile_text_stays_text(hostile):
    assert "[/red]" in rendered(hostile, "text") and "größe 数据" in rendered(hostile, "text")
    assert json.loads(rendered(hostile, "json"))["findings"][0]["path"] == HOSTILE
    assert "<script>" not in rendered(hostile, "html") + hostile._repr_html_()
    annotation, summary = rendered(hostile, "github").splitlines()
    assert annotation.startswith("::error file=") and summary.startswith("::notice ")
    assert "::error::x" in annotation.split("::", 2)[2] and "##[" not in annotation
    failure = ElementTree.fromstring(rendered(hostile, "junit")).find(".//failure")
    assert "<script>" in failure.text and "数据" in failure.text


def test_junit_has_a_case_for_each_start_method():
    suite = ElementTree.fromstring(rendered(loaderdoctor.load(SAMPLE), "junit"))[0]
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert (suite.get("tests"), suite.get("failures"), failed) == (
        "5",
        "2",
        ["spawn", "forkserver"],
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_html_in_a_browser_in_both_themes(hostile, tmp_path):
    from playwright.sync_api import sync_playwright

    report = loaderdoctor.load(SAMPLE)
    report.save(tmp_path / "report.html")
    hostile.save(tmp_path / "hostile.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, colours = [], set()
        page.on("request", lambda request: requests.append(request.url))
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.goto((tmp_path / "report.html").as_uri())
            assert page.inner_text("h2") == "Fails under spawn and forkserver"
            assert page.locator(".methods .badge").all_inner_texts() == ["ok", "ok", "fail", "fail"]
            assert "culprit" in page.inner_text(".parts .marked")
            assert report.findings[0].source.code in page.inner_text(".finding.error")
            assert page.locator("svg g").count() == page.locator(".points tr").count() - 1
            assert page.locator("svg .chosen").count() == 1
            assert page.inner_text(".points .marked").split()[0] == str(report.recommended.workers)
            assert page.locator(".stages tr").count() == len(report.benchmark.stages)
            colours.add(page.evaluate("getComputedStyle(document.querySelector('h2')).color"))
        page.goto((tmp_path / "hostile.html").as_uri())
        assert page.locator("script").count() == 0
        assert "<script>alert(1)</script>" in page.inner_text(".claim")
    assert len(colours) == 2
    assert all(url.startswith("file:") for url in requests)


def test_htm_is_html_and_sorted_keys_change_nothing(tmp_path):
    (report := loaderdoctor.load(SAMPLE)).save(tmp_path / "r.htm")
    assert (tmp_path / "r.htm").read_text().startswith("<!DOCTYPE html>")
    (tmp_path / "sorted.json").write_text(
        json.dumps(json.loads(SAMPLE.read_text()), sort_keys=True)
    )
    verdicts = loaderdoctor.load(tmp_path / "sorted.json").loaders[0].start_methods
    assert list(verdicts) == list(report.loaders[0].start_methods)


def figures_in(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder[:2]):
        if isinstance(value, (dict, list)):
            yield from figures_in(value)
        elif type(value) in (int, float):
            yield holder, key


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_any_figure_may_be_missing_or_is_refused_by_name(missing):
    document = json.loads(SAMPLE.read_text())
    opened = 0
    for holder, key in list(figures_in(document)):
        value, holder[key] = holder[key], missing
        with contextlib.suppress(loaderdoctor.UsageError):
            report = from_json(json.dumps(document))
            assert all(rendered(report, name) for name in FORMATS)
            opened += 1
        holder[key] = value
    assert opened > 10


def test_github_names_files_from_the_top_of_the_checkout(monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(ROOT))
    monkeypatch.chdir(ROOT / "docs")
    assert " file=docs/fixtures/" in rendered(loaderdoctor.load(SAMPLE), "github")


def test_comparison_tells_ignored_from_fixed_and_noise_from_change(tmp_path):
    for name, dataset, ignore in (("a", EndsEarly(), ()), ("b", Corrupt(bad=[6]), "sample-fails")):
        report = loaderdoctor.check(DataLoader(dataset, 4), start_methods="fork", ignore=ignore)
        point = Point(2, samples_per_second=39.1 + 0.1 * bool(ignore), interval=(38, 40))
        dataclasses.replace(report, points=(point,)).save(tmp_path / f"{name}.json")
    shown = cli("show", "a.json", "b.json", cwd=tmp_path).stdout
    assert shown.startswith("a.json against b.json")
    assert re.search(r"sample-fails dataset\[6\] +error +ignored", shown)
    assert re.search(r"dataset +EndsEarly +Corrupt", shown)
    assert re.search(r"^  2 workers +39.1 \+-1 +39.2 \+-1$", shown, re.MULTILINE)


def test_fine_parts_are_folded_and_slow_stages_come_first():
    report = loaderdoctor.load(SAMPLE)
    (loader,) = report.loaders
    paths = [f"dataset.transform.transforms[2].operations[{n}].function" for n in range(45)]
    parts = (loader.parts[0], *(Part(path, "Op", 1, "ok", 10, 0) for path in paths))
    stages = tuple(Stage(path, "Op", n / 1000) for n, path in enumerate(paths))
    finding = dataclasses.replace(report.findings[0], rule="duplicate-rng", path=f"{paths[3]}.rng")
    shown = repr(
        dataclasses.replace(
            report,
            loaders=(dataclasses.replace(loader, parts=parts),),
            findings=(finding,),
            benchmark=dataclasses.replace(report.benchmark, stages=stages),
        )
    )
    assert "44 other parts" in shown and re.search(r"\[3\].function +Op +duplicate-rng", shown)
    assert shown.index(paths[44]) < shown.index(paths[43]) and "39 quicker stages" in shown


def test_noise_comes_first_and_no_advice_is_firm():
    report = loaderdoctor.load(SAMPLE)
    noise = {"noisy": True, "notes": ("Too noisy to tell: other programs used 90% of the cores.",)}
    benchmark = dataclasses.replace(report.benchmark, **noise)
    report = dataclasses.replace(
        report, loaders=(), findings=(), start_methods={}, benchmark=benchmark
    )
    for shown in (repr(report), report._repr_html_().partition("</style>")[2]):
        assert shown.index("Too noisy") < shown.index("samples/s")
        assert "Best guess" in shown and "Use" not in shown and "The limit is" not in shown


def test_python_users_are_told_keywords():
    report = loaderdoctor.check(Slow(seconds=600, bad=[]), start_methods="none", patience=0.5)
    assert "raise `patience`" in report.findings[0].fix and "--" not in report.findings[0].fix
