"""The arithmetic of advice and forecasts, on windows that are written out rather than timed."""

import dataclasses
import itertools
import random
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderdoctor.benchmarking.advice import recommend
from loaderdoctor.benchmarking.benchmark import thread_findings
from loaderdoctor.benchmarking.forecast import Forecaster
from loaderdoctor.benchmarking.replay import Model
from loaderdoctor.benchmarking.statistics import summarise
from loaderdoctor.benchmarking.timing import resources
from loaderdoctor.machine import limits
from loaderdoctor.model import options, throughput
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.points import Settings, Window
from loaderdoctor.model.report import Environment, Report
from loaderdoctor.render import figures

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
    assert [finding.rule for finding in thread_findings(points, "fork")] == [
        "thread-oversubscription"
    ] * reported


def test_printed_thread_limit_runs_as_it_is():
    points = [point(2, 0.1), dataclasses.replace(point(2, 0.05), threads_limited=True)]
    (finding,) = thread_findings(points, "fork")
    calls = "limit_threads(0); import cv2; limit_threads(0); print(cv2.getNumThreads())"
    script = f"{finding.fix_code}\n{calls}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def reshaped(row, **changes):
    """The same row, summarised again from a changed window."""
    window = dataclasses.replace(row.windows[0], **changes)
    return summarise(window.settings, [window], loader())


def test_slower_rows_are_not_advised_whatever_the_model_says():
    """Batch times that differ between worker counts look uneven, and once misled the replay."""
    rows = [point(n, 8 / rate, fetch=n * 8 / rate) for n, rate in {1: 410, 2: 214, 4: 96}.items()]
    advice = advise(rows, current=1)
    assert (advice.workers, advice.gain) == (1, 1)
    machine = Environment("3", "2", "Linux", 2, 24 * GB, None, "fork")
    *_, last = Forecaster(Model.fit(rows, 2), machine, None, 1000).by_gpus(4, advice, False)
    assert last.samples_per_second == pytest.approx(410)


def test_pinning_overlaps_the_step():
    row = reshaped(point(4, 0.05, fetch=0.1, step=0.05, main=0.015), pin_cpu_seconds=0.014)
    assert Model.fit([row], 16).seconds_per_batch(4, 2) == pytest.approx(0.051)


