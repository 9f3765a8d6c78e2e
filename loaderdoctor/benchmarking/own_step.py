"""Running a command until its own training step has been timed."""

import sys
from collections.abc import Callable
from dataclasses import replace

from loaderdoctor.benchmarking.timing.own_step import (
    MOST_SECONDS,
    MOST_STEPS,
    StepsTimed,
    follow_command,
)
from loaderdoctor.model import evidence
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.throughput import OwnStep
from loaderdoctor.model.words import duration
from loaderdoctor.probe.build_problems import build_problem, with_refusal
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor

NOTICE = (
    f"The command will now train for up to {MOST_STEPS} steps, or about {MOST_SECONDS} s. The "
    "files\nthat it writes are thrown away. What it sends to a tracker or a server does arrive."
)


def time_own_step(supervisor: Supervisor, plan: Plan, progress: Callable[[str], None]) -> OwnStep:
    progress("timing the command's own step")
    session = supervisor.start(replace(plan, follow_command=follow_command))
    while not session.over and not session.own(StepsTimed):
        supervisor.poll()
    session.end(hurried=True)
    for timed in session.own(StepsTimed):
        return timed.step
    if session.own(evidence.Unusable) or not session.own(evidence.Built):
        raise UsageError(str(build_problem(session, supervisor, plan.target)))
    what = "ended"
    for stall in session.own(evidence.Stalled):
        what = (
            f"made no progress for {duration(stall.seconds)} (if it is only slow, raise --patience)"
        )
    problem = f"The command {what} before its step was timed.{supervisor.last_output()}"
    raise UsageError(with_refusal(problem, session, supervisor))


def announce() -> None:
    print(NOTICE, file=sys.stderr, flush=True)
