"""Spares a spec's forkserver its import of torch, by forking it before the target is built.

Until then a session is what a forkserver is: a Python that has only imported torch. But the two
then hash strings alike. So if forkserver and spawn do not show the same, the run is made again with
the usual forkserver: see checking/planning/fresh_starts.py.

It runs in a session that was forked from the session server.
"""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from loaderdoctor.internals import launchers
from loaderdoctor.process import isolation


class _Server(NamedTuple):
    address: Path
    alive_end: int
    environment: dict[str, str]


_started: list[_Server] = []


def start(folder: Path) -> None:
    """Fork the server, with its socket in `folder`. Without it, the usual one is used."""
    address = folder / "forkserver"
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))  # The path may be too long.
        listener.listen()
        servers_end, alive_end = os.pipe()
        if (pid := isolation.fork()) == 0:
            try:
                os.close(alive_end)
                # A second fork, so that the target meets no child of ours.
                if isolation.fork() == 0:
                    launchers.serve_forks(listener.detach(), servers_end)
            finally:
                os._exit(0)
        os.close(servers_end)
        os.waitpid(pid, 0)
        _started.append(_Server(address, alive_end, dict(os.environ)))


def starting_workers(on_use: Callable[[], None]) -> AbstractContextManager[None]:
    """Have this block's forkserver processes forked from the server, if there is one that fits.

    It does not if the target has set a variable, which the usual one would inherit.
    """
    if not _started or _started[0].environment != dict(os.environ):
        return nullcontext()
    server = _started[0]

    def launch(process: BaseProcess, launch_as_usual: launchers.Launcher) -> object:
        return launchers.launch_from_server(process, server.address, server.alive_end, on_use)

    return launchers.launching_with("forkserver", launch)
