"""The findings of a watched job. It runs in the watcher.

Each rule's file has its advice and its thresholds. This file adds where and when a fault struck.
"""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from loaderdoctor.model.code import Error, Frame, Place, innermost_of_yours
from loaderdoctor.model.lifetime import ErrorsCaught
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.model.report import Finding
from loaderdoctor.model.secrets import redact, redact_message
from loaderdoctor.model.words import for_the_shell, size
from loaderdoctor.rules import (
    batch_unloadable,
    collate_fails,
    epoch_not_set,
    errors_swallowed,
    fd_leak,
    memory_leak,
    outlier_batch,
    sample_fails,
    stale_workers,
    worker_crash,
    worker_hang,
)
from loaderdoctor.rules.base import Fault, Fix
from loaderdoctor.rules.catalogue import RULES
from loaderdoctor.rules.shared.watched_jobs import SEE_CHECK, Rate
from loaderdoctor.watching.notes import LargeBatch, LoaderNotes, Outlier, ReaderNotes, ReadError
from loaderdoctor.watching.status import Stage

_BY_MESSAGE = ("cuda-before-fork", "child-processes", "shm-too-small", "too-many-fds")
_ACTIVITIES = {
    Stage.INIT: "starting",
    Stage.COLLATE: "collating",
    Stage.IDLE: "between batches",
    Stage.EXIT: "shutting down",
}


@dataclass(frozen=True)
class Where:
    """The loader, epoch, process and sample of an incident."""

    loader: LoaderNotes
    epoch: int
    reader: ReaderNotes | None = None
    index: str | None = None

    @property
    def path(self) -> str | None:
        """The sample as a finding names it: "dataset[7]", "dataset" for a stream, or None."""
        if self.reader and self.reader.is_stream:
            return "dataset"
        if not self.index:
            return self.index
        return f"dataset[{self.index}]"

    @property
    def sample(self) -> str:
        """The sample, in words for a message."""
        if self.reader and self.reader.is_stream:
            return f"sample {self.index} of its share of the stream"
        return self.path or "a sample"

    @property
    def process(self) -> str:
        """The process, in words for a message."""
        if not self.reader or not self.reader.in_worker:
            return "the main process"
        return "a worker" if self.reader.worker is None else f"worker {self.reader.worker}"

    def activity(self, stage: Stage) -> str:
        """What the process was doing at `stage`, in words that follow "while"."""
        return _ACTIVITIES.get(stage, f"reading {self.sample}")


class Memory(NamedTuple):
    """The last readings before a process died."""

    resident: int
    free: int
    shared_used: int
    shared_size: int | None


def _rule_known_by(error: Error) -> str | None:
    """The rule whose fault always comes with this error's message, if there is one."""
    for name in _BY_MESSAGE:
        if any(phrase in error.message for phrase in RULES[name].errors):
            return name
    return None


def _fault_in_reading(where: Where, raised: ReadError) -> tuple[str, Fault]:
    """The rule and the fault for an exception, by what its process was doing."""
    error = raised.error
    if raised.during == "collate":
        if raised.misfit and raised.misfit.field is not None:
            return "collate-fails", collate_fails.misfit(raised.misfit, where.loader.name)
        message = f"collating raised {error}"
        return "collate-fails", Fault("collate_fn", message, collate_fails.GENERAL_FIX)
    if raised.during == "init":
        message = f"starting a worker raised {error}"
        return "worker-crash", Fault(None, message, worker_crash.INIT_FIX)
    if raised.during == "send":
        message = f"a batch could not be sent back: {error}"
        return "batch-unpicklable", Fault("batch", message, Fix(SEE_CHECK))
    message = f"{where.sample} raised {error}"
    return "sample-fails", Fault(where.path, message, sample_fails.FIX_IN_WATCHED_JOB)


def _memory_before_death(memory: Memory) -> str:
    """A sentence on how much memory was held and free just before a process died."""
    held = f"it held {size(memory.resident)}, " if memory.resident else ""
    sentence = f"Just before, {held}{size(memory.free)} of memory was free"
    if not memory.shared_size:
        return f"{sentence}."
    shared = f"{size(memory.shared_used)} of {size(memory.shared_size)}"
    return f"{sentence}, and /dev/shm had {shared} in use."


