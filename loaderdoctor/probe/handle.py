"""Follows one session, and ends it when it is done, dead or stuck. It runs in the supervisor."""

import os
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import psutil

from loaderdoctor.hooking.launching import HOOK_LOST, has_lost_the_hook
from loaderdoctor.model import evidence, stages
from loaderdoctor.model.evidence import E, Event
from loaderdoctor.model.lifetime import ErrorsCaught
from loaderdoctor.model.log import log
from loaderdoctor.private_files import shared_blocks
from loaderdoctor.private_files.areas import STORE_FOLDER, STORE_VARIABLE
from loaderdoctor.private_files.entering import remove_tree_except
from loaderdoctor.probe import server
from loaderdoctor.probe.idle_sessions import IdleWatch
from loaderdoctor.probe.refusals import Refusals
from loaderdoctor.process import reaping, stacks, stopping
from loaderdoctor.process.hangs import HangDetector
from loaderdoctor.process.journal import JournalReader, RunKey, Status, get, read_statuses
from loaderdoctor.process.output import Output

_EXIT_HANDLER_SECONDS = 2.0
_STATUS_SECONDS = 0.1
_STACK_SECONDS = 0.7
_LINES_SEARCHED = 200


class SessionHandle:
    """The supervisor's view of one session. It reads the journals in the session's folder."""

    def __init__(self, folder: Path, patience: float, output: Output, is_launched: bool) -> None:
        """`output` is what all sessions print to."""
        self.folder = folder
        self.events: list[tuple[RunKey, Event]] = []
        self.statuses: dict[int, Status] = {}
        self.hangs = HangDetector(patience)
        self._own_events: dict[type, list[Any]] = defaultdict(list)
        self._reader = JournalReader(folder)
        self._output = output
        self._script_output = output if is_launched else None
        self.over = False
        self.exit_code: int | None = None
        self.shm_managers: reaping.ShmManagers = {}
        self.abandoned: list[stopping.Hung] = []
        """Processes that were killed in a sample, and that no event names."""
        self.refusals = Refusals(folder / STORE_FOLDER)
        self._idle_watch = IdleWatch(folder / STORE_FOLDER)
        self._pid: int | None = None
        self._process: psutil.Process | None = None
        self._finished_at: float | None = None
        self._statuses_read_at = 0.0
        self._asked_at = monotonic()

    @property
    def unanswered_seconds(self) -> float:
        """How long we have waited for the session's first sign of life, or 0 once it has come."""
        alive = self.statuses or self.over or (self._script_output and self._pid)
        return 0.0 if alive else monotonic() - self._asked_at

    @property
    def ranks(self) -> int:
        """How many ranks the session has on this machine, or 1 until one has been built."""
        return max((built.local_ranks for built in self.own(evidence.Built)), default=1)

    def own(self, kind: type[E]) -> list[E]:
        """Events about the session as a whole, rather than about one of its runs."""
        return self._own_events[kind]

    def read_events(self) -> None:
        """Take in the events that the session's processes have recorded since the last call."""
        for key, event in self._reader.new_events():
            self.add(key, event)

    def add(self, key: RunKey, event: Event) -> None:
        """Keep an event, and list it for `own` if it is about the session as a whole."""
        log.debug("Session %s recorded %s for %s.", self.folder.name, type(event).__name__, key)
        self.events.append((key, event))
        if not key.method:
            for kind in type(event).__mro__:
                self._own_events[kind].append(event)

    def _describe_stall(self, hung: stopping.Hung) -> evidence.Stalled:
        """The event for a hung process, which is asked for its stack and goes on as it was."""
        on_thread = stacks.waits_for_thread(hung.pid)
        if hung.pid in self.statuses:
            stacks.request_stack(self.folder, hung.pid)
            sleep(_STACK_SECONDS)
        return hung.as_event(stacks.read_stack(self.folder, hung.pid), on_thread)

    def poll(self) -> None:
        """Read the session's files, and end it if it is done, dead or stuck."""
        if self.over:
            return
        if self._pid is None:
            self._pid = get(self.folder / server.PID_FILE)
            if self._pid is None:
                return
            with suppress(*reaping.UNREADABLE):
                self._process = psutil.Process(self._pid)
        self.exit_code = get(self.folder / server.EXIT_FILE)
        self.read_events()
        statuses_due = monotonic() - self._statuses_read_at > _STATUS_SECONDS
        if self.exit_code is not None or statuses_due:
            self.statuses = read_statuses(self.folder)
            self._statuses_read_at = monotonic()
        if statuses_due and self._process:
            self._idle_watch.look_at(self._process, self.statuses)
        launching = statuses_due and self._script_output and not self.own(evidence.Built)
        if launching and any(has_lost_the_hook(member, self.folder) for member in self._family()):
            self.add(RunKey(), evidence.Unusable(HOOK_LOST))
        if self.own(evidence.Unusable) and self._script_output:
            self.end(hurried=True)
        elif len(self.own(evidence.Finished)) >= self.ranks:
            self._end_after_exit_handlers()
        elif self.exit_code is not None or (statuses_due and self._dead_main_processes()):
            self._record_deaths()
        elif statuses_due and (overdue := self.hangs.overdue(self._with_script_status())):
            self.record_stall(overdue)

    def _end_after_exit_handlers(self) -> None:
        """End a finished session once its exit handlers have had their time.

        A launched program is ended at once.
        """
        self._finished_at = self._finished_at or monotonic()
        waited = monotonic() - self._finished_at
        if self._script_output or self.exit_code is not None or waited > _EXIT_HANDLER_SECONDS:
            self.end()

    def _with_script_status(self) -> dict[int, Status]:
        """The statuses, with one made up for a command that is running its own code.

        A command has no status of its own. Once it has made a loader, printing counts as progress.
        """
        pid = self._pid_of_python()
        own = self.statuses.get(pid)
        if not self._script_output or (own and own.stage != stages.IDLE):
            return self.statuses
        updates = self._script_output.chunks if self.own(evidence.Built) else 0
        stage = stages.LATE_RANKS if self.own(evidence.Finished) else stages.SCRIPT
        made_up = Status(updates, samples=0, key=RunKey(), worker=None, stage=stage, sample=None)
        return {**self.statuses, pid: made_up}

    def _dead_main_processes(self) -> list[int]:
        """Main processes that ended in mid-task. A launcher may keep running without them."""
        pids = {built.pid for built in self.own(evidence.Built)} - {self._pid_of_python()}
        dead = [pid for pid in pids if not reaping.is_running(pid)]
        if dead:
            self.statuses |= read_statuses(self.folder)
        return [
            pid for pid in dead if pid in self.statuses and self.statuses[pid].stage != stages.IDLE
        ]

    def _pid_of_python(self) -> int:
        """The id of the session's own Python process.

        In a Windows venv, what we start only starts Python, and passes its exit code on.
        """
        assert self._pid
        if not psutil.WINDOWS or self.ranks > 1:
            return self._pid
        building = (pid for pid, status in self.statuses.items() if status.stage == stages.BUILD)
        return next(chain((built.pid for built in self.own(evidence.Built)), building), self._pid)

    def _record_deaths(self) -> None:
        """End the session, and record a Died event for the main processes that crashed."""
        dead = self._dead_main_processes()
        own_pid = self._pid_of_python()
        if self.exit_code is not None and own_pid not in dead:
            dead.append(own_pid)
        self.end(hurried=True)  # A worker may be waiting for the process that died.
        self.read_events()
        stack_of = {
            pid: stacks.read_stack(self.folder, pid) for pid in dead if pid in self.statuses
        }
        # A launcher ends the other ranks when one crashes. Those have left no stack.
        crashed = [pid for pid, stack in stack_of.items() if stack]
        if not crashed:
            crashed = list(stack_of)[:1]
        for pid in crashed:
            status = self.statuses[pid]
            exit_code = self.exit_code if pid == own_pid else None
            death = evidence.Died(
                worker=None,
                stage=status.stage,
                index=status.sample,
                stack=stack_of[pid],
                ending=stacks.describe_exit(self.folder, pid, exit_code),
            )
            self.add(status.key, death)

    def record_stall(self, overdue: stopping.Hung) -> None:
        """Take the hung process's stack, end the session, and record a Stalled event."""
        stalled = self._describe_stall(overdue)
        self.end(hung_pid=overdue.pid)
        self.read_events()
        self.add(overdue.status.key, stalled)

    def _family(self) -> list[psutil.Process]:
        """Every process that belongs to the session. Some may be listed twice."""
        members = []
        if self._process:
            members += [self._process, *reaping.descendants(self._process)]
        if self._pid:
            members += reaping.in_session_of(self._pid)
        return members + self._members_outside_our_tree({process.pid for process in members})

    def _members_outside_our_tree(self, known: set[int]) -> list[psutil.Process]:
        """The session's processes that are not among the `known` ones.

        Ranks that srun starts are its daemon's children. They have our session's variable.
        """
        pids = {*self.statuses, *(built.pid for built in self.own(evidence.Built))}
        if psutil.MACOS and self.over:  # There, a daemon leaves our tree when its parent ends.
            pids.update(psutil.pids())
        found = []
        store = os.path.realpath(self.folder / STORE_FOLDER)
        for pid in pids - known:
            with suppress(*reaping.UNREADABLE):
                process = psutil.Process(pid)
                if process.environ().get(STORE_VARIABLE) == store:
                    found += [process, *reaping.descendants(process)]
        return found

    def ask_to_stop(self) -> None:
        """Ask each of the session's processes to stop after its sample, without waiting for it."""
        if not self.over:
            stopping.admit_no_more(self.folder)
            for process in self._family():
                stopping.ask_to_stop_reading(self.folder, process.pid)

    def finish_samples(
        self, hurried: bool = False, hung_pid: int | None = None
    ) -> list[stopping.Hung]:
        """Wait for each process but `hung_pid` to finish its sample. Returns those that hang.

        `hurried` shortens the wait for a process that uses neither the CPU nor the disk.
        """
        self.ask_to_stop()
        usual_limit = self.hangs.usual_limit
        patience = self.hangs.seconds
        idle_patience = min(patience, stopping.HURRIED_SECONDS) if hurried else patience
        others = [process for process in self._family() if process.pid != hung_pid]
        return stopping.finish_samples(
            self.folder, others, max(usual_limit, patience), max(usual_limit, idle_patience)
        )

    def end(self, hurried: bool = False, hung_pid: int | None = None) -> None:
        """Let the session's processes finish their samples, and then kill them."""
        if not self.over:
            self.abandoned = self.finish_samples(hurried, hung_pid)
            self.kill()

    def kill(self) -> None:
        """Kill the session's processes at once, and remove the files that they wrote."""
        if not self.over:
            log.info("Session %s is ended. Its exit code was %s.", self.folder.name, self.exit_code)
            self.over = True
            folders = self._current_folders()
            self.shm_managers = reaping.kill_family(self._family)
            self.refusals = Refusals(self.folder / STORE_FOLDER, folders)
            shared_blocks.remove_made(self.folder / STORE_FOLDER)
            self._excuse_refused_writes()
            self._remove_store()

    def _current_folders(self) -> set[str]:
        """Those of the processes that have built a loader, and are still running."""
        folders = set()
        for built in self.own(evidence.Built):
            with suppress(*reaping.UNREADABLE):
                folders.add(psutil.Process(built.pid).cwd())
        return folders

    def _remove_store(self) -> None:
        """Remove the store, but for the folders of torch's shared memory managers.

        Those end later, and abort with a message if their folder has gone.
        """
        store = self.folder / STORE_FOLDER
        remove_tree_except(store, list(store.rglob(f"{reaping.SHM_FOLDER_PREFIX}*")))

    def explain_refusal(self, error: str, may_be_native: bool = True) -> str | None:
        """Why the private view may have caused the error, or None."""
        refusals = self.refusals
        if not self.over:
            refusals = Refusals(self.folder / STORE_FOLDER, self._current_folders())
        if reason := refusals.explain_missing_file(error):
            return reason
        return refusals.explain(error, self.printed_lines(), may_be_native)

    def printed_lines(self) -> list[str]:
        """The lines of output in which a program may have said that it was refused."""
        return self._output.last_lines(_LINES_SEARCHED)

    def _excuse_refused_writes(self) -> None:
        """Mark each run as not checked whose error may come from the private view."""
        if self.refusals.of_a_manager:
            for key in {key for key, _ in self.events if key.method}:
                self.add(key, evidence.NotChecked(self.refusals.of_a_manager, whole_run=True))
            return
        for key, event in list(self.events):
            error = str(event.error) if isinstance(event, (evidence.Raised, ErrorsCaught)) else ""
            by_python = isinstance(event, evidence.SampleFailed) and event.in_python_file_call
            if error and (reason := self.explain_refusal(error, may_be_native=not by_python)):
                self.add(key, evidence.NotChecked(reason, whole_run=True))
