from collections import defaultdict

from loaderdoctor.model.code import PATHS_LISTED
from loaderdoctor.model.lifetime import Delivered, ErrorsCaught
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, sample_path

_SMALL_SHARE = 0.01
_OUTCOMES = {
    "replaced": "gives another sample in its place",
    "none": "gives None in its place",
    "placeholder": "gives a constant in its place",
    "skipped": "skips it",
}


def _natural(index: str) -> tuple[int, str]:
    return len(index), index


def detect(run: Run, case: Case) -> Faults:
    by_handler = defaultdict(list)
    for event in run.all(ErrorsCaught):
        by_handler[event.handler].append(event)
    for handler, events in by_handler.items():
        events.sort(key=lambda event: [_natural(index) for index in event.indices])
        first, count = events[0], sum(event.count for event in events)
        read = max(count, run.samples_read + count * (first.outcome == "skipped"))
        indices = sorted({one for event in events for one in event.indices}, key=_natural)
        paths = [sample_path(index) for index in indices[: PATHS_LISTED + 1]] or ["dataset"]
        share = f"{count:,} of {read:,} samples ({count / read:.1%})"
        example = f"For {sample_path(first.indices[0]) if indices else 'one of them'}"
        is_rare = count < _SMALL_SHARE * read
        yield Fault(
            paths[0],
            f"{run.loader.name} hides an error in {share}",
            Fix(
                "Repair these samples' data, or filter them out once, when the dataset is made. "
                "Catch only the error that you expect, and count how often it comes."
            ),
            detail=f'{example}, it catches "{first.error}" at this line, and '
            f"{_OUTCOMES[first.outcome]}." + " Only a note, as that is under 1%." * is_rare,
            symptom="no error, but the model never sees these samples.",
            source=handler,
            stack=first.error.frames,
            also_at=tuple(paths[1:]),
            count=count if indices else 1,
            key=handler,
            only_a_note=is_rare,
            explains=tuple(run.all(Delivered)),  # A wrapper may drop the batches that are empty.
        )


RULE = Rule("errors-swallowed", "warning", detect)
