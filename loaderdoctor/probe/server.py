"""The session server starts a session for each plan that appears in the scratch folder.

It imports torch and runs nothing else, so a session forked from it is like a fresh interpreter. It
has no threads, for the same reason. This file runs in the session server, except where a docstring
names another process.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from time import sleep
from typing import NamedTuple, NoReturn

import psutil

from loaderdoctor.hooking import launching
from loaderdoctor.internals import fork_hooks, processes, standard_library
from loaderdoctor.objects.ownership import user_modules
from loaderdoctor.private_files import entering, gatekeeper, inherited, overlay, shared_values
from loaderdoctor.private_files.areas import STORE_FOLDER, Areas, shared_folders
from loaderdoctor.private_files.children import SCRIPTS_FOLDER
from loaderdoctor.private_files.command_lines import with_interpreter, without_isolation
from loaderdoctor.private_files.gatekeeper import Gatekeeper
from loaderdoctor.probe import early_forkserver, preloading
from loaderdoctor.probe.ranks import run_ranks
from loaderdoctor.probe.session import PID_FILE, PLAN_FILE, Plan, facts, run_session
from loaderdoctor.probe.workers import PRELOAD
from loaderdoctor.process import isolation, leftovers, reaping, stopping
from loaderdoctor.process.callers_fork import go_on_in_a_new_thread
from loaderdoctor.process.journal import get, put
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.target import Target

SEARCH_PATH_FILE = "sys.path"
EXIT_FILE = "exit"
_POLL_SECONDS = 0.01

ExitPoll = Callable[[], int | None]
"""Returns a session's exit code, or None while it runs."""


def python_command(function: Callable[..., object], *arguments: object) -> list[str]:
    """A command line that calls `function` in a fresh Python, with `arguments` as strings.

    It uses -c, so that spawned workers have no main module of ours to import. The supervisor calls
    this too.
    """
    source = (
        f"import sys; sys.path[:] = filter(None, sys.path); {processes.IMPORT_OURSELVES}; "
        f"from {standard_library.__name__} import prefer; prefer(); "
        f"from {function.__module__} import {function.__name__} as run; "
        f"del sys.argv[1:]; run(*{tuple(map(str, arguments))!r})"
    )
    return [sys.executable, "-c", source]


def fresh_session(folder: str) -> NoReturn:
    """The entry point of a session that starts in a fresh Python. It runs in that session."""
    sys.path[:] = get(Path(folder).parent / SEARCH_PATH_FILE)
    run_session(Path(folder))


def _can_fork() -> bool:
    """Whether sessions can be forked from the server.

    On macOS, system libraries that torch loads do not survive a fork.
    """
    return hasattr(os, "fork") and sys.platform != "darwin"


def _program(
    folder: Path, target: Target, may_fork: bool
) -> tuple[list[str], dict[str, str]] | None:
    """The command line and environment of the session, unless it can be forked from here."""
    if isinstance(target.source, Command):
        words = without_isolation(target.source.words_to_start)
        return words, launching.hooked_environment(folder)
    ours = python_command(fresh_session, folder)
    if target.ranks:
        return python_command(run_ranks, target.ranks, *ours), dict(os.environ)
    return None if may_fork else (ours, dict(os.environ))


class _KernelHelp(NamedTuple):
    """What this machine offers to keep native code in a session's view."""

    has_overlay: bool
    gatekeeper: Gatekeeper | None


def _confine(areas: Areas, kernel: _KernelHelp) -> None:
    """It runs in a session's first process."""
    entering.confine(areas, kernel.has_overlay)
    if kernel.gatekeeper:
        kernel.gatekeeper.submit(areas)