class Incidents:
    """Turns each kind of incident in a watched job into a finding."""

    def __init__(self, words: Sequence[str]) -> None:
        self._command = redact(for_the_shell(words))

    def _command_to_read_alone(self, where: Where) -> str:
        """A `check` command for the incident's sample, or "" if its index cannot be typed."""
        with suppress(ValueError, SyntaxError):
            if where.index and where.path != "dataset":
                ast.literal_eval(where.index)
                flags = [f"--sample={where.index}", "--in-loader", where.loader.label]
                return f"loaderdoctor check {for_the_shell(flags)} -- {self._command}"
        return ""

    def _finding(self, rule: str, fault: Fault, where: Where, says_when: bool = True) -> Finding:
        """The finding for a fault, with a command that reads its sample alone if there is one.

        `says_when` adds the epoch and the process to its detail.
        """
        loader = where.loader
        command = self._command_to_read_alone(where)
        detail = fault.detail
        if says_when:
            process = f", in {where.process}" if where.reader else ""
            detail = f"{detail} This was in epoch {where.epoch} (the first is 0){process}."
        fix = fault.fix.text
        if command and where.epoch:
            fix += (
                " It came after the first epoch, so look also at what changes between epochs. The "
                "command below reads that sample afresh, so it passes if the cause builds up or is "
                "random:"
            )
        elif command:
            fix += " The command below reads that sample alone:"
        return Finding(
            rule=rule,
            severity="note" if fault.only_a_note else RULES[rule].severity,
            path=fault.path,
            message=redact_message(fault.message),
            fix=fix,
            start_methods=(loader.start_method or NO_WORKERS,),
            also_at=fault.also_at,
            count=fault.count,
            detail=redact_message(detail.strip()),
            symptom=fault.symptom,
            fix_code=command,
            source=fault.source or innermost_of_yours(fault.stack),
            stack=fault.stack,
            loader=loader.label,
            ranks=() if loader.rank is None else (loader.rank,),
        )

    def raised(self, where: Where, raised: ReadError) -> Finding:
        """The finding for an exception in a process that was reading, collating or sending."""
        rule, fault = _fault_in_reading(where, raised)
        error = raised.error
        if raised.misfit and raised.misfit.field is not None:
            where = replace(where, index=raised.misfit.index)
            fault = replace(fault, detail=f'The error was "{error}".')
        if known := _rule_known_by(error):
            rule = known
            fix = Fix(f"`loaderdoctor explain {known}` has the causes and their fixes.")
            fault = replace(fault, fix=fix)
        return self._finding(rule, replace(fault, stack=error.frames), where)

    def loader_raised(self, where: Where, error: Error) -> Finding:
        """The finding for an error that the training loop got, and no reading process explains."""
        if fault := batch_unloadable.in_watched_job(error):
            return self._finding("batch-unloadable", fault, where)
        phrases = RULES["unpicklable"].errors
        is_pickling = any(phrase.lower() in error.message.lower() for phrase in phrases)
        rule = _rule_known_by(error) or ("unpicklable" if is_pickling else "worker-crash")
        message = f"the loader stopped with {str(error).splitlines()[-1]}"
        fault = Fault(where.path, message, Fix(SEE_CHECK), stack=error.frames)
        return self._finding(rule, fault, where)

    def died(
        self, where: Where, stage: Stage, ending: str, stack: tuple[Frame, ...], memory: Memory
    ) -> Finding:
        """The finding for a reading process that died. `ending` names its signal or exit code."""
        fault = Fault(
            where.path,
            f"{where.process} ended with {ending} while {where.activity(stage)}",
            worker_crash.EXIT_FIX if stage is Stage.EXIT else worker_crash.fix_for(ending),
            detail=_memory_before_death(memory) if ending in ("SIGKILL", "SIGBUS") else "",
            stack=stack,
        )
        return self._finding("worker-crash", fault, where)

    def stalled(self, where: Where, stage: Stage, stack: tuple[Frame, ...]) -> Finding:
        """The finding for a reader that hangs, or for a loop that waits while none reads."""
        if where.reader:
            message = f"{where.process} stalled while {where.activity(stage)}"
            fix = worker_hang.FIX
        else:
            message = "the training loop waited, and no worker was reading"
            fix = Fix(SEE_CHECK)
        return self._finding("worker-hang", Fault(where.path, message, fix, stack=stack), where)

    def outlier(self, where: Where, outlier: Outlier, batch: LargeBatch | None) -> Finding:
        """The finding for a job that failed just after a batch far larger than the usual one."""
        where = replace(where, index=batch.index if batch else None)
        shapes = batch.shapes if batch else ""
        fault = outlier_batch.in_watched_job(
            where.path, outlier.batch, outlier.size, outlier.usual, shapes
        )
        return self._finding("outlier-batch", fault, where)

    def memory_grows(self, where: Where, rate: Rate, free: int) -> Finding:
        workers = max(1, where.loader.workers)
        fault = memory_leak.in_watched_job(rate, workers, free, where.loader.persistent)
        return self._finding("memory-leak", replace(fault, path=where.path), where)

    def descriptors_grow(self, where: Where, rate: Rate, limit: int | None) -> Finding:
        fault = fd_leak.in_watched_job(rate, limit, where.loader.persistent)
        return self._finding("fd-leak", replace(fault, path=where.path), where)

    def swallows(self, loader: LoaderNotes, caught: ErrorsCaught, traced: int) -> Finding:
        """The finding for an `except` clause that hid errors, in `traced` samples that met it."""
        fault = errors_swallowed.fault_of(loader.name, [caught], traced)
        fault = replace(fault, detail=f"{fault.detail} Those are the samples that were traced.")
        return self._finding("errors-swallowed", fault, Where(loader, epoch=0), says_when=False)

    def stale(self, where: Where, place: Place) -> Finding:
        """The finding for a changed value that persistent workers never see."""
        return self._finding("stale-workers", stale_workers.in_watched_job(place), where)

    def epoch_not_set(self, where: Where) -> Finding:
        fault = epoch_not_set.in_watched_job(where.loader.same_order_epochs, where.loader.made_at)
        return self._finding("epoch-not-set", fault, where, says_when=False)
