"""Mapped files of a fixed size, in which a watched job says what it is doing.

Nothing is appended and nothing waits for a reader, so the job neither fills the disk nor notices if
the watcher is gone. The watched job writes the files, and the watcher reads them.
"""

import mmap
import os
import pickle
import struct
import zlib
from contextlib import suppress
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, Generic, TypeVar

from loaderdoctor.process import plain_pickle

EPOCHS_KEPT = 64
"""The totals at the start of this many epochs, for a watcher that has fallen behind."""
SHORT_INDEX = 128
"""An index of up to this many characters is kept whole."""
_NUMBERS_END = 4096
_INDEX_END = _NUMBERS_END + 4 * SHORT_INDEX
_SIZE = 32768
_HEADER = struct.Struct("II")

N = TypeVar("N")
_serials = count()

# The slots of `numbers`. These are plain integers, which index twice as fast as an enum's members.
NOTES_VERSION, EPOCH, BATCHES = range(3)
STAGE, INDEX, SAMPLES, ASKS_ABOUT_GROWTH, HAS_LEFT_LOOP = range(3, 8)
"""The slots of a reader. For an index that is text, INDEX is below 0 and counts downwards."""
WAITING_SINCE, WAITED, LOOPED, EPOCH_TOTALS = range(3, 7)
"""The slots of a loader. From EPOCH_TOTALS on, a ring holds the TOTALS at each epoch's start."""
TOTALS = (WAITED, LOOPED, BATCHES)


def first_slot_of_totals(epoch: int) -> int:
    """Where a loader's ring has the copy of TOTALS from the start of `epoch`."""
    return EPOCH_TOTALS + len(TOTALS) * (epoch % EPOCHS_KEPT)


class Stage(IntEnum):
    """What a reading process is doing."""

    IDLE = 0
    INIT = 1
    SAMPLE = 2
    COLLATE = 3
    EXIT = 4


class StatusFile(Generic[N]):
    """Numbers for what changes with each sample, and pickled notes for what changes rarely."""

    def __init__(self, path: Path, notes: N | None = None) -> None:
        """Make the file if `notes` are given, as the job does.

        Otherwise open it, for the watcher.
        """
        self.path = path
        self._notes = notes
        self._version = 0.0
        with path.open("r+b" if notes is None else "w+b", buffering=0) as file:
            # Writing to a mapped page that the disk has no room for would kill the job.
            if notes is not None and file.write(bytes(_SIZE)) != _SIZE:
                raise OSError("the disk is full")
            self._map = mmap.mmap(file.fileno(), _SIZE)
        self.numbers: Any = memoryview(self._map)[:_NUMBERS_END].cast("d")
        if notes is not None:
            self.publish()

    @classmethod
    def create(cls, folder: Path, notes: N) -> "StatusFile[N]":
        """Make a file in `folder`, under a name that no other has."""
        return cls(folder / f"{os.getpid()}-{next(_serials)}.status", notes)

    @property
    def notes(self) -> N:
        assert self._notes is not None
        return self._notes

    def publish(self) -> None:
        """Write the notes for the watcher to read. Notes that are too large are not written."""
        data = plain_pickle.dumps(self._notes)
        data = _HEADER.pack(len(data), zlib.crc32(data)) + data
        if len(data) <= _SIZE - _INDEX_END:
            self._map[_INDEX_END : _INDEX_END + len(data)] = data
            self.numbers[NOTES_VERSION] += 1

    def refresh(self) -> bool:
        """Read the notes if they have changed, and return whether they were read.

        Those that are half written wait for next time.
        """
        version = self.numbers[NOTES_VERSION]
        if version == self._version:
            return False
        length, checksum = _HEADER.unpack_from(self._map, _INDEX_END)
        data = self._map[_INDEX_END + _HEADER.size : _INDEX_END + _HEADER.size + length]
        if zlib.crc32(data) != checksum:
            return False
        self._notes = pickle.loads(data)
        self._version = version
        return True

    def set_index_text(self, text: str) -> None:
        """Name the current sample by text. INDEX still changes, so the watcher sees progress."""
        room = _INDEX_END - _NUMBERS_END
        self._map[_NUMBERS_END:_INDEX_END] = text.encode(errors="replace")[:room].ljust(room, b"\0")
        self.numbers[INDEX] = min(self.numbers[INDEX], 0) - 1

    @property
    def index(self) -> str:
        """The index of the latest sample, as text."""
        if (number := self.numbers[INDEX]) >= 0:
            return str(int(number))
        text = self._map[_NUMBERS_END:_INDEX_END].rstrip(b"\0").decode(errors="replace")
        return text[:SHORT_INDEX]

    def remove(self) -> None:
        self.numbers.release()
        self._map.close()
        with suppress(OSError):
            self.path.unlink()
