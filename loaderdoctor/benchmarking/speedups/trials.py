"""Times each proposed change against the original, in interleaved windows.

It runs in the supervisor. A round times the original and each change once, and a ratio is a
change's rate over the original's in one round.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple

from loaderdoctor.benchmarking.runner import WindowFailure
from loaderdoctor.benchmarking.speedups.change import Change, together
from loaderdoctor.benchmarking.speedups.pipeline import Timings
from loaderdoctor.benchmarking.statistics import (
    fetch_seconds,
    has_busy_threads,
    rate,
    restart_seconds,
)
from loaderdoctor.benchmarking.sweep import Sweep
from loaderdoctor.benchmarking.timing.messages import Analysed, AnalysisRequest, WindowRequest
from loaderdoctor.model import averages
from loaderdoctor.model.points import TOLERANCE, Point, Settings, students_t
from loaderdoctor.model.throughput import HotLine, Speedup, VideoWork
from loaderdoctor.model.words import listed

_SMALLEST_GAIN = 1.1
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 7
_PRECISE = 0.1
_MUCH_OF = 0.3
_LONGEST_EPOCH_SECONDS = 5.0
_OUTPUTS = ("identical", "close", "different")
"""How a change's batches can compare with the original ones, from best to worst."""


@dataclass
class TrialResults:
    """What the trials found: the slowest lines, the changes that helped, and notes on the rest."""

    hot_lines: tuple[HotLine, ...] = ()
    speedups: list[Speedup] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    video: VideoWork | None = None


class _Arm(NamedTuple):
    """One way of running a change, which is timed against the original."""

    position: int
    """The change's place in the list of those being tried."""
    converts: bool
    """Whether the change's part of the training loop is run."""


