"""Keeps a scratch folder and a session server, which are both gone when the `with` block ends.

It runs in the supervisor.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from time import sleep

import psutil

from loaderdoctor.internals.processes import PACKAGE_PARENT
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.secrets import redact_message
from loaderdoctor.model.words import duration
from loaderdoctor.objects.frames import START_FOLDER_VARIABLE
from loaderdoctor.private_files.areas import WRITABLE_VARIABLE, writable_folders
from loaderdoctor.probe import server
from loaderdoctor.probe.handle import SessionHandle
from loaderdoctor.probe.session import PLAN_FILE, Plan
from loaderdoctor.probe.workers import PRELOAD
from loaderdoctor.process import leftovers, reaping
from loaderdoctor.process.callers_fork import fork_caller
from loaderdoctor.process.journal import RunKey, put
from loaderdoctor.process.output import Output
from loaderdoctor.process.stopping import SCRIPT_FOLDER
from loaderdoctor.targets.target import Target

POLL_SECONDS = 0.02
_ROOM_BYTES = 1_000_000
_SERVER_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    # On Windows a pipe is not UTF-8, so a print that works in a console would raise in a probe.
    "PYTHONIOENCODING": "utf-8:backslashreplace",
}
_SERVER_SECONDS = 120.0
"""Importing torch from a cold network drive can take about this long."""


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignore SIGINT and SIGTERM in the block, so a second Ctrl-C cannot cut the clean-up short."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Supervisor:
    """Starts sessions through the session server, follows them, and ends them."""

    def __init__(self, scratch: Path, patience: float, echoes: bool) -> None:
        self.scratch = scratch
        self.patience = patience
        self.output = Output(echoes)
        self._sessions: list[SessionHandle] = []
        self._server: psutil.Process | None = None

    def fork_server(self, builds: bool) -> None:
        """Start the session server as a fork of this process, so that it has the live objects.

        `builds` says whether its sessions will have to build the target.
        """
        if (pid := fork_caller()) == 0:
            server.forked_server(self.scratch, self.output.write_end, builds)
        self._server = psutil.Process(pid)
        self.output.start()

    def start_server(self, with_torch: bool, variables: dict[str, str]) -> None:
        """Start the session server in a fresh Python, with `variables` added to its environment."""
        search_path = [os.path.abspath(entry) for entry in (*sys.path, PACKAGE_PARENT)]
        put(self.scratch / server.SEARCH_PATH_FILE, search_path)
        self._server = psutil.Popen(
            server.python_command(
                server.fresh_server, self.scratch, os.getpid(), PRELOAD if with_torch else ""
            ),
            stdin=subprocess.DEVNULL,
            stdout=self.output.write_end,
            stderr=self.output.write_end,
            env=os.environ | _SERVER_VARIABLES | {START_FOLDER_VARIABLE: os.getcwd()} | variables,
            # Ctrl-C reaches only us, and we end everything in order.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.output.start()

    def start(self, plan: Plan) -> SessionHandle:
        """Ask the server for a session, by writing the plan into a new numbered folder."""
        if all(session.over for session in self._sessions):
            leftovers.sweep(self.scratch)
        folder = self.scratch / str(len(self._sessions))
        folder.mkdir()
        (folder / SCRIPT_FOLDER).mkdir()
        put(folder / PLAN_FILE, replace(plan, patience=self.patience))
        session = SessionHandle(folder, self.patience, self.output, plan.target.is_launched)
        self._sessions.append(session)
        return session

    def last_output(self) -> str:
        """The last lines that the probes printed, redacted and indented, to end a message with."""
        sleep(0.1)  # The relay may not have read them yet.
        lines = (line for line in self.output.last_lines() if line.strip(" ^~"))
        return "".join(f"\n  {redact_message(line)}" for line in lines)

    def poll(self, seconds: float = POLL_SECONDS) -> None:
        """Wait a moment, and bring every session up to date."""
        sleep(seconds)
        for session in self._sessions:
            session.poll()
            if session.unanswered_seconds > max(_SERVER_SECONDS, self.patience):
                raise UsageError(f"The process that starts probes is stuck.{self.last_output()}")
        if self._server and not reaping.is_alive(self._server):
            raise UsageError(f"The process that starts probes has ended.{self.last_output()}")

    def end_sessions(self, progress: Callable[[str], None] = lambda status: None) -> None:
        """End the sessions that are left. Ctrl-C, or a second one, ends their workers at once."""
        progress("letting workers finish their samples; Ctrl-C ends them now")
        with suppress(KeyboardInterrupt):
            for session in self._sessions:
                session.ask_to_stop()
            for session in self._sessions:
                session.end(hurried=True)
        with _uninterrupted():
            for session in self._sessions:
                session.kill()

    @property
    def abandoned_samples(self) -> list[str]:
        """The samples in which a process was killed, as sentences for what was not checked."""
        hung_by_sample = {
            hung.status.sample: hung for session in self._sessions for hung in session.abandoned
        }
        sentences = []
        for sample, hung in hung_by_sample.items():
            name = f"dataset[{sample}]" if sample else "a sample"
            sentences.append(
                f"{name}, as it had not returned after {duration(hung.seconds)} "
                "and its process was killed."
            )
        return sentences

    def forget_abandoned_samples(self, keys: set[RunKey]) -> None:
        """Leave these runs out of `abandoned_samples`."""
        for session in self._sessions:
            session.abandoned = [hung for hung in session.abandoned if hung.status.key not in keys]

    def close(self) -> None:
        """Kill the server and what is left under it, and remove the scratch folder."""
        if self._server:
            shm_managers = dict(ChainMap(*(session.shm_managers for session in self._sessions)))
            reaping.kill_descendants(self._server, shm_managers)
            reaping.kill_all([self._server])
            with suppress(*reaping.UNREADABLE):
                self._server.wait(1)
        self.output.close()
        leftovers.remove_all(self.scratch)


def _require_room(scratch: Path) -> None:
    """Raise OSError if the disk of the scratch folder is full."""
    usage = shutil.disk_usage(scratch)
    if usage.total and usage.free < _ROOM_BYTES:
        raise OSError(f"{scratch.parent} is full")


def _require_writable_folders() -> None:
    """Raise UsageError if the user has allowed writes to something that is no folder."""
    for folder in writable_folders():
        if not os.path.isdir(folder):
            raise UsageError(
                f"{WRITABLE_VARIABLE} names {folder}, which is no folder. Make it first, or leave "
                "it out."
            )


@contextmanager
def open_supervisor(
    target: Target, patience: float, variables: dict[str, str] | None = None, echoes: bool = True
) -> Iterator[Supervisor]:
    """Yield a Supervisor whose server has been started, and clean up after it.

    `variables` are for the environment of probes that are not forked from the caller. `echoes`
    says whether to show what the probes print.
    """
    _require_writable_folders()
    supervisor = None
    try:
        supervisor = Supervisor(Path(tempfile.mkdtemp(prefix="loaderdoctor-")), patience, echoes)
        _require_room(supervisor.scratch)
        if target.forks_caller:
            supervisor.fork_server(builds=not target.is_built_already)
        else:
            supervisor.start_server(with_torch=not target.is_launched, variables=variables or {})
        try:
            yield supervisor
        finally:
            # A probe that could not write may have blamed the loader.
            _require_room(supervisor.scratch)
    except OSError as error:
        raise UsageError(
            f"Cannot run probes: {error}. They need a little room in the temporary folder; "
            "TMPDIR chooses another."
        ) from error
    finally:
        if supervisor:
            supervisor.end_sessions()
            with _uninterrupted():
                supervisor.close()
