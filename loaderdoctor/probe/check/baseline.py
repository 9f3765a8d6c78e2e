"""Reading in the main process what workers read, from the same build.

This comes after the workers are gone: reading first would open lazy handles and start pools,
which creates the very faults under test.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import zip_longest
from typing import Any

import torch

from loaderdoctor.model import evidence, stages
from loaderdoctor.model.harms import EpochCompared
from loaderdoctor.objects.fields import Digest, digest
from loaderdoctor.objects.indices import label
from loaderdoctor.probe.check import state
from loaderdoctor.probe.check.access import Rereader, agreed, in_time, out_of_time, spread
from loaderdoctor.probe.check.connections import idle_connections
from loaderdoctor.probe.check.epochs import LoaderRun
from loaderdoctor.probe.check.job import READ_SECONDS
from loaderdoctor.probe.check.offsets import OwnerSearch
from loaderdoctor.probe.check.stream_baseline import StreamBaseline
from loaderdoctor.probe.check.streams import column
from loaderdoctor.probe.runtime import workers
from loaderdoctor.probe.runtime.boundary import call_user_code, is_from_user_code, why_not_checked
from loaderdoctor.targets.recipe import root_steps

_COMPARING = "whether workers read what the main process reads"
_FEWEST_COMPARED = 4
_MOST_RETRIES = 8
_SAMPLES_TRACED = 8


@contextmanager
def _one_thread() -> Iterator[None]:
    """As in a worker. Sums over several threads round differently."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _differences(theirs: Digest, ours: Digest) -> set[str]:
    return {path for path, value in ours.items() if theirs.get(path) not in (value, None)}


