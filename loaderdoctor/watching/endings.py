"""Keeps what is known of readers that have ended, and reports those that crashed.

It runs in the watcher.
"""

import re
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from loaderdoctor.model.code import Error, Frame
from loaderdoctor.model.report import Finding
from loaderdoctor.process import stacks
from loaderdoctor.watching.findings import Findings
from loaderdoctor.watching.followed import FollowedReader
from loaderdoctor.watching.incidents import Incidents, Memory, Where
from loaderdoctor.watching.job import Job
from loaderdoctor.watching.status import HAS_LEFT_LOOP, Stage

_ENDINGS_KEPT = 256


class _Ended(NamedTuple):
    """A reader that is gone. Whether that was a crash, its parent says later."""

    where: Where
    stage: Stage
    stack: tuple[Frame, ...]
    written: str
    """The text of its stack file."""
    memory: Memory
    had_left_loop: bool


class Endings:
    def __init__(self, folder: Path, job: Job, incidents: Incidents, findings: Findings) -> None:
        self._folder = folder
        self._job = job
        self._incidents = incidents
        self._findings = findings
        self._ended: dict[int, _Ended] = {}
        self._deaths_at_exit: deque[tuple[int, Finding]] = deque(maxlen=_ENDINGS_KEPT)
        """Workers that a signal ended after their last batch, by their ids."""

    def remember(self, reader: FollowedReader, memory: Memory) -> None:
        """Keep what would explain a crash. `memory` is the machine's, shortly before."""
        where, stage = reader.where, reader.stage
        written = stacks.written_stacks(self._folder, reader.notes.pid)
        stack = stacks.parse_stack(written)
        errors = reader.notes.errors
        if errors and errors[-1].during == "exit":  # A sample raised SystemExit, or the like.
            where = replace(where, index=errors[-1].index)
            stage = Stage.SAMPLE
            stack = errors[-1].error.frames
        if reader.notes.in_worker or stage is not Stage.IDLE:
            memory = memory._replace(resident=reader.resident_bytes)
            had_left_loop = stage is Stage.IDLE and bool(reader.file.numbers[HAS_LEFT_LOOP])
            ended = _Ended(where, stage, stack, written, memory, had_left_loop)
            self._ended[reader.notes.pid] = ended
        if len(self._ended) > _ENDINGS_KEPT:
            del self._ended[next(iter(self._ended))]

    def explain(self, pid: int, code: int | None) -> None:
        """Report the death of a reader that ended with `code`, unless that was on purpose.

        A process that was no reader, or has been explained, is passed over.
        """
        if pid not in self._ended:
            return
        where, stage, stack, written, memory, had_left_loop = self._ended.pop(pid)
        ending = stacks.name_exit(code, written)
        # A launcher ends the other ranks, and their workers, when one rank fails.
        if self._job.was_asked_to_end or (ending == "SIGTERM" and self._findings.all()):
            return
        if had_left_loop and (code is None or code < 0):
            # When a loop leaves its epoch early, a spawned worker often aborts as it exits, since
            # its queue's thread is still in torch's C++ code. The job seldom notices.
            finding = self._incidents.died(where, Stage.EXIT, ending, stack, memory)
            self._deaths_at_exit.append((pid, finding))
        else:
            self._findings.add(self._incidents.died(where, stage, ending, stack, memory))

    def finding_for_error(self, where: Where, error: Error) -> Finding:
        """The finding for a loader's error, which may name a worker that died as it exited."""
        for pid, finding in self._deaths_at_exit:
            if re.search(rf"\bpid\b.*\b{pid}\b", error.message):
                return finding
        return self._incidents.loader_raised(where, error)

    def explain_those_with_stacks(self) -> None:
        """Report the readers that wrote a stack as they ended, and so need no exit code."""
        if psutil.WINDOWS:  # There, a stack is written even for an exception that was handled.
            return
        for pid in [pid for pid, ended in self._ended.items() if ended.stack and ended.written]:
            self.explain(pid, None)
