from loaderdoctor.model.harms import EpochCompared
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run
from loaderdoctor.rules.shared.coverage import is_about_samples, tally


def detect(run: Run, case: Case) -> Faults:
    for compared in filter(is_about_samples, run.all(EpochCompared)):
        if compared.missing:
            yield Fault(
                "dataset",
                f"workers leave out samples of {run.loader.name}",
                Fix("Share the items out with no remainder: `items[info.id :: info.num_workers]`."),
                detail=tally(compared, run),
                symptom="no error, but the model never sees some samples.",
                source=run.loader.reads_at,
            )


RULE = Rule("missing-samples", "error", detect)
