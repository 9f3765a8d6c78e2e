"""Tries the advice in the command's own loop, in turns with the command's own settings.

It runs in the supervisor. Each run of the loop is a new session.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import NamedTuple

from loaderdoctor.benchmarking.advice import keep_current
from loaderdoctor.benchmarking.own_step import CannotGiveSettings, time_loop
from loaderdoctor.benchmarking.statistics import fetch_seconds, rate
from loaderdoctor.benchmarking.timing.own_step import OwnLoop
from loaderdoctor.model import averages
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import LoaderFound
from loaderdoctor.model.points import TOLERANCE, Point, Settings
from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Confirmed, OwnStep, Recommendation
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor

_FEWEST_PAIRS = 2
_MOST_PAIRS = 5
_SHARE_OF_PAIRS_TO_WIN = 0.75
_TRUE_TO_THE_LOOP = 0.1
"""How far the table's pace may be from the real loop's, as a share, before a note says so."""
_STARVED = 0.2
"""A loop that waits for data over this share of its time is starved."""
_CACHED_BY_NOW = (
    "it had stopped waiting for data by then, with its own settings too. Its samples are probably "
    "in a cache now. If they all fit there, the advice helps only in a first epoch."
)
_OUTRANKS = "Your own loop outranks the table, whose step is simulated."


class _FailedWithAdvice(Exception):
    """The command's loop failed when its loader had the advised settings."""


class _Trial(NamedTuple):
    """The figures of one run of the loop.

    Seconds are for a batch, averaged over an epoch that includes the wait for its first batch.
    """

    first_epoch_seconds: float
    later_epoch_seconds: float
    wait_share: float


class _Pair(NamedTuple):
    """Two runs of the command's loop: one with its own settings, and one with the advised ones."""

    own: _Trial
    advised: _Trial

    @property
    def gain(self) -> float:
        return self.own.later_epoch_seconds / self.advised.later_epoch_seconds

    @property
    def first_epoch_gain(self) -> float:
        return self.own.first_epoch_seconds / self.advised.first_epoch_seconds


@dataclass
class Confirmer:
    """Runs the command's loop with each setting in turn, from the supervisor."""

    supervisor: Supervisor
    plan: Plan
    progress: Callable[[str], None]
    loader: LoaderFound
    budget: float
    own_step: OwnStep
    batches_read: int
    """How many batches all runs have read so far.

    Each trial begins past them, so that the page cache favours none.
    """

    def _seconds_per_batch(self, step: OwnStep, first_wait: float) -> float:
        """The loop's pace, with the wait for the first batch spread over an epoch."""
        pace = (step.milliseconds + step.wait_milliseconds) / 1000
        if not self.loader.batches:
            return pace
        return pace + (first_wait - step.wait_milliseconds / 1000) / self.loader.batches

    def _run(self, settings: Settings | None, is_persistent: bool, advised: Point) -> _Trial:
        """Time the loop once with `settings`, or with its own if that is None."""
        loop = OwnLoop(
            label=self.plan.in_loader,
            settings=settings,
            has_backward_pass=self.own_step.has_backward_pass,
            first_batch=self.batches_read,
        )
        try:
            timed = time_loop(self.supervisor, self.plan, loop)
        except UsageError as error:
            if settings:
                raise _FailedWithAdvice(str(error)) from None
            raise
        self.batches_read += timed.batches_read
        later_wait = timed.first_wait_seconds
        if is_persistent:  # Its later epochs wait only for one batch to be made.
            later_wait = min(later_wait, averages.fmean(fetch_seconds(advised.windows)))
        return _Trial(
            first_epoch_seconds=self._seconds_per_batch(timed.step, timed.first_wait_seconds),
            later_epoch_seconds=self._seconds_per_batch(timed.step, later_wait),
            wait_share=timed.step.wait_share,
        )

    def _run_pairs(self, advice: Recommendation, advised: Point) -> list[_Pair]:
        """Run the loop with both settings, in pairs, until the gains agree or time is up.

        The order alternates, so that drift favours neither.
        """

        def run_own() -> _Trial:
            self.progress("running the command's own loop with its own settings")
            return self._run(None, self.loader.persistent_workers, advised)

        def run_advised() -> _Trial:
            self.progress(f"running the command's own loop with {advice.arguments}")
            return self._run(advised.settings, advice.persistent_workers, advised)

        pairs: list[_Pair] = []
        started = monotonic()
        for number in range(_MOST_PAIRS):
            if number % 2 == 0:
                advised_trial = run_advised()
                own_trial = run_own()
            else:
                own_trial = run_own()
                advised_trial = run_advised()
            pairs.append(_Pair(own_trial, advised_trial))
            gains = [pair.gain for pair in pairs]
            agree = max(gains) <= min(gains) * (1 + TOLERANCE)
            if len(gains) >= _FEWEST_PAIRS and (agree or monotonic() - started > self.budget):
                break
        return pairs

    def _has_stopped_waiting(self, pairs: list[_Pair]) -> bool:
        """Whether a loop that was starved at first now waits far less, with the same settings."""
        share_now = averages.median(pair.own.wait_share for pair in pairs)
        share_before = self.own_step.wait_share
        return share_before > _STARVED and share_now < share_before / 2

    def confirm(self, advice: Recommendation, advised: Point) -> Confirmed:
        """Try the advice, and return its gain, its withdrawal, or why it could not be tried."""
        try:
            pairs = self._run_pairs(advice, advised)
        except CannotGiveSettings:
            problem = "its loader chooses its own workers, and cannot be given other settings."
            return Confirmed(advice.arguments, problem=problem)
        except _FailedWithAdvice as error:
            return Confirmed(advice.arguments, withdrawn=True, problem=str(error))
        except UsageError as error:
            problem = f"it could not be run again with its own settings. {error}"
            return Confirmed(advice.arguments, problem=problem)
        gains = tuple(pair.gain for pair in pairs)
        gain = averages.median(gains)
        won = sum(ratio > 1 for ratio in gains)
        holds = gain > 1 + TOLERANCE and won > _SHARE_OF_PAIRS_TO_WIN * len(gains)
        if not holds and self._has_stopped_waiting(pairs):
            return Confirmed(advice.arguments, problem=_CACHED_BY_NOW)
        first_epoch_gain = averages.median(pair.first_epoch_gain for pair in pairs)
        differs = abs(gain / first_epoch_gain - 1) > TOLERANCE
        return Confirmed(
            advice.arguments,
            gain,
            gains,
            withdrawn=not holds,
            first_epoch_gain=first_epoch_gain if differs else None,
        )


def _with_note_if_unlike_the_loop(report: Report) -> Report:
    """The report, with a note if the row for the present settings is far from the real loop.

    That row is the only one whose true figure is known.
    """
    own = report.own_step
    benchmark = report.benchmark
    row = report.current_point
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
    """The report with the advice's trial in the command's loop, which may withdraw the advice."""
    report = _with_note_if_unlike_the_loop(report)
    advice = report.recommended
    advised = report.recommended_point
    benchmark = report.benchmark
    if not (advice and advised and benchmark) or advice.keep:
        return report
    if advised.settings == benchmark.current:
        problem = "persistent workers gain only in later epochs, and it is stopped in the first."
        return replace(report, confirmed=Confirmed(advice.arguments, problem=problem))
    confirmed = confirmer.confirm(advice, advised)
    if confirmed.withdrawn:
        advice = keep_current(report, confirmer.loader, _OUTRANKS)
    return replace(report, confirmed=confirmed, recommended=advice)
