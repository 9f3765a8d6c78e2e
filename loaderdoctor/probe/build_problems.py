"""Says why a session never got as far as having a loader. It runs in the supervisor."""

from loaderdoctor.hooking.launching import FOREIGN_PYTHON_FILE
from loaderdoctor.model import evidence
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.version import VERSION
from loaderdoctor.model.words import duration
from loaderdoctor.private_files.other_processes import OUT_OF_REACH
from loaderdoctor.probe.handle import SessionHandle
from loaderdoctor.probe.supervisor import Supervisor
from loaderdoctor.process.stacks import describe_exit
from loaderdoctor.targets.command import Command
from loaderdoctor.targets.target import Target


def _command_problem(session: SessionHandle, output: str) -> str:
    """Why a command never reached a loader. `output` is the last lines that it printed."""
    loader = "training loader" if session.own(evidence.LoaderPassed) else "DataLoader"
    foreign = session.folder / FOREIGN_PYTHON_FILE
    if foreign.exists():
        return (
            f"The command runs {foreign.read_text()}, where loaderdoctor {VERSION} is not "
            "installed. Install it there, or run the command with a Python that has it."
        )
    if stalls := session.own(evidence.Stalled):
        return (
            f"The command did not iterate a {loader} in {duration(stalls[0].seconds)}. "
            f"If it is only slow, raise {Argument.PATIENCE}.{output}"
        )
    if session.exit_code:
        ending = describe_exit(session.folder, pid=0, code=session.exit_code)
        return f"The command ended with {ending} before it iterated a {loader}.{output}"
    refused = output if OUT_OF_REACH in output else ""
    return f"The command finished without iterating a {loader}.{refused}"


def _build_problem(session: SessionHandle, supervisor: Supervisor, target: Target) -> str | None:
    """What the session's events say went wrong before it had a loader, or None if nothing did."""
    if unusable := session.own(evidence.Unusable):
        return unusable[0].message
    if session.own(evidence.Built):
        return None
    if isinstance(target.source, Command):
        return _command_problem(session, supervisor.last_output())
    for stop in session.own(evidence.Stopped):
        lines = "".join(
            f"\n  {frame.location} in {frame.function}\n    {frame.code}"
            for frame in stop.stack
            if frame.yours
        )
        if isinstance(stop, evidence.Stalled):
            return (
                f"Building the target did not finish in {duration(stop.seconds)}. "
                f"If it is only slow, raise {Argument.PATIENCE}.{lines}"
            )
        if isinstance(stop, evidence.Died):
            return f"Building the target ended the process with {stop.ending}.{lines}"
    return f"The probe ended before it had built the target.{supervisor.last_output()}"


def with_refusal(problem: str, session: SessionHandle, supervisor: Supervisor) -> str:
    """`problem`, and a write that we refused if the problem or the output points to one.

    A shell goes on after a write that was refused, so the cause may be further up.
    """
    text = problem + supervisor.last_output()
    reason = (
        session.refusals.explain(text)
        or session.refusals.explain_output(session.printed_lines())
        or session.refusals.explain_missing_folder(text)
    )
    return f"{problem}\nThe cause may be that {reason}." if reason else problem


def build_problem(session: SessionHandle, supervisor: Supervisor, target: Target) -> str | None:
    """Why a session that is over did not build the target, or None if it did."""
    problem = _build_problem(session, supervisor, target)
    if not problem:
        return problem
    return with_refusal(problem, session, supervisor)
