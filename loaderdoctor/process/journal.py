"""Each process appends events to its own file, and keeps what it is doing now in a mapped one.

A `Journal` is written by a session, a copy of one, or a worker. Any process may use the rest, which
reads those files or passes a value through a file.
"""

import mmap
import os
import pickle
import struct
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple, NoReturn

from loaderdoctor.model import stages
from loaderdoctor.model.evidence import Event
from loaderdoctor.process import plain_pickle

_LENGTH = struct.Struct("Q")
_STATUS = struct.Struct("qdQQhhh12s12s160s")
"""The marker, time, updates, samples, rank, loader, worker, start method, stage and index."""
_STOP_BYTE = _STATUS.size
"""The byte after the status, which another process sets to have this one stop."""
_NOTHING = -1
STOPPING_FILE = "stopping"
"""Tells a process that starts while its session is ending to read nothing."""


class RunKey(NamedTuple):
    """The run that an event belongs to. An empty method means the session as a whole."""

    rank: int | None = None
    loader: int = 0
    method: str = ""


class Status(NamedTuple):
    """What a process is doing now, as the supervisor reads it."""

    updates: int
    samples: int
    key: RunKey
    worker: int | None
    stage: str
    sample: str | None
    at: float = 0.0
    """When it was written, on the monotonic clock, which processes share."""
    stopping: bool = False
    """Whether the process has been asked to stop."""


class Journal:
    """One process's two files: the events that it appends, and its status."""

    def __init__(self, folder: Path, key: RunKey, worker: int | None = None) -> None:
        self.folder = folder
        self.key = key
        self.worker = worker
        self.samples = 0
        self._updates = 0
        # Opened now, so that a process that runs out of descriptors can still say so.
        self._events = (folder / f"{os.getpid()}.events").open("ab", buffering=0)
        with (folder / f"{os.getpid()}.status").open("w+b", buffering=0) as file:
            file.write(bytes(_STOP_BYTE + 1))
            self._status = mmap.mmap(file.fileno(), _STOP_BYTE + 1)
        self.marker = memoryview(self._status)[:8].cast("q")
        """Setting its one item names the sample, in a fiftieth of the time that set_stage takes."""
        self._session_is_ending = (folder / STOPPING_FILE).exists()

    def record(self, event: Event) -> None:
        """Append an event, under the key of the current run."""
        data = plain_pickle.dumps((self.key, event))
        self._events.write(_LENGTH.pack(len(data)) + data)

    def leave_run(self) -> None:
        """What is recorded from now on is about the session as a whole."""
        self.key = RunKey(self.key.rank)

    def set_stage(self, stage: str, index: str | None = None) -> None:
        """Publish what this process is doing now, and for which sample.

        This is called between samples, so a process that is asked to stop does so here, and never
        returns.
        """
        if self._status[_STOP_BYTE] or self._session_is_ending:
            stage = stages.STOPPED
            index = None
        self._updates += 1
        rank, loader, method = self.key
        self._status[:_STOP_BYTE] = _STATUS.pack(
            _NOTHING,
            monotonic(),
            self._updates,
            self.samples,
            _NOTHING if rank is None else rank,
            loader,
            _NOTHING if self.worker is None else self.worker,
            method.encode(),
            stage.encode(),
            index.encode(errors="replace") if index else b"",
        )
        if stage == stages.STOPPED:
            _wait_to_be_killed()
        if self._status[_STOP_BYTE]:  # It was set just now, by a process that saw the stage before.
            self.set_stage(stage)


def _wait_to_be_killed() -> NoReturn:
    """Sleep until this process is killed, or exit if its parent ends first."""
    parent = os.getppid()
    while os.getppid() == parent:
        sleep(1)
    os._exit(0)


def ask_to_stop(folder: Path, pid: int) -> None:
    """Set the byte that has process `pid` stop at its next `set_stage`."""
    with suppress(OSError), (folder / f"{pid}.status").open("r+b", buffering=0) as file:
        file.seek(_STOP_BYTE)
        file.write(b"\1")


def read_status(folder: Path, pid: int) -> Status | None:
    """What process `pid` is doing, or None if its status file is missing or not whole yet."""
    try:
        data = (folder / f"{pid}.status").read_bytes()
        marked, written_at, updates, samples, rank, loader, worker, *texts = _STATUS.unpack(
            data[:-1]
        )
    except (OSError, struct.error):
        return None
    method, stage, index = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
    key = RunKey(None if rank == _NOTHING else rank, loader, method)
    index = index if marked == _NOTHING else str(marked)
    worker = None if worker == _NOTHING else worker
    return Status(
        updates=updates,
        samples=samples,
        key=key,
        worker=worker,
        stage=stage,
        sample=index or None,
        at=written_at,
        stopping=bool(data[_STOP_BYTE]),
    )


def read_statuses(folder: Path) -> dict[int, Status]:
    """The status of each process that has set a stage, by pid."""
    statuses = {}
    for file in folder.glob("*.status"):
        pid = int(file.stem)
        status = read_status(folder, pid)
        if status and status.updates:
            statuses[pid] = status
    return statuses


class JournalReader:
    """Follows the journals in a folder as they grow."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[Path, int] = {}

    def new_events(self) -> list[tuple[RunKey, Event]]:
        """The events written since the last call. One that is half written waits for the next."""
        events = []
        for path in sorted(self.folder.glob("*.events")):
            offset = self._offsets.get(path, 0)
            if path.stat().st_size == offset:
                continue
            with path.open("rb") as file:
                file.seek(offset)
                while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
                    (length,) = _LENGTH.unpack(header)
                    data = file.read(length)
                    if len(data) < length:
                        break
                    events.append(pickle.loads(data))
                    self._offsets[path] = file.tell()
        return events


def put(path: Path, value: object) -> None:
    """Write a value for another process, which sees all of it or none."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def get(path: Path) -> Any:
    """Read the value that `put` wrote, or return None until it is there.

    Windows refuses to open a file while it is being renamed.
    """
    try:
        return pickle.loads(path.read_bytes())
    except (FileNotFoundError, PermissionError):
        return None
