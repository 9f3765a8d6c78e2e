"""Trying the advice in the command's own loop, in turns with the command's own settings."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic

from loaderdoctor.benchmarking.advice import keep_current
from loaderdoctor.benchmarking.own_step import CannotGiveSettings, time_loop
from loaderdoctor.benchmarking.statistics import fetch_seconds, rate
from loaderdoctor.benchmarking.timing.own_step import OwnLoop, StepsTimed
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import TOLERANCE, Confirmed, Point, Recommendation
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor

_FEWEST_PAIRS, _MOST_PAIRS = 2, 5
_TRUE_TO_THE_LOOP = 0.1


class _FailedWithAdvice(Exception):
    pass


@dataclass(frozen=True)
class Confirmer:
    supervisor: Supervisor
    plan: Plan
    progress: Callable[[str], None]
    loader: LoaderFound
    budget: float

    def _seconds_per_batch(self, timed: StepsTimed, first_wait: float) -> float:
        """Over an epoch, so that the time to start workers counts too."""
        step = timed.step
        pace = (step.milliseconds + step.wait_milliseconds) / 1000
        if not self.loader.batches:
            return pace
        return pace + (first_wait - step.wait_milliseconds / 1000) / self.loader.batches

    def _run(self, loop: OwnLoop, is_persistent: bool, advised: Point) -> float:
        try:
            timed = time_loop(self.supervisor, self.plan, loop)
        except UsageError as error:
            if loop.settings:
                raise _FailedWithAdvice(str(error)) from None
            raise
        first_wait = timed.first_wait_seconds
        if is_persistent:  # Its later epochs wait only for one batch to be made.
            first_wait = min(first_wait, statistics.fmean(fetch_seconds(advised.windows)))
        return self._seconds_per_batch(timed, first_wait)

    def _gains(self, advice: Recommendation, advised: Point) -> list[float]:
        """One for each pair of runs. The order alternates, so that drift favours neither."""
        sides = {
            "its own settings": (None, self.loader.persistent_workers),
            advice.arguments: (advised.settings, advice.persistent_workers),
        }
        gains: list[float] = []
        started, order = monotonic(), list(sides)
        while len(gains) < _MOST_PAIRS:
            seconds = {}
            order.reverse()
            for name in order:
                self.progress(f"running the command's own loop with {name}")
                settings, is_persistent = sides[name]
                loop = OwnLoop(self.plan.in_loader, settings)
                seconds[name] = self._run(loop, is_persistent, advised)
            gains.append(seconds["its own settings"] / seconds[advice.arguments])
            agree = max(gains) <= min(gains) * (1 + TOLERANCE)
            if len(gains) >= _FEWEST_PAIRS and (agree or monotonic() - started > self.budget):
                break
        return gains

    def confirm(self, advice: Recommendation, advised: Point) -> Confirmed:
        try:
            gains = self._gains(advice, advised)
        except CannotGiveSettings:
            problem = "its loader chooses its own workers, and cannot be given other settings."
            return Confirmed(advice.arguments, problem=problem)
        except _FailedWithAdvice as error:
            return Confirmed(advice.arguments, withdrawn=True, problem=str(error))
        except UsageError as error:
            problem = f"it could not be run again with its own settings. {error}"
            return Confirmed(advice.arguments, problem=problem)
        gain = statistics.median(gains)
        won = sum(ratio > 1 for ratio in gains)
        holds = gain > 1 + TOLERANCE and won > 0.75 * len(gains)
        return Confirmed(advice.arguments, gain, tuple(gains), withdrawn=not holds)


def _with_row_held_to_the_loop(report: Report) -> Report:
    """The row for the present settings is the one whose true figure is known."""
    own, benchmark, row = report.own_step, report.benchmark, report.current_point
    if not (own and benchmark and row and row.seconds_per_batch):
        return report
    ratio = (own.milliseconds + own.wait_milliseconds) / 1000 / row.seconds_per_batch
    if abs(ratio - 1) <= _TRUE_TO_THE_LOOP:
        return report
    note = (
        f"Your own loop ran at {rate(row) / ratio:,.3g} samples/s, and the row for your settings "
        f"shows {rate(row):,.3g}. So the simulated step is unlike yours, and the table is only a "
        "guide."
    )
    return replace(report, benchmark=replace(benchmark, notes=(*benchmark.notes, note)))


def add_confirmation(report: Report, confirmer: Confirmer) -> Report:
    report = _with_row_held_to_the_loop(report)
    advice, advised, benchmark = report.recommended, report.recommended_point, report.benchmark
    if not (advice and advised and benchmark) or advice.keep:
        return report
    if advised.settings == benchmark.current:
        problem = "persistent workers gain only in later epochs, and it is stopped in the first."
        return replace(report, confirmed=Confirmed(advice.arguments, problem=problem))
    confirmed = confirmer.confirm(advice, advised)
    if confirmed.withdrawn:
        advice = keep_current(report, confirmer.loader)
    return replace(report, confirmed=confirmed, recommended=advice)
