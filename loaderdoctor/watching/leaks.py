"""Decides from all of a loader's workers whether it leaks memory or descriptors.

It runs in the watcher.
"""

from dataclasses import replace

from loaderdoctor.model.report import Finding
from loaderdoctor.watching.findings import Findings
from loaderdoctor.watching.followed import FollowedReader
from loaderdoctor.watching.incidents import Incidents

_SHARE_OF_MOST_SAMPLES = 0.8
"""A worker's growth counts once it has read this share of what the furthest worker has."""


class Leaks:
    def __init__(self, incidents: Incidents, findings: Findings) -> None:
        self._incidents = incidents
        self._findings = findings
        self._leakers: dict[object, set[object]] = {}
        """For each resource and loader, the workers in which that resource grows."""
        self._most_samples: dict[object, float] = {}
        """For each loader, the most samples that any of its workers has read."""

    def follow(self, reader: FollowedReader, free: int) -> None:
        """Report or withdraw a leak of memory or of descriptors in this worker's loader.

        The worker that has read most decides, so a cache that stops growing is withdrawn.
        `free` is the machine's free memory, in bytes.
        """
        label = reader.loader.notes.label
        where = replace(reader.where, index=None)
        if reader.samples < _SHARE_OF_MOST_SAMPLES * self._most_samples.get(label, 0):
            return
        self._most_samples[label] = max(reader.samples, self._most_samples.get(label, 0))
        # One worker's verdict must not withdraw another's.
        worker = label, where.loader.rank, reader.notes.worker
        memory_rate = reader.memory.steady_rate()
        descriptor_rate = reader.descriptors.steady_rate()
        if memory_rate and not reader.is_growth_harmful(memory_rate, free):
            if not reader.notes.growth_owner:
                return  # It has been asked, and an earlier worker's verdict stands till then.
            memory_rate = None
        memory_leak = descriptor_leak = None
        if memory_rate:
            memory_leak = self._incidents.memory_grows(where, memory_rate, free)
        self._put_leak(("memory", label), worker, memory_leak)
        if descriptor_rate:
            limit = reader.descriptor_limit()
            descriptor_leak = self._incidents.descriptors_grow(where, descriptor_rate, limit)
        self._put_leak(("descriptors", label), worker, descriptor_leak)

    def _put_leak(self, key: object, worker: object, finding: Finding | None) -> None:
        """Take one worker's verdict on a leak, which is withdrawn once no worker has it."""
        leakers = self._leakers.setdefault(key, set())
        if finding is not None:
            leakers.add(worker)
            self._findings.put(key, finding)
        else:
            leakers.discard(worker)
            if not leakers:
                self._findings.put(key, None)
