"""Refreshes the overlays of a session that stands idle, as it may wait for a real job's file.

It runs in the supervisor.
"""

from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil

from loaderdoctor.private_files import refreshing
from loaderdoctor.private_files.areas import Areas
from loaderdoctor.process.journal import Status
from loaderdoctor.process.stopping import is_busy, work_done

_IDLE_SECONDS = 2.0


class IdleWatch:
    """Notices when one session makes no progress, and uses neither the CPU nor the disk."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._statuses: dict[int, Status] = {}
        self._looked_at = monotonic()
        self._work: tuple[float, int] | None = None

    def _refresh_overlays(self, pid: int) -> None:
        with suppress(OSError, ValueError):  # The session may be saving its areas just now.
            areas = Areas.saved_in(str(self._store))
            if areas.overlays:
                refreshing.refresh(pid, areas.mount_namespace, areas.overlays)

    def look_at(self, process: psutil.Process, statuses: dict[int, Status]) -> None:
        """`process` is the session's first."""
        now = monotonic()
        if statuses != self._statuses:
            self._statuses, self._looked_at, self._work = dict(statuses), now, None
        elif now - self._looked_at > _IDLE_SECONDS:
            work = work_done(process)
            if self._work and not is_busy(self._work, work, now - self._looked_at):
                self._refresh_overlays(process.pid)
            self._looked_at, self._work = now, work
