"""The sweep's choice of what to time, on a fake clock and a loader with known rates."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from loaderdoctor.benchmarking import measuring
from loaderdoctor.benchmarking.advice import choose
from loaderdoctor.benchmarking.runner import Cause, WindowFailure
from loaderdoctor.benchmarking.sweep import Sweep
from loaderdoctor.benchmarking.timing.messages import Measured, Ready
from loaderdoctor.machine import limits
from tests.quick.test_advice import loader, point

STEP = 0.05


class KnownLoader:
    """Each batch waits for `fetch` seconds, and then feeds a step."""

    ranks, idle_seconds, ready = 1, 0.0, Ready(None, 0, "fork", False, False)

    def __init__(self, fetch, failure=None):
        self.fetch, self.failure, self.loader = fetch, failure, loader()
        self.now, self.timed = 0.0, []

    def progress(self, status):
        pass

    def measure(self, request, seconds_left):
        workers = request.settings.workers
        self.now += request.seconds
        self.timed.append(workers)
        if workers and self.failure:
            return self.failure
        pace = max(STEP, self.fetch / workers) if workers else self.fetch + STEP
        (window,) = point(workers, pace, fetch=self.fetch, step=STEP).windows
        return [Measured(0, replace(window, settings=request.settings), (), ())]


@pytest.fixture
def sweep(monkeypatch):
    def run(runner, counts=(), budget=60, memory=10**15):
        monkeypatch.setattr(measuring, "monotonic", lambda: runner.now)
        machine = SimpleNamespace(**vars(limits))
        machine.usable_cores, machine.available_memory = lambda: 8, lambda: memory
        machine.shared_memory_size = lambda: None
        monkeypatch.setattr(measuring, "limits", machine)
        Sweep(data := measuring.Measurements(runner, budget), counts).run()
        return data

    return run


@pytest.mark.parametrize(("fetch", "enough"), [(0.04, 1), (0.1, 2), (0.18, 4), (0.3, 6)])
def test_finds_the_fewest_workers_that_feed_the_step(sweep, fetch, enough):
    data = sweep(KnownLoader(fetch))
    assert choose(data.good_points(), data.model()).workers == enough


@pytest.mark.parametrize("budget", [5, 20, 60, 600])
def test_stays_within_its_budget_and_times_no_workers_last(sweep, budget):
    sweep(runner := KnownLoader(0.18), budget=budget)
    assert runner.now <= budget
    assert set(runner.timed[runner.timed.index(0) :]) == {0}


def test_counts_that_were_asked_for_are_the_only_rows(sweep):
    data = sweep(KnownLoader(0.18), counts=(3, 5))
    assert [point.workers for point in data.points()] == [3, 5]


def test_count_that_would_not_fit_in_memory_is_not_run(sweep):
    data = sweep(runner := KnownLoader(0.18), counts=(1, 16), memory=8 * 10**9)
    assert 16 not in runner.timed and "memory" in data.points()[-1].problem


def test_gives_up_on_workers_after_two_failures(sweep):
    data = sweep(runner := KnownLoader(0.18, WindowFailure("crashed")))
    assert len([count for count in runner.timed if count]) <= 2
    assert [point.workers for point in data.good_points()] == [0]


class OnTheGpu(KnownLoader):
    ready = replace(KnownLoader.ready, can_pin=True)

    def measure(self, request, seconds_left):
        if request.settings.pin_memory and not request.settings.workers:
            return WindowFailure("cannot pin", Cause.CANNOT_PIN)
        return super().measure(request, seconds_left)


def test_rows_that_failed_before_pinning_was_dropped_are_no_variants(sweep):
    points = sweep(OnTheGpu(0.18, WindowFailure("crashed"))).points()
    assert [point.problem for point in points] == [None, "crashed", "crashed"]
    assert not any(point.pin_memory for point in points)


def test_failure_of_the_step_ends_the_sweep(sweep):
    with pytest.raises(measuring.Abandoned, match="The step hung"):
        sweep(KnownLoader(0.18, WindowFailure("The step hung", Cause.FATAL)))


def test_stops_once_more_data_would_not_change_the_advice(sweep):
    data = sweep(runner := KnownLoader(0.18))
    assert runner.now < 15 and data.repeats(choose(data.good_points(), data.model()).settings) > 1


def test_own_setting_is_timed_however_small_the_budget(sweep):
    (runner := KnownLoader(0.18)).loader = replace(loader(), workers=7)
    assert 7 in [point.workers for point in sweep(runner, budget=0.5).good_points()]
