"""Following one session from outside, and ending it when it is done, dead or stuck."""

from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar

import psutil

from loaderdoctor.model import evidence
from loaderdoctor.probe.runtime import keeper, reaping, stacks
from loaderdoctor.probe.runtime.journal import JournalReader, Pulse, RunKey, get, read_pulses
from loaderdoctor.probe.supervisor.patience import Overdue, Patience

_EXIT_HANDLER_SECONDS = 2.0
_STACK_SECONDS = 0.7
_PULSE_SECONDS = 0.1

E = TypeVar("E", bound=evidence.Event)


class Session:
    def __init__(self, folder: Path, patience: float) -> None:
        self.folder = folder
        self.events: list[tuple[RunKey, evidence.Event]] = []
        self.pulses: dict[int, Pulse] = {}
        self.over = False
        self.exit_code: int | None = None
        self._reader = JournalReader(folder)
        self._patience = Patience(patience)
        self._pid: int | None = None
        self._process: psutil.Process | None = None
        self._finished_at: float | None = None
        self._pulses_read_at = 0.0
        self._asked_at = monotonic()

    @property
    def unanswered_seconds(self) -> float:
        """How long it has been waiting to show a first sign of life."""
        return 0.0 if self.pulses or self.over else monotonic() - self._asked_at

    def own(self, kind: type[E]) -> list[E]:
        """Events about the session as a whole, rather than about one of its runs."""
        return [event for key, event in self.events if not key.method and isinstance(event, kind)]

    def poll(self) -> None:
        if self.over:
            return
        if self._pid is None:
            self._pid = get(self.folder / keeper.PID_FILE)
            if self._pid is None:
                return
            with suppress(psutil.Error):
                self._process = psutil.Process(self._pid)
        self.exit_code = get(self.folder / keeper.EXIT_FILE)
        self.events += self._reader.new_events()
        if self.exit_code is not None or monotonic() - self._pulses_read_at > _PULSE_SECONDS:
            self.pulses, self._pulses_read_at = read_pulses(self.folder), monotonic()
        if self.own(evidence.Finished):
            self._finished_at = self._finished_at or monotonic()
            if (
                self.exit_code is not None
                or monotonic() - self._finished_at > _EXIT_HANDLER_SECONDS
            ):
                self.kill()
        elif self.exit_code is not None:
            self._record_death(self._pid)
        elif overdue := self._patience.overdue(self.pulses):
            self._record_stall(overdue)

    def _record_death(self, pid: int) -> None:
        self.kill()
        if pulse := self.pulses.get(pid):
            stack, ending = (
                stacks.read_stack(self.folder, pid),
                stacks.describe_exit(self.exit_code),
            )
            self.events.append(
                (pulse.key, evidence.Died(None, pulse.stage, pulse.sample, stack, ending))
            )

    def _record_stall(self, overdue: Overdue) -> None:
        pid, pulse = overdue.pid, overdue.pulse
        stacks.request_stack(self.folder, pid)
        sleep(_STACK_SECONDS)
        self.kill()
        self.events += self._reader.new_events()
        stack = stacks.read_stack(self.folder, pid)
        stalled = evidence.Stalled(
            pulse.worker, pulse.stage, pulse.sample, stack, overdue.seconds, overdue.busy
        )
        self.events.append((pulse.key, stalled))

    def kill(self) -> None:
        if self.over:
            return
        self.over = True
        if self._process:
            reaping.kill_all([self._process, *reaping.descendants(self._process)])
        if self._pid:
            reaping.kill_group(self._pid)
