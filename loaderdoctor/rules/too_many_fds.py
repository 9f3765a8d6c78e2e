from loaderdoctor.model.evidence import Event, ReceiveFailed, RoundTrip, StartFailed
from loaderdoctor.model.harms import BatchSizes
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.rules.base import Case, Fault, Faults, Fix, Rule, Run, raised_with
from loaderdoctor.rules.shared.culprits import start_failures

_PHRASES = ("too many fds", "Too many open files", "received 0 items of ancdata")


def detect(run: Run, case: Case) -> Faults:
    if not run.launched.workers:
        return
    raised = raised_with(run, *_PHRASES)
    trip = run.first(RoundTrip)
    limit = run.launched.descriptor_limit
    if trip and any(isinstance(failure, StartFailed) for failure in raised):
        place = trip.most_tensors
        bound = (
            "forkserver passes about 250" if run.method == "forkserver" else f"the limit is {limit}"
        )
        yield Fault(
            place.path if place else "dataset",
            f"{place.path if place else 'the dataset'} holds too many tensors to send to a worker",
            Fix("Keep them as one large tensor, with torch.stack or torch.cat and offsets."),
            detail=f"Each of {trip.storages:,} tensors takes a descriptor, and {bound}.",
            symptom=f'"{raised[0].error}" as the loader starts.',
            source=place.source if place else None,
            explains=tuple(start_failures(run)),
        )
        return
    # If the run without workers runs out too, the dataset leaks them, and its error says where.
    failures: list[Event] = [one for one in raised if not case.also_without_workers(run, one)]
    sizes = run.all(BatchSizes) + case.runs[NO_WORKERS].all(BatchSizes)
    storages = max((event.storages for event in sizes), default=0)
    queued = storages * min(run.loader.prefetch_factor, run.loader.batches or 1 << 30)
    # A spawned worker may not have the main process's sharing strategy, so its own comes first.
    by_descriptor = bool(sizes) and sizes[0].sent_by_descriptor
    if failures or (by_descriptor and limit and queued > limit):
        yield Fault(
            "batch",
            "the batches in flight need too many file descriptors",
            Fix(
                "Stack each batch into a few tensors or return NumPy arrays, and .clone() tensors "
                "that you keep. Or raise the limit with `ulimit -n`."
            ),
            detail=f"A batch has {storages:,} separate tensors, each of which takes a descriptor. "
            f"A worker queues {queued:,}, and the limit is {limit}.",
            symptom='"Too many open files", "received 0 items of ancdata", or a hang.',
            explains=(*failures, *run.all(ReceiveFailed)),
        )


RULE = Rule(
    "too-many-fds",
    "error",
    detect,
    errors=(*_PHRASES, "Communication with the workers is no longer possible"),
)