def _run_forked_session(folder: Path, plan: Plan, areas: Areas, kernel: _KernelHelp) -> NoReturn:
    """Enter the private view of the files, and run the session. It runs in the forked session."""
    try:
        os.setsid()
        # Or it would take torch apart as it ends.
        processes.disown_parents_resources(is_in_view=False)
        _confine(areas, kernel)
        os.environ.update(entering.variables_for(areas, kernel.has_overlay))
        entering.install()
        if sys.platform == "linux":
            inherited.make_private(areas)
            facts.has_own_shared_memory = shared_values.copy_shared_memory(folder, areas)
        standard_library.stop_preferring()
        isolation.restore_handlers()
        fork_hooks.run_held_back()
        processes.run_after_fork_hooks(of_frameworks=False)
        if plan.with_early_forkserver and sys.platform == "linux":
            early_forkserver.start(folder)
        run_session(folder)
    except Exception as error:
        print(f"Could not keep its files private: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _start(
    folder: Path, plan: Plan, areas: Areas, kernel: _KernelHelp, may_fork: bool
) -> tuple[int, ExitPoll]:
    """Start the session, as a program or as a fork. Returns its pid and a way to poll it."""
    if program := _program(folder, plan.target, may_fork):
        words, environment = program
        confine = partial(_confine, areas, kernel)
        variables = entering.variables_for(areas, kernel.has_overlay)
        child = subprocess.Popen(
            with_interpreter(words, os.path.join(areas.store, SCRIPTS_FOLDER)),
            env=environment | variables,
            start_new_session=True,
            preexec_fn=confine if sys.platform == "linux" else None,
        )
        return child.pid, child.poll
    if (pid := os.fork()) == 0:
        _run_forked_session(folder, plan, areas, kernel)

    def poll() -> int | None:
        ended, status = os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None

    return pid, poll


def _let_samples_finish(folders: list[Path]) -> None:
    """Let the sessions in `folders` finish their samples.

    The supervisor has been killed, and so cannot see to this.
    """
    for folder in folders:
        stopping.admit_no_more(folder)
    members = reaping.descendants(psutil.Process())
    for folder, process in product(folders, members):
        stopping.ask_to_stop_reading(folder, process.pid)
    for folder in folders:
        plan = get(folder / PLAN_FILE)
        patience = plan.patience if plan else 0
        stopping.finish_samples(folder, members, patience, min(patience, stopping.HURRIED_SECONDS))


def serve(scratch: Path, supervisor: psutil.Process, may_fork: bool = True) -> NoReturn:
    """Start a session for each plan and publish its exit code, while the supervisor lives.

    If the supervisor dies, end the sessions and remove the scratch folder.
    """
    running: dict[Path, ExitPoll] = {}
    started = 0
    try:
        reaping.adopt_orphans()
        shared = shared_folders(str(scratch))
        kernel = _KernelHelp(overlay.works_in(str(scratch)), gatekeeper.start())
        if kernel.gatekeeper:
            reaping.adopt_orphans()  # This is a fork now, which does not inherit that.
        while reaping.is_alive(supervisor):
            if kernel.gatekeeper and not kernel.gatekeeper.is_alive():
                raise OSError("the process that guards your files has ended")
            folder = scratch / str(started)
            if plan := get(folder / PLAN_FILE):
                is_live = plan.target.caller is not None
                areas = entering.make_store(str(folder / STORE_FOLDER), shared, is_live)
                pid, poll = _start(folder, plan, areas, kernel, may_fork)
                running[folder] = poll
                put(folder / PID_FILE, pid)
                started += 1
            for folder, poll in list(running.items()):
                if (code := poll()) is not None:
                    put(folder / EXIT_FILE, code)
                    del running[folder]
            sleep(_POLL_SECONDS)
        _let_samples_finish(list(running))
        reaping.kill_descendants(psutil.Process())
        leftovers.remove_all(scratch)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"Could not start it: {error}", file=sys.stderr, flush=True)
        reaping.kill_descendants(psutil.Process())
    finally:
        os._exit(0)


def fresh_server(scratch: str, supervisor_pid: str, preload: str) -> NoReturn:
    """The entry point of a server in a fresh Python. `preload` is a module to import, or ""."""
    with suppress(psutil.NoSuchProcess):
        supervisor = psutil.Process(int(supervisor_pid))
        sys.path[:] = get(Path(scratch) / SEARCH_PATH_FILE)
        may_fork = _can_fork()
        if may_fork and preload:
            may_fork = preloading.preload(preload)
        serve(Path(scratch), supervisor, may_fork)
    leftovers.remove_all(Path(scratch))
    os._exit(0)


def forked_server(scratch: Path, output: int, builds: bool) -> NoReturn:
    """The entry point of a server that is a fork of the supervisor, and so has its live objects.

    `output` is the descriptor to print to. `builds` says whether sessions will build the target.
    """
    try:
        supervisor = psutil.Process(os.getppid())
        isolation.leave_caller(output)
        import_module(PRELOAD)
        user_modules()  # The caller may have imported more since.
        if builds:  # OpenMP keeps a pool for each thread, and this thread's did not survive.
            go_on_in_a_new_thread(partial(serve, scratch, supervisor))
        serve(scratch, supervisor)
    finally:
        os._exit(1)
