import re
from collections.abc import Iterator

from loaderdoctor.model.evidence import Run
from loaderdoctor.model.harms import Dragged
from loaderdoctor.model.words import counted, size
from loaderdoctor.rules.base import Case, Fault, Fix, Rule

_MANY_TIMES = 4
_MUCH_IN_A_BATCH = 1_000_000
_MUCH_ONCE = 64_000_000


def detect(run: Run, case: Case) -> Iterator[Fault]:
    for event in run.all(Dragged):
        often = event.batches > 1 and event.sent_bytes >= _MUCH_IN_A_BATCH * event.batches
        if event.sent_bytes >= _MANY_TIMES * event.used_bytes and (
            often or event.sent_bytes >= _MUCH_ONCE
        ):
            path = "batch" + re.sub(r"(?<=.)\[\d+\]$", "[0]", event.field)
            yield Fault(
                path,
                f"{path} is a small view that drags a large tensor along",
                Fix("Call .clone() on the slice before returning it."),
                detail=f"In {counted(event.batches, 'batch')}, a worker put "
                f"{size(event.sent_bytes)} into shared memory to send {size(event.used_bytes)}.",
                symptom="slow loading, and shared memory that fills up.",
                source=run.loader.reads_at,
                key="view",
            )


RULE = Rule("view-of-large-tensor", "warning", detect)
