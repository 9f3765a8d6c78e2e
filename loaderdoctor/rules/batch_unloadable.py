from loaderdoctor.model import evidence
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run
from loaderdoctor.rules.shared.culprits import batch_fault

_MESSAGE = "leaves a worker, but the main process cannot load it"


def detect(run: Run, case: Case) -> Faults:
    for failure in run.all(evidence.ReceiveFailed):
        culprits = [one for event in run.all(evidence.BatchSuspects) for one in event.culprits]
        symptom = f'"{failure.error}" in the training loop.'
        for culprit in culprits:
            yield batch_fault(culprit, _MESSAGE, symptom, failure)
        if failure.unpickling and not culprits:
            yield Fault(
                "batch",
                f"a batch {_MESSAGE}",
                Fix("Return built-in containers, or classes that the main process can import."),
                symptom=symptom,
                source=failure.error.source,
                explains=(failure,),
            )


RULE = Rule(
    "batch-unloadable",
    "error",
    detect,
    errors=("_ForkingPickler.loads(res)", "__new__() missing"),
)
