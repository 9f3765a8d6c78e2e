"""Keeps the windows measured so far, and the time left for more. It runs in the supervisor.

A window is one timed stretch of the loader with one combination of settings. A point sums up all
the windows of those settings.
"""

from collections import defaultdict
from dataclasses import replace
from time import monotonic

from loaderdoctor.benchmarking import statistics
from loaderdoctor.benchmarking.replay import Model
from loaderdoctor.benchmarking.runner import Cause, WindowFailure, WindowRunner
from loaderdoctor.benchmarking.timing.messages import Measured, WindowRequest
from loaderdoctor.benchmarking.waiting import MeasuredWaits
from loaderdoctor.machine import limits
from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.model.log import log
from loaderdoctor.model.points import Point, Settings, Window
from loaderdoctor.model.throughput import Stage
from loaderdoctor.model.words import counted, size

_WINDOWS_IN_BUDGET = 30
_SHORTEST_WINDOW = 0.25
_LONGEST_WINDOW = 20.0
_SLOW_SAMPLE_SECONDS = 1e-3
_BUSY_SHARE = 0.15
"""The machine counts as busy if other programs use over this share of the cores."""


class Abandoned(Exception):
    """No further window can succeed."""


class Measurements:
    """The windows that a benchmark has timed, by settings, and its budget."""

    def __init__(self, runner: WindowRunner, budget: float) -> None:
        self.runner = runner
        self.budget = budget
        self.cores = limits.usable_cores()
        self.window_seconds = min(
            _LONGEST_WINDOW, max(_SHORTEST_WINDOW, budget / _WINDOWS_IN_BUDGET)
        )
        self.short_windows = False
        self.turn = 0
        """The number of this turn. Windows of the same turn can be compared in pairs."""
        self.windows: dict[Settings, list[Window]] = defaultdict(list)
        self.failures: dict[Settings, WindowFailure] = {}
        self.stages: tuple[Stage, ...] = ()
        self.waits: MeasuredWaits | None = None
        self.unmoved: tuple[str, ...] = ()
        self._costs: dict[Settings, float] = {}
        self._started = monotonic()

    @property
    def spent(self) -> float:
        """The seconds of the budget that are used. Hangs and restarts are not counted."""
        return monotonic() - self._started - self.runner.idle_seconds

    @property
    def left(self) -> float:
        """The seconds of the budget that are left."""
        return self.budget - self.spent

    def points(self) -> list[Point]:
        """A point for each of the settings that were tried, in order.

        A failed one has a `problem`.
        """
        measured = {
            settings: statistics.summarise(settings, windows, self.runner.loader)
            for settings, windows in self.windows.items()
            if windows
        }
        failed = {
            settings: Point(**vars(settings), problem=failure.problem)
            for settings, failure in self.failures.items()
        }
        return [point for _, point in sorted((measured | failed).items())]

    @property
    def has_failures(self) -> bool:
        """Whether the loader broke with some settings, rather than being left out or too slow."""
        causes = {failure.cause for failure in self.failures.values()}
        return bool(causes - {Cause.NOT_RUN, Cause.TOO_SLOW})

    def good_points(self) -> list[Point]:
        return [point for point in self.points() if not point.problem]

    def model(self) -> Model | None:
        """A model of the loader, fitted to the windows so far. None if none had workers."""
        return Model.fit(self.good_points(), self.cores, self.runner.ranks)

    @property
    def is_machine_busy(self) -> bool:
        shares = [window.other_cpu_share for row in self.windows.values() for window in row]
        return bool(shares) and sum(shares) / len(shares) > _BUSY_SHARE

    def repeats(self, settings: Settings) -> int:
        """How many times these settings have been timed."""
        return len(self.windows[settings]) // self.runner.ranks

    def cost(self, settings: Settings) -> float:
        """Seconds that a window is likely to take, judging by the most alike so far."""
        if not self._costs:
            return self.window_seconds
        nearest = min(
            self._costs,
            key=lambda timed: (abs(timed.workers - settings.workers), timed != settings),
        )
        return self._costs[nearest]

    def _would_not_fit(self, settings: Settings) -> str | None:
        """Why the settings are predicted not to fit in memory or shared memory, or None."""
        if not settings.workers or not (model := self.model()):
            return None
        ranks = self.runner.ranks
        memory = model.memory_bytes(settings.workers, settings.prefetch_factor)
        needed = ranks * (memory - model.main_bytes)
        free = limits.available_memory()
        if needed > free:
            return f"not run: would need {size(needed)} of memory, and {size(free)} is free"
        shared = ranks * model.shared_bytes(settings.workers, settings.prefetch_factor)
        capacity = limits.shared_memory_size()
        if capacity and shared > capacity:
            return f"not run: would need {size(shared)} of shared memory, of {size(capacity)}"
        return None

    def request(self, settings: Settings, share: float) -> WindowRequest:
        """The request for one window. With slow batches it may take `share` of the time left."""
        model = self.model()
        slow = model is None or model.mean_fetch / model.batch_size > _SLOW_SAMPLE_SECONDS
        limit = max(2 * self.window_seconds, min(self.left, self.budget) * share)
        is_short = self.short_windows and not (model and model.needs_long_windows)
        seconds = (
            max(_SHORTEST_WINDOW, self.window_seconds / 2) if is_short else self.window_seconds
        )
        framework = FRAMEWORKS[self.runner.loader.framework]
        seconds = max(seconds, min(self.budget / 4, framework.shortest_window))
        return WindowRequest(settings, seconds, limit=max(limit, 2 * seconds), slow_samples=slow)

    def _show_progress(self, activity: str) -> None:
        best = max(self.good_points(), key=statistics.rate, default=None)
        so_far = f"; best so far {statistics.rate(best):,.0f} samples/s" if best else ""
        log.info("After %.1f s: %s%s.", self.spent, activity, so_far)
        self.runner.progress(f"{self.spent:.0f} of {self.budget:.0f} s: {activity}{so_far}")

    def measure(self, settings: Settings, share: float = 0.25) -> Point | None:
        """Time one more window, and return the point for these settings, or None on a failure.

        If batches are slow, the window may take `share` of the time left.
        """
        if settings in self.failures:
            return None
        if not self.windows[settings] and (problem := self._would_not_fit(settings)):
            self.failures[settings] = WindowFailure(problem, Cause.NOT_RUN)
            return None
        self._show_progress(f"timing {counted(settings.workers, 'worker')}")
        before = self.spent
        result = self.runner.measure(self.request(settings, share), self.left)
        if isinstance(result, WindowFailure):
            if result.cause is Cause.FATAL:
                raise Abandoned(result.problem)
            if not (result.cause is Cause.TOO_SLOW and self.windows[settings]):
                self.failures[settings] = result
            return None
        self._costs[settings] = self.spent - before
        self.unmoved = result[0].unmoved
        for window in (measured.window for measured in result):
            # torch ends a worker whose share of a stream is empty.
            if (
                not settings.workers - window.idle_workers
                <= window.live_workers
                <= settings.workers
            ):
                problem = f"only {window.live_workers} of its workers stayed alive"
                self.failures[settings] = WindowFailure(problem)
                return None
            self.windows[settings].append(replace(window, turn=self.turn))
        return statistics.summarise(settings, self.windows[settings], self.runner.loader)

    def time_stages(self, settings: Settings) -> None:
        """Time reading, each transform, collating and transfer, and keep them in `stages`.

        This takes a window of its own, which joins no point, since the stopwatches slow it down.
        """
        self._show_progress("timing each stage")
        request = replace(
            self.request(settings, 0.5), by_stage=True, seconds=self.window_seconds / 2
        )
        result = self.runner.measure(request, self.left)
        if not isinstance(result, WindowFailure):
            window = result[0].window
            transfer = window.helper_cpu_seconds + window.main_cpu_seconds
            copy = []
            if window.copy_seconds:
                copy.append(Stage("copy to the device", "", window.copy_seconds))
            ends = {"reading": -1, "collate_fn": 1}  # The transforms go between these two.
            stages = sorted(result[0].stages, key=lambda stage: ends.get(stage.name, 0))
            self.stages = (*stages, Stage("transfer", "", transfer), *copy)

    def _profile(self, settings: Settings) -> Measured | None:
        """Run one window that splits the workers' time, and return the first rank's answer."""
        request = replace(
            self.request(settings, 0.5), by_wait=True, seconds=self.window_seconds / 4
        )
        result = self.runner.measure(request, max(self.left, 4 * request.limit))
        return None if isinstance(result, WindowFailure) else result[0]

    def time_waits(self, point: Point) -> None:
        """Split the time of this row's workers into computing and waiting, and keep it in `waits`.

        This takes a window of its own, and for a stream another with one worker.
        """
        self._show_progress("finding what workers wait for")
        measured = self._profile(point.settings)
        if not (measured and measured.waits):
            return
        alone = None
        if self.runner.loader.shape == "stream" and point.workers > 1:
            alone = self._profile(replace(point.settings, workers=1))
        self.waits = MeasuredWaits(
            workers=point.workers,
            profile=measured.waits,
            plain_cpu_seconds=statistics.per_batch(point.windows, "worker_cpu_seconds"),
            throttled_share=measured.throttled_share,
            with_one_worker=alone.waits if alone else None,
        )
