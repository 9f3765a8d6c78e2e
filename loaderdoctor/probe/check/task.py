"""One session's share of a check."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from loaderdoctor.model.evidence import Finished, NotChecked
from loaderdoctor.model.options import NO_WORKERS, PICKLING_METHODS
from loaderdoctor.probe.check.job import READ_SECONDS, ReadJob
from loaderdoctor.probe.runtime.boundary import why_not_checked
from loaderdoctor.probe.runtime.journal import Journal, RunKey

if TYPE_CHECKING:
    from loaderdoctor.probe.check.epochs import LoaderRun
    from loaderdoctor.targets.recipe import Recipe

FEWEST_WORKERS = 2
"""Faults of sharing and sharding need two workers to show."""


def worker_count(asked: int | None, loaders_own: int) -> int:
    return asked or max(FEWEST_WORKERS, loaders_own)


@dataclass(frozen=True)
class CheckTask:
    takes_one_loader: ClassVar[bool] = False
    methods: tuple[str, ...]
    workers: int | None
    full: bool
    endless_seconds: float
    """With `full`, how long to read what has no known end."""
    thorough: bool
    """Whether to make the further passes that are cheap only under fork, whatever the method."""
    done: frozenset[RunKey] = frozenset()
    skipped: frozenset[str] = frozenset()
    only: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    """By loader, samples to read instead of an epoch."""

    def _read(self, recipe: "Recipe", journal: Journal, suspected: bool) -> "LoaderRun":
        from loaderdoctor.probe.check.epochs import LoaderRun

        seconds = READ_SECONDS
        if self.full:
            seconds = float("inf") if recipe.known_batches else self.endless_seconds
        job = ReadJob(seconds, self.full, self.skipped)
        run = LoaderRun(recipe, worker_count(self.workers, recipe.workers), job, journal)
        run.feed.first = self.only.get(journal.key.loader, ())
        run.read(thorough=self.thorough or suspected or run.method == "fork")
        return run

    def _make_run(self, recipe: "Recipe", journal: Journal, runs: list["LoaderRun"]) -> None:
        from loaderdoctor.probe.check.round_trip import round_trip, too_large_to_send

        method, count = journal.key.method, worker_count(self.workers, recipe.workers)
        if method in PICKLING_METHODS and (reason := too_large_to_send(recipe, count, journal)):
            journal.record(NotChecked(reason, whole_run=True))
            journal.record(round_trip(recipe, method, None, journal))
            return
        # A stream's order is compared last, so one launch of a program cannot wait for that.
        earlier = (one for one in runs if one.recipe is recipe)
        suspected = any(one.repeats_epochs or recipe.is_stream for one in earlier)
        runs.append(run := self._read(recipe, journal, suspected))
        if method in PICKLING_METHODS:
            journal.record(round_trip(recipe, method, run.started, journal))
        elif method == NO_WORKERS and journal.key.rank is not None:
            from loaderdoctor.probe.check.ranks import record_share

            record_share(recipe, journal)

    def perform(self, recipes: dict[int, "Recipe"], journal: Journal) -> None:
        """All work with workers comes first, since reading here changes what they would get."""
        from loaderdoctor.probe.check.baseline import compare_with_baseline

        rank = journal.key.rank
        methods = sorted(self.methods, key=lambda method: method == NO_WORKERS)
        keys = [RunKey(rank, number, method) for method in methods for number in recipes]
        runs: list[LoaderRun] = []
        for journal.key in (key for key in keys if key not in self.done):
            recipe = recipes[journal.key.loader]
            try:
                if recipe.unusable:
                    journal.record(NotChecked(recipe.unusable, whole_run=True))
                else:
                    self._make_run(recipe, journal, runs)
            except (MemoryError, OSError):
                raise
            except Exception as error:
                journal.record(why_not_checked("the loader", error, whole_run=True))
            if not any(run.key == journal.key and run.offsets for run in runs):
                journal.record(Finished())  # The others await their baseline.
        for run in runs:
            if run.offsets:
                journal.key = run.key
                if run.started or run.offsets.moved:
                    compare_with_baseline(run)
                run.offsets.close()
                journal.record(Finished())