def _gain(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The low end of a 95% interval, the geometric mean, and the high end."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, count = averages.fmean(logs), len(logs)
    width = students_t(count) * averages.stdev(logs) / math.sqrt(count) if count > 1 else math.inf
    return math.exp(mean - width), math.exp(mean), math.exp(min(mean + width, 100))


def is_decided(ratios: Sequence[float]) -> bool:
    """Whether more rounds are needless, as the change clearly helps or clearly does not.

    It is also true once the most rounds have been run.
    """
    low, gain, high = _gain(ratios)
    if len(ratios) >= 2 and max(ratios) < 1 + TOLERANCE:
        return True
    is_clear = high < _SMALLEST_GAIN or (low > 1 and high / gain - 1 < _PRECISE)
    return len(ratios) >= _MOST_ROUNDS or (len(ratios) >= _FEWEST_ROUNDS and is_clear)


def helps(ratios: Sequence[float]) -> bool:
    """Whether the gain is large enough to show, and its interval lies above 1."""
    low, gain, _ = _gain(ratios)
    return low > 1 and gain >= _SMALLEST_GAIN


def _lines_without_a_change(analysed: Analysed) -> list[str]:
    """A sentence for each slow line, if no change to what is read was proposed or declined."""
    if analysed.obstacle or any(not change.settings for change in analysed.changes):
        return []
    return [
        f"None of the changes that loaderdoctor knows applies to {hot.file}:{hot.line}, which "
        f"takes {hot.share:.0%} of the time."
        for hot in analysed.hot_lines
        if hot.share >= _MUCH_OF
    ]


class Trials:
    """Finds speed-ups through a benchmark session, times them, and keeps the `outcome`.

    Changes to what is read are timed with the user's workers, and the others with the advised ones.
    """

    def __init__(self, sweep: Sweep, advised_workers: int) -> None:
        self.data = sweep.data
        self.runner = sweep.data.runner
        self.outcome = TrialResults()
        points = {point.settings: point for point in self.data.good_points()}
        plain = [point for point in points.values() if point.settings == sweep.at(point.workers)]
        fastest = max((point for point in plain if point.workers), key=rate, default=None)
        advised = points.get(sweep.at(advised_workers)) if advised_workers else None
        self._advised = advised or fastest
        self._own_settings = sweep.current if sweep.current in points else None
        self._deadline = monotonic() + self.data.budget - self.runner.idle_seconds

    @property
    def _seconds_left(self) -> float:
        return self._deadline + self.runner.idle_seconds - monotonic()

    def _timings(self, point: Point) -> Timings:
        """What the kinds of speed-up need to know of the sweep, at this point's settings."""
        loader = self.runner.loader
        model = self.data.model()
        assert model
        epoch = (loader.batches or math.inf) * (point.seconds_per_batch or 1)
        can_persist = loader.shape == "map" and not loader.persistent_workers
        waits = self.data.waits.waits() if self.data.waits else ()
        stages = self.data.stages
        reading = sum(stage.seconds for stage in stages if stage.name == "reading")
        return Timings(
            latency_share=sum(wait.share for wait in waits if wait.kind in ("network", "disk")),
            reading_share=reading / sum(stage.seconds for stage in stages) if stages else 0.0,
            workers=point.workers,
            prefetch_factor=point.prefetch_factor,
            is_uneven=model.is_uneven,
            has_busy_threads=has_busy_threads(point),
            restarts_cost=can_persist
            and epoch < min(_LONGEST_EPOCH_SECONDS, restart_seconds(point) / TOLERANCE),
            sample_seconds=averages.fmean(fetch_seconds(point.windows)) / model.batch_size,
        )

    def _analyse(self, timings: Timings, change: Change | None = None) -> Analysed | None:
        """Have a worker propose changes, or compare `change`.

        A failure is noted, and gives None.
        """
        self.runner.progress("looking at the pipeline inside a worker")
        answers = self.runner.ask(AnalysisRequest(timings, change), Analysed, self.data.budget)
        if isinstance(answers, WindowFailure):
            self.outcome.notes.append(f"The pipeline could not be looked at: {answers.problem}.")
            return None
        return answers[0]

    def _rate(self, request: WindowRequest, change: Change | None, converts: bool) -> float | None:
        """Time one window with `change`, or of the original. It is None if that failed."""
        if change:
            of_request = {
                name: value for name, value in change.settings.items() if hasattr(request, name)
            }
            of_settings = {
                name: value for name, value in change.settings.items() if name not in of_request
            }
            settings = replace(request.settings, **of_settings)
            request = replace(
                request, settings=settings, change=change, converts=converts, **of_request
            )
        return self.runner.rate(request, self._seconds_left)

    def _time_round(
        self, request: WindowRequest, changes: Sequence[Change], arms: list[_Arm], backwards: bool
    ) -> dict[_Arm | None, float | None]:
        """Time the original and each arm once. The original's rate is under the key None."""
        order = [None, *arms]
        if backwards:
            order.reverse()
        rates: dict[_Arm | None, float | None] = {}
        for arm in order:
            if arm is None:
                rates[arm] = self._rate(request, None, converts=False)
            else:
                rates[arm] = self._rate(request, changes[arm.position], arm.converts)
        return rates

    def _ratios(self, changes: Sequence[Change], settings: Settings) -> dict[_Arm, list[float]]:
        """Time rounds until each change is decided, and return the ratios of each arm."""
        request = replace(
            self.data.request(settings, share=0.1),
            seconds=self.data.window_seconds / (1 if self._is_uneven else 2),
            whole_epochs=any("whole_epochs" in change.settings for change in changes),
        )
        on_gpu = self.runner.ready.device is not None
        arms = [_Arm(position, converts=on_gpu) for position in range(len(changes))]
        for position, change in enumerate(changes):
            if change.in_loop and not on_gpu:
                arms.append(_Arm(position, converts=True))
        ratios: dict[_Arm, list[float]] = defaultdict(list)
        for number in range(_MOST_ROUNDS):
            if not arms or (number >= _FEWEST_ROUNDS and self._seconds_left <= 0):
                break
            self.runner.progress(f"timing changes against the original, round {number + 1}")
            rates = self._time_round(request, changes, arms, backwards=number % 2 == 1)
            if not (original := rates[None]):
                break
            for arm in list(arms):
                if changed := rates[arm]:
                    ratios[arm].append(changed / original)
                else:  # It failed on a sample that the comparison had not read.
                    ratios.pop(arm, None)
                if not changed or is_decided(ratios[arm]):
                    arms.remove(arm)
        return ratios

    @property
    def _is_uneven(self) -> bool:
        model = self.data.model()
        return model is not None and model.is_uneven

    def _try(self, changes: Sequence[Change], settings: Settings) -> list[Change]:
        """Time the changes, add a speed-up or a note for each, and return those that help."""
        ratios = self._ratios(changes, settings)
        winners = []
        on_gpu = self.runner.ready.device is not None
        for position, change in enumerate(changes):
            own_ratios = ratios.get(_Arm(position, converts=on_gpu))
            if not own_ratios or not helps(own_ratios):
                result = (
                    f"gave {_gain(own_ratios)[1]:.2f}x, which is no clear gain"
                    if own_ratios
                    else "failed"
                )
                self.outcome.notes.append(f'"{change.title}" was tried, and {result}.')
                continue
            on_conversion = ""
            if change.in_loop and on_gpu:
                on_conversion = "The conversion ran on the GPU, and the gain counts it."
            elif on_cpu := ratios.get(_Arm(position, converts=True)):
                on_conversion = (
                    "The gain leaves the conversion to a GPU. Counting it on this CPU, in the "
                    f"training loop, the gain is {_gain(on_cpu)[1]:.1f}x."
                )
            low, gain, high = _gain(own_ratios)
            sentences = (
                change.comparison or "The batches are identical.",
                on_conversion,
                change.remark,
            )
            detail = " ".join(filter(None, sentences))
            self.outcome.speedups.append(
                Speedup(
                    change=change.title,
                    gain=gain,
                    output=change.output,
                    code=change.code(self.runner.loader.variables),
                    interval=(low, high),
                    workers=settings.workers,
                    detail=detail,
                )
            )
            winners.append(change)
        return winners

    def _try_together(self, winners: list[Change], timings: Timings, settings: Settings) -> None:
        """Time the winners as one change, if its batches still pass the comparison."""
        combined = together(winners)
        if not all(change.settings for change in winners):
            judged = self._analyse(timings, combined)
            if not judged or not judged.changes:
                titles = listed(f'"{change.title}"' for change in winners)
                self.outcome.notes.append(f"{titles} do not work together as printed.")
                return
            combined = judged.changes[0]
        worst = max([combined, *winners], key=lambda change: _OUTPUTS.index(change.output))
        self._try([replace(combined, output=worst.output, comparison=worst.comparison)], settings)

    def run(self) -> None:
        """Find the changes that apply, time each, and then time the winners together."""
        if self._advised is None:
            self.outcome.notes.append("No change was tried, as no run with workers was timed.")
            return
        timings = self._timings(self._advised)
        advised = self._advised.settings
        if not (analysed := self._analyse(timings)):
            return
        self.outcome.hot_lines = analysed.hot_lines
        self.outcome.video = analysed.video
        self.outcome.notes += analysed.not_tried or _lines_without_a_change(analysed)
        if analysed.obstacle:
            self.outcome.notes.append(f"The dataset was not changed, as {analysed.obstacle}.")
        own = self._own_settings or advised
        workers_argument = (
            {"num_workers": str(advised.workers)} if own.workers != advised.workers else {}
        )
        to_workers = [
            replace(change, arguments=workers_argument | change.arguments)
            for change in analysed.changes
            if change.settings
        ]
        by_epoch = [change for change in to_workers if "whole_epochs" in change.settings]
        winners = {
            advised: self._try([change for change in to_workers if change not in by_epoch], advised)
        }
        winners[advised] += self._try(by_epoch, advised)
        to_reading = [change for change in analysed.changes if not change.settings]
        winners.setdefault(own, []).extend(self._try(to_reading, own))
        # Gains that were measured against different originals cannot be set beside each other.
        for settings, alike in reversed(winners.items()):
            if len(alike) > 1:
                self._try_together(alike, timings, settings)
