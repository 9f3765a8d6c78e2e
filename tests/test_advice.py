"""The arithmetic of advice and forecasts, on windows that are written out rather than timed."""

import dataclasses
import random
import subprocess
import sys

import pytest

from loaderdoctor.machine import limits
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.report import Environment
from loaderdoctor.model.throughput import Settings, Window
from loaderdoctor.throughput.advice import recommend
from loaderdoctor.throughput.benchmark import thread_findings
from loaderdoctor.throughput.forecast import Forecaster
from loaderdoctor.throughput.replay import Model
from loaderdoctor.throughput.statistics import summarise

GB = 10**9


def loader(batches=100_000):
    return LoaderFound(0, "", "Data", "map", 8 * batches, batches, 8, 0, 2, False, False, None)


def point(workers, pace, *, fetch=0.18, cpu=0.0, main=0.0, step=0.0, copy=0.0, start=0.0, of=None):
    window = Window(
        settings=Settings(workers),
        seconds=30 * pace,
        samples=(80, 80, 80),
        arrivals=(10 * pace, 20 * pace, 30 * pace),
        batches=30,
        fetch_seconds=(fetch,) * 30,
        worker_cpu_seconds=cpu,
        helper_cpu_seconds=0,
        main_cpu_seconds=main,
        step_seconds=step,
        copy_seconds=copy,
        first_batch_seconds=fetch + start,
        live_workers=workers,
        main_memory_bytes=GB,
        worker_memory_bytes=workers * GB,
        shared_memory_bytes=0,
        batch_bytes=GB // 10,
        disk_bytes=0,
        other_cpu_share=0,
        steady=True,
        reread=False,
    )
    return summarise(window.settings, [window], of or loader())


def advise(points, current=0, of=None):
    return recommend(points, Settings(current), of or loader(), Model.fit(points, 2), cores=2)


def test_fewest_workers_within_five_percent():
    paces = {0: 0.23, 3: 0.06, 4: 0.052, 8: 0.05}
    advice = advise([point(count, pace, step=0.05) for count, pace in paces.items()])
    assert (advice.arguments, advice.bottleneck) == ("num_workers=4", "step")
    assert advice.gain == pytest.approx(0.23 / 0.052, rel=0.01)


@pytest.mark.parametrize(
    ("bottleneck", "measured"),
    [
        ("cores", point(2, 0.09, cpu=0.18)),
        ("storage", point(2, 0.09, cpu=0.01)),
        ("main process", point(8, 0.03, main=0.029)),
        ("transfer", point(8, 0.03, copy=0.029)),
        ("workers", point(1, 0.18, cpu=0.18)),
    ],
)
def test_names_what_binds(bottleneck, measured):
    assert advise([measured]).bottleneck == bottleneck


def test_zero_workers_and_no_problem_are_valid_answers():
    assert "Use 0 workers" in advise([point(0, 0.01, fetch=0.01), point(2, 0.02)]).explanation
    fed = [point(4, 0.05, step=0.05), point(8, 0.05, step=0.05)]
    assert "not your problem" in advise(fed, current=8).explanation


def test_slow_start_on_a_short_epoch_calls_for_persistent_workers():
    short = loader(batches=20)
    advice = advise([point(2, 0.09, start=5, of=short)], of=short)
    assert (advice.persistent_workers, advice.bottleneck) == (True, "start-up")


def test_replay_knows_that_uneven_batches_need_more_than_the_mean_says():
    even = Model.fit([point(1, 0.18, step=0.05)], 2)
    assert even.seconds_per_batch(2, 2) == pytest.approx(0.09, rel=0.01)
    assert even.seconds_per_batch(4, 2) == pytest.approx(0.05, rel=0.01)
    draws = random.Random(0)
    uneven = Model(**{**vars(even), "fetches": [draws.expovariate(1 / 0.18) for _ in range(999)]})
    assert uneven.replay(4, 2) > 1.15 * uneven.replay(4, 8) > 1.15 * 0.05


def test_forecast_says_what_the_machine_lacks():
    points = [point(4, 0.05, cpu=0.04, step=0.05)]
    machine = Environment("3", "2", "Linux", 2, 24 * GB, 2 * GB, "fork")
    rows = Forecaster(Model.fit(points, 2), machine, None, 1000).by_gpus(5, advise(points), True)
    assert [row.lacking for row in rows] == [
        (),
        (),
        ("cores", "shared memory"),
        ("cores", "shared memory"),
        ("cores", "RAM", "shared memory"),
    ]
    assert rows[1].epoch_minutes == pytest.approx(500 * 0.05 / 60, rel=0.01)


def test_cgroup_limits_cap_cores_and_memory(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\n")
    assert limits.usable_cores(tmp_path) == 0.5
    assert (limits.total_memory(tmp_path), limits.available_memory(tmp_path)) == (10**6, 700_000)


@pytest.mark.parametrize(("pace", "reported"), [(0.05, True), (0.098, False)])
def test_thread_limit_is_advised_only_where_it_measurably_helps(pace, reported):
    points = [point(2, 0.1), dataclasses.replace(point(2, pace), threads_limited=True)]
    assert ("limit_threads" in advise(points).arguments) == reported
    assert [one.rule for one in thread_findings(points, "fork")] == [
        "thread-oversubscription"
    ] * reported


def test_printed_thread_limit_runs_as_it_is():
    points = [point(2, 0.1), dataclasses.replace(point(2, 0.05), threads_limited=True)]
    (finding,) = thread_findings(points, "fork")
    calls = "limit_threads(0); import cv2; limit_threads(0); print(cv2.getNumThreads())"
    script = f"{finding.fix_code}\n{calls}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
