"""Passes on what user code prints, without letting it flood the terminal.

It runs in the supervisor.
"""

import codecs
import os
import re
import sys
import threading
from contextlib import suppress

from loaderdoctor.machine.environment import in_notebook

MOST_ECHOED = 200_000
_MOST_IN_A_NOTEBOOK = 300
"""Fewer characters are shown in a notebook, where they stand above the report and are saved."""
_READ_BYTES = 1 << 16
_TAIL_LENGTH = 40_000
_LAUNCHERS_ACCOUNT = re.compile(
    r"^.*(failed \(exitcode: |Sending process \d+ closing signal)", re.M
)
"""From this line on, torchrun describes its own view of a rank's failure."""
_FRAME_OF_THE_VIEW = re.compile(
    r'^(\[rank\d+\]: )?  File ".*loaderdoctor.private_files.*\n((\[rank\d+\]: )?    .*\n)*', re.M
)
"""Any error of a file operation has several, which would push the user's own line out."""


class Output:
    """The pipe that probes print to, and the thread that passes it on to our stderr."""

    def __init__(self, echoes: bool) -> None:
        """Unless it `echoes`, it only keeps the last lines."""
        self._read_end, self.write_end = os.pipe()
        self.chunks = 0
        self._tail = ""
        self._echo_limit = 0
        if echoes:
            self._echo_limit = _MOST_IN_A_NOTEBOOK if in_notebook() else MOST_ECHOED
        self._thread = threading.Thread(target=self._relay, name="loaderdoctor", daemon=True)

    def start(self) -> None:
        """Close our copy of the writing end, and start relaying.

        Call it once the session server holds its own copy.
        """
        os.close(self.write_end)
        self._thread.start()

    def _relay(self) -> None:
        """Copy the pipe to stderr up to the limit, and keep its tail, until the pipe is closed."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        echoed = 0
        with open(self._read_end, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_READ_BYTES):
                self.chunks += 1
                text = decode(chunk if echoed < self._echo_limit else chunk[-_TAIL_LENGTH:])
                self._tail = (self._tail + text)[-_TAIL_LENGTH:]
                if echoed < self._echo_limit:
                    text = text[: self._echo_limit - echoed]
                    echoed += len(text)
                    if echoed >= self._echo_limit:
                        text += "\n[loaderdoctor: further output of your code is not shown]\n"
                    with suppress(OSError, ValueError):
                        sys.stderr.write(text)
                        sys.stderr.flush()
        if echoed < self._echo_limit and self._tail[-1:] not in ("", "\n"):
            with suppress(OSError, ValueError):
                sys.stderr.write("\n")  # What we print next starts a line of its own.

    def last_lines(self, count: int = 10) -> list[str]:
        """The last lines that were printed, before any account of a failure by torchrun."""
        text = _LAUNCHERS_ACCOUNT.split(self._tail)[0]
        return _FRAME_OF_THE_VIEW.sub("", text).strip().splitlines()[-count:]

    def close(self) -> None:
        """Give the thread up to a second to pass on the rest."""
        if self._thread.is_alive():
            self._thread.join(1)
