"""The watcher's folder, and keeping our own failures out of the job."""

import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loaderdoctor.model.evidence import InternalError
from loaderdoctor.objects.frames import describe_own_error
from loaderdoctor.watching.notes import ProcessNotes
from loaderdoctor.watching.status import StatusFile

FOLDER = Path(os.environ.get("LOADERDOCTOR_WATCH", ""))
_WATCHER = int(os.environ.get("LOADERDOCTOR_WATCHER", "0"))
_MOST_GAPS = 4
_by_process: dict[int, StatusFile[ProcessNotes]] = {}


def watcher_is_there() -> bool:
    """Without it, nothing would remove the files that each epoch's workers make."""
    try:
        if os.name == "posix":
            os.kill(_WATCHER, 0)
    except OSError:
        return False
    return FOLDER.is_dir()


def process_status() -> StatusFile[ProcessNotes]:
    if os.getpid() not in _by_process:
        _by_process[os.getpid()] = StatusFile.create(FOLDER, ProcessNotes(os.getpid()))
    return _by_process[os.getpid()]


def note_gap(reason: str) -> None:
    with suppress(OSError):
        gaps = (status := process_status()).notes.gaps
        if reason not in gaps and len(gaps) < _MOST_GAPS:
            gaps.append(reason)
            status.publish()


@contextmanager
def harmless(what: str) -> Iterator[None]:
    """An exception that a signal handler raises in our code is the job's, and goes on to it."""
    try:
        yield
    except Exception as error:
        if _came_from_a_handler(error):
            raise
        if isinstance(error, OSError):
            note_gap(f"{what}, as the job could not write its status: {error.strerror or error}.")
        else:
            note_gap(f"{InternalError.of(what, describe_own_error(error), False).reason}.")


def _came_from_a_handler(error: Exception) -> bool:
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(one, "__func__", one), "__code__", None) for one in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
