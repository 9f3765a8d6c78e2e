"""Runs a command until its own training step has been timed. It runs in the supervisor.

The side that runs inside the command is `timing/own_step.py`.
"""

import sys
from dataclasses import replace

from loaderdoctor.benchmarking.timing.own_step import OwnLoop
from loaderdoctor.benchmarking.timing.timed_loop import (
    MOST_SECONDS,
    MOST_STEPS,
    LoopStopped,
    SettingsRefused,
    StepsTimed,
)
from loaderdoctor.frameworks.consumer import SimulatedStep
from loaderdoctor.model import evidence
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.throughput import OwnStep
from loaderdoctor.model.words import duration
from loaderdoctor.probe.build_problems import build_problem, with_refusal
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor

NOTICE = (
    f"The command will now train for about {MOST_STEPS} batches or {MOST_SECONDS} s, and a few "
    "more times to\ntry the advice. The files that it writes are thrown away. What it sends to a\n"
    "tracker or a server does arrive."
)
_NEGLIGIBLE_SHARE = 0.02
_FEWEST_CORES = 0.1


class CannotGiveSettings(Exception):
    """The loader chooses its own workers."""


def time_loop(supervisor: Supervisor, plan: Plan, loop: OwnLoop) -> StepsTimed:
    """Start the command as a session, have `loop` time its steps, and end it."""
    session = supervisor.start(replace(plan, follow_command=loop))
    while not session.over and not session.own(LoopStopped):
        supervisor.poll()
    session.end(hurried=True)
    if timings := session.own(StepsTimed):
        return timings[0]
    if session.own(SettingsRefused):
        raise CannotGiveSettings
    if session.own(evidence.Unusable) or not session.own(evidence.Built):
        raise UsageError(str(build_problem(session, supervisor, plan.target)))
    what = "ended"
    if stalls := session.own(evidence.Stalled):
        what = (
            f"made no progress for {duration(stalls[-1].seconds)} "
            f"(if it is only slow, raise {Argument.PATIENCE})"
        )
    problem = f"The command {what} before its step was timed.{supervisor.last_output()}"
    raise UsageError(with_refusal(problem, session, supervisor))


def simulated_like(own: OwnStep) -> SimulatedStep:
    """A simulated step that behaves like the command's own, for the sweep to feed.

    On a GPU the host's cores are left out, since waiting for the GPU keeps one busy too. So is the
    copy of each batch, which the sweep makes itself.
    """
    milliseconds = max(0.0, own.milliseconds - own.copy_milliseconds)
    ahead_milliseconds = min(own.ahead_milliseconds, milliseconds)
    runs_ahead = ahead_milliseconds > _NEGLIGIBLE_SHARE * own.milliseconds
    uses_cores = not own.on_gpu and own.cores > _FEWEST_CORES
    batches = own.batches_per_step
    return SimulatedStep(
        seconds=batches * milliseconds / 1000,
        ahead_seconds=batches * ahead_milliseconds / 1000 if runs_ahead else 0.0,
        cores=own.cores if uses_cores else 0.0,
        batches=batches,
    )


def announce() -> None:
    """Tell the user that their command is about to train."""
    print(NOTICE, file=sys.stderr, flush=True)
