"""Keeps a session from ending a process that is not its own, or having a daemon run its job.

A launcher often stops the last run before it starts, or starts in tmux. Either way, a process
outside the view would go on to write.

It runs in a session and in every Python that the session starts. Any process may use the names.
"""

import errno
import os
import sys
from contextlib import suppress
from typing import Any

from loaderdoctor.internals.patching import when_imported
from loaderdoctor.private_files.areas import Areas
from loaderdoctor.private_files.replacing import Original, replace_function, replace_method

RUN_ELSEWHERE = (
    *("docker", "docker-compose", "podman", "nerdctl", "kubectl", "ssh", "pdsh"),
    *("sbatch", "qsub", "bsub", "condor_submit", "scancel", "qdel", "bkill", "condor_rm"),
    *("tmux", "screen", "at", "crontab", "tsp", "pueue"),
    *("systemd-run", "systemctl", "supervisorctl"),
)
"""The programs that ask a daemon or another machine to start or end a job."""
KILLING_BY_NAME = ("pkill", "killall")
_RENDEZVOUS = "torch.distributed.elastic.rendezvous.api"
OUT_OF_REACH = "would act out of loaderdoctor's reach, where your files are not kept private"


def is_in_session(pid: int, areas: Areas) -> bool:
    """Whether the process was started by this one or by its session server, however indirectly."""
    with suppress(OSError):
        if sys.platform != "win32" and os.getsid(pid) == os.getsid(0):
            return True
    try:
        import psutil  # A launcher's own Python may lack it.
    except ImportError:
        return False
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        lineage = {pid, *(parent.pid for parent in process.parents())}
        return pid != areas.server_pid and not lineage.isdisjoint((os.getpid(), areas.server_pid))
    return False


def _keep_out_of_rendezvous() -> None:
    """Give torchrun an id of our own. With a real job's, it would join that job and restart it."""

    def with_own_id(original: Original, parameters: Any, *given: Any, **keywords: Any) -> None:
        original(parameters, *given, **keywords)
        parameters.run_id = f"{parameters.run_id}-loaderdoctor"

    replace_method(sys.modules[_RENDEZVOUS].RendezvousParameters, "__init__", with_own_id)


def install(areas: Areas) -> None:
    """Have os.kill and os.killpg answer that a process outside the session does not exist.

    Code that stops an earlier run expects that answer, and goes on. torchrun is kept out of a real
    job's rendezvous too.
    """

    def send_signal(original: Original, pid: int, number: int) -> None:
        only_asks = number == 0 and sys.platform != "win32"
        if not (only_asks or pid == 0 or is_in_session(abs(pid), areas)):
            message = "No such process, among those that loaderdoctor has started"
            raise ProcessLookupError(errno.ESRCH, message)
        original(pid, number)

    replace_function(os, "kill", send_signal)
    replace_function(os, "killpg", send_signal)
    when_imported(_RENDEZVOUS, _keep_out_of_rendezvous)