@pytest.mark.parametrize(("split", "batch", "cores"), [(False, 32, 16), (True, 8, 16)])
def test_forecast_describes_another_node(split, batch, cores):
    """Here two cores starve a 50 ms step, whose batches each take 200 ms of CPU."""
    rows = [point(n, 0.2 / n, fetch=0.2, cpu=0.2, step=0.05) for n in (1, 2)]
    laptop = Environment("3", "2", "Linux", 2, 8 * GB, GB // 100, "fork")

    def forecast(**has):
        node = throughput.Node(**has, split_batch=split)
        return Forecaster(Model.fit(rows, 2), laptop, None, 1200, node).by_gpus(
            4, advise(rows), False
        )

    one, two, _, four = forecast(cores=32, memory_bytes=64 * GB)
    assert (four.global_batch, round(four.cores), four.lacking) == (batch, cores, ())
    assert [row.epoch_minutes for row in (one, two, four)] == pytest.approx(
        [1, 0.5, 0.25], rel=0.02
    )
    assert forecast(cores=8, memory_bytes=8 * GB)[3].lacking == ("cores", "RAM")
    assert forecast(cores=8)[3].epoch_minutes == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize("given", ["256G", "256 gb", "256", 256, "0.256T", "256000M"])
def test_memory_as_people_write_it(given):
    assert options.memory_in_bytes(given) == 256 * GB


@pytest.mark.parametrize(("host", "container", "share"), [(30, 0, 0), (62, 0, 0.5), (1, 1, 0.25)])
def test_other_load_counts_once_it_takes_from_the_quota(host, container, share):
    """A quota of 4 cores on a host with 64, and a job that uses 2 over a second."""
    before, after = (
        resources.Counters(0, 0, 0, 0),
        resources.Counters(0, 2, 2 + host, 2 + container),
    )
    assert resources.share_lost_to_others(before, after, 1, 64, 4) == share


ROWS = st.lists(
    st.tuples(
        st.builds(Settings, st.integers(0, 16), st.sampled_from([2, 4]), st.booleans()),
        st.floats(0.01, 0.5),  # seconds for a batch
        st.lists(st.floats(0.8, 1.2), min_size=3, max_size=3),  # how its thirds differ
        st.lists(st.floats(0.001, 3), min_size=1, max_size=5),  # the workers' times
        st.floats(0, 8),  # start-up
    ),
    min_size=1,
    max_size=6,
    unique_by=(lambda row: row[0], lambda row: round(row[1], 4)),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(ROWS, st.integers(0, 6), st.sampled_from([5, 200, 100_000]), st.sampled_from([0, 0.005]))
def test_advice_never_contradicts_its_table(made_up, own, batches, step):
    windows = {}
    for chosen, pace, thirds, fetches, start in made_up:
        arrivals = tuple(itertools.accumulate(10 * pace * third for third in thirds))
        changes = {"arrivals": arrivals, "seconds": arrivals[-1], "fetch_seconds": tuple(fetches)}
        usual = point(chosen.workers, pace, step=step, start=start).windows[0]
        windows[chosen] = dataclasses.replace(usual, settings=chosen, **changes)
    data = loader(batches)
    rows = [summarise(chosen, [window], data) for chosen, window in windows.items()]
    now = rows[own] if own < len(rows) else None
    advice = recommend(rows, now.settings if now else Settings(99), data, Model.fit(rows, 2), 2)

    def clearly_beats(one, other):
        faster = one.samples_per_second > 1.05 * other.samples_per_second
        return faster and one.interval[0] > other.interval[1]

    (advised,) = (row for row in rows if row.samples_per_second == advice.samples_per_second)
    assert (advised.workers, advised.threads_limited) == (advice.workers, advice.threads_limited)
    assert not any(clearly_beats(row, advised) for row in rows)
    fastest = max(row.samples_per_second for row in rows)
    assert advised.samples_per_second >= 0.9 * fastest
    if now:
        assert advice.gain == advised.samples_per_second / now.samples_per_second
        is_beaten = any(clearly_beats(row, now) for row in rows)
        is_close = now.samples_per_second >= 0.9 * fastest
        assert (advised is now) is (is_close and not is_beaten)
    benchmark = throughput.Benchmark(
        "Data", "fork", "cpu", True, "a step", (now or advised).settings, 1
    )
    report = Report("Data", None, points=tuple(rows), recommended=advice, benchmark=benchmark)
    table = " ".join(cell for row in rows for cell in figures.point_cells(row, benchmark))
    words = re.sub(r"[\d.]+x |\(\d+ workers?\)|Use 0", "", figures.reasons(report))
    assert set(re.findall(r"\d[\d,.]*\d|\d", words)) <= set(re.findall(r"[\d,.]+", table))


def in_turns(workers, paces):
    windows = [
        dataclasses.replace(point(workers, pace).windows[0], turn=turn)
        for turn, pace in enumerate(paces)
    ]
    return summarise(Settings(workers), windows, loader())


def test_rows_that_load_hit_alike_are_compared_in_pairs():
    slow, quick = in_turns(2, [0.06, 0.12, 0.24]), in_turns(4, [0.05, 0.1, 0.2])
    assert quick.interval[0] < slow.interval[1] and quick.beats(slow) and not slow.beats(quick)
    assert not in_turns(4, [0.2, 0.1, 0.05]).beats(slow)


def test_guess_is_never_a_row_that_measured_clearly_slower():
    rows = [in_turns(0, [0.05, 0.6]), in_turns(4, [0.02, 0.3])]
    assert not rows[1].beats(rows[0]) and advise(rows, current=0).workers == 4


def test_memory_counts_pinned_queues():
    model = Model.fit([point(2, 0.1)], 2)
    pinned = dataclasses.replace(model, is_pinned=True)
    assert pinned.memory_bytes(4, 2) - model.memory_bytes(4, 2) == 9 * 2**27
