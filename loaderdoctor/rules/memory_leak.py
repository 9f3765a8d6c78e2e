from loaderdoctor.model.harms import Leaked
from loaderdoctor.model.words import size
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, writes_to
from loaderdoctor.rules.shared.scaling import in_all_workers, samples_for_each_worker

_MUCH_IN_AN_EPOCH = 50_000_000
_MUCH_IN_A_SAMPLE = 50_000


def detect(run: Run, case: Case) -> Faults:
    for leak in run.all(Leaked):
        epoch = leak.per_sample * (samples_for_each_worker(run) or 0)
        if leak.resource != "memory" or (
            epoch < _MUCH_IN_AN_EPOCH and leak.per_sample < _MUCH_IN_A_SAMPLE
        ):
            continue
        place = leak.place
        scaled = f" In one epoch that is {in_all_workers(epoch, run)}." if epoch else ""
        yield Fault(
            place.path if place else None,
            f"{place.path if place else 'memory'} grows with every sample",
            Fix(
                f"Stop adding to `{place.attribute}`, or bound it with deque(maxlen=...)."
                if place
                else "No Python container grows, so look for a native object that each read makes "
                "and never closes, such as a figure or a decoder."
            ),
            detail=f"Reading the same samples again and again took {size(leak.per_sample)} more "
            f"each time.{scaled}",
            symptom="memory climbs until the job is killed.",
            source=place.source if place else run.loader.reads_at,
            explains=writes_to(place, run),
        )


RULE = Rule("memory-leak", "warning", detect)
