"""Compares fresh workers that read the same samples, to expose a generator that we cannot see.

PairedReads runs in each worker, and the functions run in the session.
"""

import sys
from itertools import cycle, islice
from time import monotonic, sleep

from loaderdoctor.checking.detectors.base import Detector
from loaderdoctor.checking.detectors.digests import column
from loaderdoctor.checking.detectors.rereading import in_time, out_of_time
from loaderdoctor.checking.job import (
    SAME_SAMPLES,
    SAME_SAMPLES_AGAIN,
    EpochRecord,
    Intermediate,
    run_file,
)
from loaderdoctor.model.code import Frame
from loaderdoctor.model.harms import SharedRandomness
from loaderdoctor.objects.fields import Digest

_FEWEST_READS = 8
_MOST_PAIRS = 16
_SECONDS = 1.5


class ReadTwice(Intermediate):
    """The checksums of some samples, each read twice in a row by one worker."""

    digests: list[Digest]


class PairedReads(Detector):
    """Makes pairs of reads that only a generator we cannot see could tell apart."""

    looks_for = "repeated random numbers inside native libraries"
    scenarios = (SAME_SAMPLES, SAME_SAMPLES_AGAIN)

    def at_epoch_end(self) -> None:
        """Read after the first worker has finished.

        Data that another job changes would vary alike in workers that read at the same time.
        """
        first_has_read = run_file(self.reading.journal, "paired-reads")
        if self.reading.journal.worker:
            deadline = monotonic() + 2 * _SECONDS
            while not first_has_read.exists() and monotonic() < deadline:
                sleep(0.01)
        self._read_in_pairs()
        first_has_read.touch()

    def _read_in_pairs(self) -> None:
        indices = in_time(islice(cycle(self.reading.job.same_samples), _MOST_PAIRS), _SECONDS)
        digests = []
        for index in indices:
            for _ in range(2):
                digests.append(self.reading.rereader.digest(index) or {})
        self.record(ReadTwice(digests))
        if len(digests) < _FEWEST_READS:
            self.record(out_of_time(self.looks_for))


def _in_lockstep(reads: ReadTwice, other_reads: ReadTwice) -> int:
    """How many reads two fresh workers gave alike, in a field that differs from read to read."""
    length = min(len(reads.digests), len(other_reads.digests))
    if length < _FEWEST_READS:
        return 0
    ours = reads.digests[:length]
    theirs = other_reads.digests[:length]
    for path in ours[0]:
        values = column(ours, path)
        pairs = zip(values[::2], values[1::2], strict=False)
        varying = sum(1 for first, second in pairs if first != second)
        if varying > 1 and values == column(theirs, path):
            return length
    return 0


def hidden_randomness(
    records: list[EpochRecord], in_one_epoch: bool, seeded_at: Frame | None
) -> SharedRandomness | None:
    """The event to record if the first and the last of these workers varied in lockstep."""
    reads = [event for record in records for event in record.all(ReadTwice)]
    if len(reads) < 2:
        return None
    alike = _in_lockstep(reads[0], reads[-1])
    if not alike:
        return None
    return SharedRandomness(
        place=None,
        is_global=False,
        workers=(records[0].worker or 0, records[-1].worker or 0) if in_one_epoch else None,
        alike=alike,
        samples=alike,
        seeded_at=seeded_at,
        uses_opencv="cv2" in sys.modules,
    )
