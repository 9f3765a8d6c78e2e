"""Starting the job, and passing on the signals that were meant for it."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from loaderdoctor.model.errors import UsageError

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ASK_TO_END = _NAMES[:4]
_WITNESS_SECONDS = 0.1
_WITNESS = """
import os, signal, sys
for number in sys.argv[1].split():
    signal.signal(int(number), lambda number, frame: os.write(1, bytes([number])))
os.write(1, bytes(1))
os.read(0, 1)
"""


class Job:
    """It stays in our process group, with our terminal and descriptors.

    A signal from the terminal, or to the whole group, reaches it directly and must not come twice.
    A second child, the witness, tells those from a signal that was sent to us alone.
    """

    def __init__(self, words: Sequence[str], environment: dict[str, str] | None) -> None:
        self.was_asked_to_end = False
        self._process: subprocess.Popen[bytes] | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        self._witnessed: list[int] = []
        self._early: list[int] = []
        self._being_handled: set[int] = set()
        numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays so for the job.
        numbers = [one for one in numbers if signal.getsignal(one) != signal.SIG_IGN]
        self._start_witness(numbers, words)
        for number in numbers:
            signal.signal(number, self._on_signal)
        try:
            self._process = subprocess.Popen(words, env=environment, close_fds=False)
        except OSError as error:
            self.close()
            raise UsageError(f"Cannot start {words[0]}: {error.strerror}.") from None
        self.pid = self._process.pid
        for number in self._early:
            self._process.send_signal(number)

    def _start_witness(self, numbers: list[int], words: Sequence[str]) -> None:
        """It has the job's words as arguments, so `pkill -f train.py` reaches it along with us."""
        if os.name == "posix":
            with suppress(OSError):
                command = [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _WITNESS,
                    " ".join(map("{:d}".format, numbers)),
                    *words,
                ]
                self._witness = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
                )
                assert self._witness.stdout
                self._witness.stdout.read(1)
                os.set_blocking(self._witness.stdout.fileno(), False)

    def _reached_the_group(self, number: int) -> bool:
        if os.name != "posix":  # There, Ctrl-C reaches every process of the console.
            return number == signal.SIGINT
        pipe = self._witness and self._witness.stdout
        while pipe and number not in self._witnessed:
            if not (select.select([pipe], [], [], _WITNESS_SECONDS)[0] and (seen := pipe.read(64))):
                break
            self._witnessed += seen
        if reached := number in self._witnessed:
            self._witnessed = [one for one in self._witnessed if one != number]
        return reached

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.was_asked_to_end |= signal.Signals(number).name in _ASK_TO_END
        if not self._process:
            self._early.append(number)
        elif number not in self._being_handled:  # A terminal that closes sends SIGHUP twice.
            self._being_handled.add(number)
            if not self._reached_the_group(number):
                self._process.send_signal(number)
            self._being_handled.remove(number)

    def wait(self, seconds: float | None) -> int | None:
        """Its exit code as subprocess gives it, or None if it is still running."""
        assert self._process
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def close(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.wait()
