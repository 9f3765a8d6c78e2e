from collections.abc import Iterator

from loaderdoctor.model import evidence
from loaderdoctor.model.evidence import Run
from loaderdoctor.model.words import duration
from loaderdoctor.rules.base import Case, Fault, Fix, Rule
from loaderdoctor.rules.shared.stops import stop_fault


def detect(run: Run, case: Case) -> Iterator[Fault]:
    for stall in run.all(evidence.Stalled):
        state = "using the CPU or the disk" if stall.busy else "waiting"
        yield stop_fault(
            stall,
            run,
            case,
            "does not return",
            f"a hang, with nothing printed. It was still {state} after {duration(stall.seconds)}.",
            Fix(
                "Give this loop or wait a limit, and raise an error that names the sample. "
                "If it is only slow, raise --patience."
            ),
        )


RULE = Rule("worker-hang", "error", detect, errors=("DataLoader timed out",))
