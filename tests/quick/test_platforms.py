"""What only Windows, macOS or a new Python would give us, as they are known to write it."""

import subprocess
import sys
from dataclasses import replace

import pytest

from loaderdoctor.checking.planning.platforms import without_macos_aborts
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.code import Error
from loaderdoctor.model.saved import read_evidence
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.process import stacks
from loaderdoctor.rules.verdicts import conclude
from loaderdoctor.targets.spec import parse_spec
from tests.quick.test_recorded_evidence import BLANK, FOLDER
from tests.support import environment

RECORDED = read_evidence(FOLDER / "unpicklable.json")


def runs_with(events_by_method, **loader):
    return [
        replace(
            run, events=events_by_method.get(run.method, ()), loader=replace(run.loader, **loader)
        )
        for run in RECORDED.runs
    ]


@pytest.mark.parametrize(
    "failure",
    [
        evidence.WorkerFailed(
            Error("OSError", '[WinError 1455] ... Error loading "cufft64_11.dll"'), stages.MAIN
        ),
        evidence.SendFailed(
            Error("RuntimeError", "Couldn't open shared file mapping: <t_1>, error code: <1455>"),
            (),
        ),
    ],
)
def test_error_1455_is_blamed_on_the_paging_file(failure):
    runs = runs_with({"spawn": (evidence.Launched(8), failure)})
    (finding,) = conclude(BLANK, replace(RECORDED, runs=tuple(runs))).findings
    assert (finding.rule, finding.start_methods) == ("shm-too-small", ("spawn",))
    assert "paging file is too small for 8 workers" in finding.message


@pytest.mark.parametrize(
    ("methods", "pinned", "is_excused"),
    [(["fork"], None, True), (["fork"], "fork", False), (["fork", "spawn"], None, False)],
)
def test_abort_after_a_fork_on_macos(methods, pinned, is_excused):
    abort = evidence.Died(0, stages.SAMPLE, "0", (), "SIGABRT")
    runs = without_macos_aborts(runs_with(dict.fromkeys(methods, (abort,)), pinned_method=pinned))
    assert [run.method for run in runs if run.skipped] == (["fork"] if is_excused else [])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r'"C:\data\train"', r"C:\data\train"),
        (r"'C:\Users\nina\'", "C:\\Users\\nina\\"),
        (r'"C:\\data\\train"', r"C:\data\train"),
        (r'r"C:\data\train"', r"C:\data\train"),
        (r'"\t"', "\t"),
    ],
)
def test_windows_path_in_a_target_is_taken_as_typed(typed, meant):
    assert parse_spec(f"data:Rows({typed}, 'x')").arguments == (meant, "x")


def test_address_in_upper_case_is_left_out_whole():
    error = ValueError("<function f at 0x000001D4C5F3E0C0> is lost")
    assert describe_error(error).message == "<function f> is lost"


def test_stack_of_a_handled_exception_is_not_the_crash(tmp_path):
    (tmp_path / "7.stack").write_text(
        "Windows fatal exception: code 0x8001010d\n\n"
        '  File "dialog.py", line 1 in show\n'
        "Windows fatal exception: access violation\n\n"
        '  File "rows.py", line 2 in read\n'
    )
    assert [frame.function for frame in stacks.read_stack(tmp_path, 7)] == ["read"]


def test_worker_of_a_command_can_import_our_code_before_multiprocessing(tmp_path):
    """On Windows, a spawned worker has imported no resource tracker by then."""
    code = "import loaderdoctor.probe.command.entry, loaderdoctor.probe.workers"
    variables = environment(LOADERDOCTOR_SESSION=str(tmp_path))
    assert subprocess.run([sys.executable, "-c", code], env=variables).returncode == 0
