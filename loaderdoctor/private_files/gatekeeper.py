"""The process that answers the system calls which the kernel holds, with a `Gate` for each session.

Most distributions let a process read only its descendants' memory, where a call's path is. So the
session server becomes the gatekeeper, and goes on in a fork. `submit` runs in a session.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from loaderdoctor.private_files import seccomp, system
from loaderdoctor.private_files.areas import GUARDED_FILE, Areas
from loaderdoctor.private_files.gate import Gate, calls_to_hold, must_hold_every_write
from loaderdoctor.private_files.seccomp import Listener
from loaderdoctor.private_files.system_calls import LONGEST_PATH

_LINGERING_SECONDS = 2.0
_POLL_SECONDS = 0.002


def _serve_session(store: str, descriptor: int) -> None:
    try:
        listener = Listener(descriptor)
        with suppress(FileNotFoundError):  # The session may have been ended already.
            gate = Gate(Areas.saved_in(store), listener)
            for call in listener.calls():
                gate.answer(call)
    finally:
        system.close(descriptor)


def _outlast_descendants() -> None:
    """Wait a little for them to end, as torch's managers of shared memory need us to clean up."""
    deadline = time.monotonic() + _LINGERING_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            os.waitpid(-1, os.WNOHANG)
            time.sleep(_POLL_SECONDS)


def _serve(connection: socket.socket) -> NoReturn:
    """Serve each session in a thread, until the session server has ended."""
    try:
        while True:
            store, descriptors, *_ = socket.recv_fds(connection, LONGEST_PATH, 1)
            if not descriptors:
                break
            threading.Thread(target=_serve_session, args=(os.fsdecode(store), *descriptors)).start()
        _outlast_descendants()
    finally:
        os._exit(0)


class Gatekeeper(NamedTuple):
    """The process, as the session server and its forks know it."""

    pid: int
    connection: socket.socket

    def is_alive(self) -> bool:
        """It runs in the session server."""
        return os.getppid() == self.pid

    def submit(self, areas: Areas) -> None:
        """Have it judge the calls of this process, and of all that this starts."""
        areas.holds_every_write = must_hold_every_write(areas)
        areas.save()  # Later, this would wait for a gatekeeper that has no listener yet.
        with self.connection:
            if (descriptor := seccomp.hold(calls_to_hold(areas))) is None:
                areas.holds_every_write = False
                areas.save()
            else:
                socket.send_fds(self.connection, [os.fsencode(areas.store)], [descriptor])
                system.close(descriptor)
                if areas.holds_every_write:
                    system.append_bytes(os.path.join(areas.store, GUARDED_FILE), b"")


def start() -> Gatekeeper | None:
    """Become the gatekeeper and return in a fork, if this machine can have one."""
    if not (seccomp.may_be_available() and hasattr(os, "fork")):
        return None
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in (ours, theirs):
        end.settimeout(None)  # The caller may have set a default.
    pid = os.getpid()
    if os.fork():
        ours.close()
        _serve(theirs)
    theirs.close()
    return Gatekeeper(pid, ours)
