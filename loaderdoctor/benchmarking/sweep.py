"""Chooses which settings to time, and in what order, within the budget.

It runs in the supervisor. A window is one timed stretch of the loader, and a point, or row, sums up
the windows of one combination of settings. A turn times several rows once each.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from loaderdoctor.benchmarking.advice import choose
from loaderdoctor.benchmarking.measuring import Measurements
from loaderdoctor.benchmarking.rivals import PRECISE, SETTLED, best_and_rivals
from loaderdoctor.benchmarking.runner import Cause, WindowFailure
from loaderdoctor.benchmarking.statistics import has_busy_threads, rate, uncertainty
from loaderdoctor.model.frameworks import FRAMEWORKS, TORCH
from loaderdoctor.model.points import FEWEST_PAIRS, TOLERANCE, Point, Settings

_REPEATS = 3
_MOST_REPEATS = 30
_DEEPER_PREFETCH = (4, 8)
_TURNS_UNCHANGED = 3
_CONTENDER = 0.75
"""A row with over this share of the best rate is worth timing again."""
_LONGEST_FIRST_LEAP = 4
"""The second count that is tried is at most this, or the number of cores if that is more."""
_LOWEST_WORKER_CAP = 32
_FAILURES_BEFORE_GIVING_UP = 2


class Sweep:
    """The supervisor's search for the best settings, one window at a time."""

    def __init__(
        self, measurements: Measurements, counts: tuple[int, ...], for_forecast: bool = False
    ) -> None:
        """Prepare to time the worker `counts`, or to search for counts if there are none.

        A forecast gains from every window, so with `for_forecast` the sweep does not stop early.
        """
        self.data = measurements
        self._for_forecast = for_forecast
        self.data.short_windows = not counts and not for_forecast
        runner = measurements.runner
        self.can_pin = runner.ready.can_pin
        self.base = Settings(0, runner.loader.prefetch_factor, pin_memory=self.can_pin)
        self.current = replace(
            self.at(runner.loader.workers), pin_memory=runner.loader.pin_memory and self.can_pin
        )
        self.cores = max(1, round(measurements.cores / runner.ranks))
        self.most = max(_LOWEST_WORKER_CAP, 2 * self.cores)
        """The most workers that are tried."""
        if runner.loader.batches:
            self.most = min(self.most, runner.loader.batches)
        if runner.loader.most_workers is not None:
            self.most = min(self.most, runner.loader.most_workers)
        self._framework = FRAMEWORKS[runner.loader.framework]
        self._no_workers = self._framework.without_workers
        """The worker count at which the main process reads. It is not 0 in every framework."""
        self.counts = sorted({max(count, self._no_workers) for count in counts})
        self._times_no_workers = not self.counts or self._no_workers in self.counts

    def at(self, workers: int) -> Settings:
        """The sweep's usual settings, with this many workers."""
        return replace(self.base, workers=workers)

    def _curve(self) -> list[Point]:
        """The measured rows that have the usual settings, in order of workers."""
        return [
            point for point in self.data.good_points() if point.settings == self.at(point.workers)
        ]

    def _affordable(self, settings: Settings, reserve: bool = True) -> bool:
        """Whether the budget has time for a window with these settings.

        With `reserve`, time is kept back for the stages, the waits and the run without workers.
        """
        reserved_seconds = 0.0
        if reserve:
            reserved_windows = 4 if self._times_no_workers else 2
            reserved_seconds = self.data.cost(self.at(1)) * reserved_windows
        reserved_seconds = min(reserved_seconds, self.data.budget / 3)
        return self.data.cost(settings) + reserved_seconds <= self.data.left

    def _time_once(self, settings: Settings) -> bool:
        """Time these settings unless they have been timed. Returns whether they have a figure."""
        if self.data.repeats(settings):
            return True
        gave_up = len(self.data.failures) >= _FAILURES_BEFORE_GIVING_UP and not self._curve()
        return not gave_up and self._affordable(settings) and bool(self.data.measure(settings))

    def _measure_count(self, workers: int, share: float) -> None:
        """Time one window with this many workers, and again without pinning if pinning fails.

        Batches that are on the GPU already cannot be pinned, so the whole sweep then goes without.
        """
        settings = self.at(workers)
        self.data.measure(settings, share)
        failure = self.data.failures.get(settings)
        if settings.pin_memory and failure and failure.cause is Cause.CANNOT_PIN:
            del self.data.failures[settings]
            self.base = replace(self.base, pin_memory=False)
            # The counts that failed for other reasons stay in the table's main rows.
            self.data.failures = {
                replace(failed, pin_memory=False): why for failed, why in self.data.failures.items()
            }
            self.data.measure(self.at(workers), share)

    def _climb(self) -> None:
        """Time more and more workers until they stop helping, from what one worker suggests."""
        self._measure_count(self._no_workers + 1, share=0.2)
        model = self.data.model()
        needed = self.cores
        if model:
            pace = model.shortest_pace(self.data.runner.ranks)
            needed = math.ceil(model.mean_fetch / pace - TOLERANCE)
        # Storage that serves one reader well may not serve fifty, so do not leap too far.
        count = max(self._no_workers + 2, min(needed, max(_LONGEST_FIRST_LEAP, self.cores)))
        while count <= self.most and self._time_once(self.at(count)):
            *earlier, top = self._curve()
            gained = rate(top) > max(map(rate, earlier), default=0) * (1 + TOLERANCE)
            starved = (top.wait_share or 0) > TOLERANCE
            model = self.data.model()
            is_chancy = self.data.is_machine_busy or (model is not None and model.is_uneven)
            unlucky = starved and is_chancy and model is not None and model.mostly_waits
            if not (gained or unlucky) or count == self.most:
                return
            growth = 2 if starved else 1.5
            count = min(self.most, math.ceil(count * growth))

    def _narrow(self) -> None:
        """Bisect towards the fewest workers that are enough."""
        while curve := self._curve():
            enough = choose(curve, self.data.model()).workers
            tried = [point.workers for point in self.data.points() if point.workers < enough]
            too_few = max(tried, default=self._no_workers)
            if enough - too_few <= max(1, enough // 4):
                return
            if not self._time_once(self.at((too_few + enough + 1) // 2)):
                return

    def _try_deeper_prefetch(self) -> None:
        """Time a larger prefetch_factor where the replay predicts that it saves workers.

        A longer queue rides out slow batches, or steps that take several batches.
        """
        model = self.data.model()
        if not model or not (model.is_uneven or model.batches_per_step > 1):
            return
        ranks = self.data.runner.ranks
        counts = self.counts or range(1, self.most + 1)
        most_timed = max(point.workers for point in self._curve())
        for factor in _DEEPER_PREFETCH:
            if factor <= self.base.prefetch_factor:
                continue
            goal = model.seconds_per_batch(most_timed, factor, ranks) * (1 + TOLERANCE / 2)
            enough = (
                workers
                for workers in counts
                if workers and model.seconds_per_batch(workers, factor, ranks) <= goal
            )
            count = next(enough, most_timed)
            usual_pace = model.seconds_per_batch(count, self.base.prefetch_factor, ranks)
            if usual_pace > goal * (1 + TOLERANCE):
                self._time_once(replace(self.at(count), prefetch_factor=factor))

    def _try_variants(self) -> None:
        """Time a thread limit, a longer queue and no pinning, each where it may matter."""
        curve = self._curve()
        if not curve or not self._framework.has_loader_settings:
            return
        chosen = choose(curve, self.data.model())
        crowded = min(curve, key=lambda point: abs(point.workers - max(2, self.cores)))
        if has_busy_threads(crowded):
            self._time_once(replace(crowded.settings, threads_limited=True))
        self._try_deeper_prefetch()
        if self.base.pin_memory:
            self._time_once(replace(chosen.settings, pin_memory=False))

    def _take_turn(self, rows: Iterable[Settings], reserve: bool = True) -> bool:
        """Time one window for each row that there is time for. Returns whether there was any.

        Turns alternate direction, so that drift favours no row.
        """
        self.data.turn += 1
        has_measured = False
        for settings in sorted(rows, reverse=self.data.turn % 2 == 1):
            if self._affordable(settings, reserve):
                self.data.measure(settings)
                has_measured = True
        return has_measured

    def _repeat_until_clear(self) -> None:
        """Time the chosen row and its rivals in turns, until more would not change the choice."""
        choices: list[Settings] = []
        for repeat in range(_MOST_REPEATS):
            chosen, rivals = best_and_rivals(self.data, self.current)
            choices.append(chosen.settings)
            is_steady = choices[-_TURNS_UNCHANGED:] == [chosen.settings] * _TURNS_UNCHANGED
            fastest = max(self.data.good_points(), key=rate)
            is_known = max(uncertainty(chosen), uncertainty(fastest)) < SETTLED
            if repeat and is_known and (is_steady or not rivals):
                return
            rows = {point.settings for point in (chosen, *rivals)}
            if not is_known:
                rows.add(fastest.settings)
            if not self._take_turn(rows):
                return

    def _pair_with_no_workers(self) -> None:
        """Time the run without workers in turns with the best row that has workers.

        This is done only if it is in doubt which is better, since workers need a new build after
        each window without them.
        """
        lost_before = self.data.runner.idle_seconds
        while self.data.runner.idle_seconds - lost_before < self.data.budget / 2:
            if len(self.data.good_points()) < 2:
                return
            chosen, rivals = best_and_rivals(self.data, self.current)
            without_workers = [
                point for point in (chosen, *rivals) if point.workers == self._no_workers
            ]
            with_workers = [
                point for point in (chosen, *rivals) if point.workers != self._no_workers
            ]
            if not without_workers or not with_workers:
                return
            best_without = max(without_workers, key=rate)
            best_with = max(with_workers, key=rate)
            if len(best_without.gains_over(best_with)) > FEWEST_PAIRS:
                return
            if not self._take_turn([best_without.settings, best_with.settings], reserve=False):
                return

    @property
    def _stops_early(self) -> bool:
        """Whether repeats may stop as soon as the choice is clear.

        They may not for a forecast, or for long, uneven batches, of which a few windows can agree
        by luck.
        """
        model = self.data.model()
        return model is not None and not (self._for_forecast or model.needs_long_windows)

    def _repeat_all(self) -> None:
        """Time every row again, and then the faster ones until they are precise or time is up."""
        for repeat in range(2, _MOST_REPEATS + 1):
            points = self.data.good_points()
            best = max(map(rate, points), default=0)
            contenders = [point for point in points if rate(point) > _CONTENDER * best]
            if repeat > _REPEATS:
                is_imprecise = any(uncertainty(point) > PRECISE for point in contenders)
                points = contenders if is_imprecise else []
            elif not self.counts and (
                repeat == _REPEATS
                or sum(self.data.cost(point.settings) for point in points) > self.data.left / 2
            ):
                points = contenders
            self._take_turn(point.settings for point in points)

    def _is_worth_repeating(self, settings: Settings, repeat: int, best_rate: float) -> bool:
        """Whether a row without workers has only a rough figure, or came near the best rate."""
        if self._stops_early:
            share_of_best = _CONTENDER
        elif repeat > 1:
            share_of_best = 0.5
        else:
            share_of_best = 0.0
        is_rough = any(
            uncertainty(point) > 2 * SETTLED
            for point in self.data.good_points()
            if point.settings == settings
        )
        windows = self.data.windows[settings]
        return is_rough or any(
            window.samples_per_second > best_rate * share_of_best for window in windows
        )

    def _time_waits(self) -> None:
        """Find what workers wait for, in the row after the best, to show why that is no gain.

        Unless batches are slow, this is done even past the budget, as the explanation rests on it.
        """
        curve = [point for point in self._curve() if point.workers]
        if not curve or self.data.runner.loader.framework != TORCH:
            return
        best = choose(curve, self.data.model())
        preferred = next((point for point in curve if point.workers > best.workers), best)
        cheapest = next((point for point in curve if point.workers > 1), best)
        if self.data.cost(preferred.settings) < self.data.left:
            self.data.time_waits(preferred)
        elif self.data.cost(cheapest.settings) < self.data.budget / 2:
            self.data.time_waits(cheapest)

    def _time_without_workers(self) -> None:
        """Time the loader without workers, up to three times.

        This comes last, since it opens handles and starts pools that workers would inherit.
        """
        best = max(map(rate, self.data.good_points()), default=0)
        if not best:
            self._measure_count(self._no_workers, share=0.5)
        rows = [self.at(self._no_workers)]
        if self.current.workers == self._no_workers and self.current not in rows:
            rows.append(self.current)
        for settings in rows:
            is_owed = not best or self.counts or settings == self.current
            if not self.data.repeats(settings) and (is_owed or self.data.left > 0):
                self.data.measure(settings, share=0.5)
        for repeat in range(1, _REPEATS):
            for settings in rows:
                has_time = self._affordable(settings, reserve=False)
                if has_time and self._is_worth_repeating(settings, repeat, best):
                    self.data.measure(settings, share=0.5)

    def run(self) -> None:
        """Time the worker counts, their variants, the repeats, the stages, and last no workers."""
        asked = [count for count in self.counts if count > self._no_workers]
        for number, count in enumerate(asked):
            if self.data.left > 0 or number == 0:
                self._measure_count(count, share=1 / (len(self.counts) - number + 1))
            else:
                problem = "not run: the budget was used up"
                self.data.failures[self.at(count)] = WindowFailure(problem, Cause.NOT_RUN)
        if not self.counts:
            self._climb()
            self._narrow()
            if self.current.workers > self._no_workers and not self.data.repeats(self.current):
                self.data.measure(self.current)  # Even past the budget, as the advice rests on it.
        self._try_variants()
        if self._stops_early:
            self._repeat_until_clear()
        else:
            self._repeat_all()
        with_workers = [point for point in self.data.good_points() if point.workers]
        if with_workers and self.data.left > 0 and self._framework.has_loader_settings:
            self.data.time_stages(self.at(1))
        self._time_waits()
        if self._times_no_workers and (
            self.data.left > 0 or self.counts == [self._no_workers] or with_workers
        ):
            self._time_without_workers()
            self._pair_with_no_workers()