class Baseline:
    def __init__(self, run: LoaderRun) -> None:
        self.run = run
        self.recipe = run.recipe
        self.journal = run.journal
        self.journal.beat(stages.EXAMINE)
        self.notes = run.notes(0)
        self.roots = workers.watched_roots[:] = root_steps(self.recipe.parts)
        self.rereader = Rereader(self.recipe.dataset, self.recipe.batched, self.roots, self.journal)
        assert run.offsets
        self.owners = OwnerSearch(run.offsets.moved, run.offsets.closed, self.roots)
        self.trace = self.owners.trace

    def _fails(self, indices: list[Any], collate: bool) -> bool:
        try:
            with self.trace.recording():
                samples = [self.rereader.sample(index) for index in indices]
                if collate:
                    call_user_code(
                        self.recipe.collate_fn, samples if self.recipe.batched else samples[0]
                    )
        except (Exception, SystemExit) as error:
            if not is_from_user_code(error):
                raise
            return True
        return False

    def _retry_failures(self) -> None:
        samples = [[index] for one in self.notes for index in one.failed_samples]
        batches = [batch for one in self.notes for batch in one.failed_batches]
        for attempts, collate in ((samples, False), (batches, True)):
            chosen = in_time(spread(attempts, _MOST_RETRIES), READ_SECONDS / 2)
            results = [(one, self._fails(one, collate)) for one in chosen]
            if results:
                failed = tuple(label(one[0]) for one, fails in results if fails)
                passed = tuple(label(one[0]) for one, fails in results if not fails)
                self.journal.record(evidence.Retried(failed, passed, collate))

    def _compare_samples(self) -> None:
        rows = [row for one in self.notes for row in one.repeatable]
        if not any(one.drew_random_numbers for one in self.notes):
            reread = {label(index) for index, _ in rows}
            rows += [row for one in self.notes for row in one.rows if label(row[0]) not in reread]
        unstable: set[str] = set()
        mismatches: list[set[str]] = []
        compared = 0
        for index, theirs in in_time(rows, READ_SECONDS / 2):
            compared += 1
            natural = compared > sum(len(one.repeatable) for one in self.notes)
            ours = self._digest(index, pin=not natural) or {}
            # A field that the worker could not repeat is random, unless it was racing for a file.
            if not natural and not (self.run.offsets and self.run.offsets.moved):
                unstable |= ours.keys() - theirs.keys()
            if different := _differences(theirs, ours):
                with self.trace.recording() if len(mismatches) < _SAMPLES_TRACED else nullcontext():
                    again = self.rereader.digest(index)
                unstable |= ours.keys() - agreed(ours, again).keys()
                mismatches.append(different)
        mismatches = [fields - unstable for fields in mismatches if fields - unstable]
        if not mismatches and not unstable:
            mismatches = self._compare_batches()
        if compared < min(len(rows), _FEWEST_COMPARED):
            self.journal.record(out_of_time(_COMPARING))
        fields = tuple(sorted(set().union(*mismatches)))
        self.journal.record(evidence.Compared(compared, len(mismatches), fields))

    def _digest(self, index: Any, *, pin: bool) -> Digest | None:
        if pin:
            return self.rereader.digest(index)
        with suppress(Exception, SystemExit):
            return digest(self.rereader.sample(index))
        return None

    def _compare_batches(self) -> list[set[str]]:
        """The samples agree, but a collate_fn can lose state too."""
        for notes in self.notes:
            if notes.first_batch_digest:
                with self.trace.recording():
                    first, second = (
                        self.rereader.batch_digest(notes.first_batch, self.recipe.collate_fn)
                        for _ in range(2)
                    )
                if different := _differences(notes.first_batch_digest, agreed(first, second)):
                    return [{f"batch{path}" for path in different}]
        return []

    def _count_repeats(self) -> None:
        """For a dataset that keeps its own place: do workers, each with a copy, repeat samples?"""
        rows = [row for one in self.notes for row in one.rows]
        ours = []
        for index, _ in in_time(rows, READ_SECONDS):
            if (sample := self._digest(index, pin=False)) is None:
                break
            ours.append(sample)
        turns = zip_longest(*(one.rows for one in self.notes))
        theirs = [row[1] for turn in turns for row in turn if row][: len(ours)]
        lost = [
            len(set(column(ours, path))) - len(set(column(theirs, path)))
            for path in (ours[0] if ours else ())
        ]
        # One field of many that repeats is a schedule or a counter, and not the sample itself.
        repeating = [count for count in lost if count >= max(2, len(ours) / 4)]
        if repeating and 2 * len(repeating) >= len(lost):
            whole = len(ours) == len(rows) and all(one.complete for one in self.notes)
            self.journal.record(EpochCompared(len(ours), len(ours), max(lost), max(lost), whole))

    def _trace_some_samples(self) -> None:
        indices = [index for one in self.notes for index, _ in one.rows]
        if not indices and self.run.offsets and self.run.offsets.moved:  # The workers died.
            first = next(self.recipe.epoch())
            indices = list(first) if self.recipe.batched else [first]
        for index in in_time(spread(indices, _SAMPLES_TRACED), READ_SECONDS / 4):
            self._fails([index], collate=True)

    def _compare_state(self, steps: dict[str, Any], before: state.Snapshot) -> None:
        """Real gaps are there before reading and after it. The others are lazily filled caches."""
        later_steps = state.state_steps(self.roots)
        after = state.snapshot(later_steps)
        for notes in self.notes[:1]:
            early = state.differing_paths(steps, before, notes.state_before)
            late = state.differing_paths(later_steps, after, notes.state_after)
            paths = {path: missing for path, missing in early.items() if path in late}
            used = self.trace.names
            aware = self.recipe.worker_init_fn is not None or "get_worker_info" in used
            self.journal.record(
                evidence.StateCompared(tuple(state.gaps(steps, paths, used)), aware)
            )

    def compare(self) -> None:
        steps = state.state_steps(self.roots)
        before = state.snapshot(steps)
        with _one_thread():
            if self.recipe.is_stream:
                for event in StreamBaseline(self.run, self.trace).compare():
                    self.journal.record(event)
            else:
                if any(one.keeps_state for one in self.notes):
                    self._count_repeats()
                self._trace_some_samples()
                self._retry_failures()
                self._compare_samples()
        self._compare_state(steps, before)
        for handle in self.owners.shared(self.roots):
            self.journal.record(handle)
        if self.run.method == "fork":
            for handle in idle_connections(self.roots, self.trace.names):
                self.journal.record(handle)


def compare_with_baseline(run: LoaderRun) -> None:
    try:
        Baseline(run).compare()
    except (Exception, SystemExit) as error:  # The workers' own evidence still stands.
        run.journal.record(why_not_checked(_COMPARING, error))
