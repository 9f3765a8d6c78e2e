"""Comparing fresh workers that read the same samples, to expose a generator that we cannot see."""

import sys
from itertools import cycle, islice
from typing import Any

from loaderdoctor.model.code import Frame
from loaderdoctor.model.harms import SharedRandomness
from loaderdoctor.objects.fields import Digest
from loaderdoctor.probe.check.access import in_time, out_of_time
from loaderdoctor.probe.check.job import Notes
from loaderdoctor.probe.check.streams import column
from loaderdoctor.probe.check.watchers.base import Scene

_FEWEST_READS = 8
_MOST_PAIRS = 16
_SECONDS = 1.5


def read_twins(scene: Scene) -> list[tuple[Any, Digest]]:
    """In a fresh worker: pairs of reads that only a generator we cannot see could tell apart."""
    indices = in_time(islice(cycle(scene.job.twins), _MOST_PAIRS), _SECONDS)
    rows = [(index, scene.rereader.digest(index) or {}) for index in indices for _ in range(2)]
    if len(rows) < _FEWEST_READS:
        scene.journal.record(out_of_time("repeated random numbers inside native libraries"))
    return rows


def _in_lockstep(one: Notes, other: Notes) -> int:
    """How many reads two fresh workers gave alike, in a field that differs from read to read."""
    length = min(len(one.rows), len(other.rows))
    ours, theirs = ([row for _, row in notes.rows[:length]] for notes in (one, other))
    for path in ours[0] if length >= _FEWEST_READS else ():
        values = column(ours, path)
        varying = sum(
            first != second for first, second in zip(values[::2], values[1::2], strict=False)
        )
        if varying > 1 and values == column(theirs, path):
            return length
    return 0


def hidden_randomness(one: Notes, other: Notes, seeded_at: Frame | None) -> SharedRandomness | None:
    if not (alike := _in_lockstep(one, other)):
        return None
    pair = (one.worker or 0, other.worker or 0) if one.epoch == other.epoch else None
    return SharedRandomness(None, False, pair, alike, alike, seeded_at, None, "cv2" in sys.modules)
