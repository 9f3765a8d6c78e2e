import re

from loaderdoctor.model.harms import StorageSent
from loaderdoctor.model.remedies import CloneView
from loaderdoctor.model.words import counted, size
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run

_MANY_TIMES = 4
_MUCH_IN_A_BATCH = 1_000_000
_MUCH_ONCE = 64_000_000


def detect(run: Run, case: Case) -> Faults:
    remedies = (CloneView(run.loader.reads_at),) if run.loader.reads_at else ()
    for event in run.all(StorageSent):
        used, sent = sum(event.used_bytes), sum(event.sent_bytes)
        pairs = zip(event.used_bytes, event.sent_bytes, strict=True)
        batches = sum(whole > _MANY_TIMES / 2 * part for part, whole in pairs)
        often = batches > 1 and sent >= _MUCH_IN_A_BATCH * batches
        if sent >= _MANY_TIMES * used and (often or sent >= _MUCH_ONCE):
            path = "batch" + re.sub(r"(?<=.)\[\d+\]$", "[0]", event.field)
            yield Fault(
                path,
                f"{path} is a small view that drags a large tensor along",
                Fix("Call .clone() on the slice before returning it.", remedies=remedies),
                detail=f"In {counted(batches, 'batch')}, a worker put "
                f"{size(sent)} into shared memory to send {size(used)}.",
                symptom="slow loading, and shared memory that fills up.",
                source=run.loader.reads_at,
                key="view",
            )


RULE = Rule("view-of-large-tensor", "warning", detect)
