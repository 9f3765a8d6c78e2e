"""Times the windows that the supervisor asks for, until it is ended.

It runs in a session. The supervisor only makes the `BenchTask`, and its side is `../runner.py`.
"""

from dataclasses import dataclass
from itertools import count
from time import sleep
from typing import TYPE_CHECKING, ClassVar

from loaderdoctor.benchmarking.timing import messages
from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.frameworks.choosing_consumer import consumer_for
from loaderdoctor.frameworks.consumer import SimulatedStep
from loaderdoctor.internals import processes
from loaderdoctor.model import stages
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.frameworks import NOT_OFFERED
from loaderdoctor.private_files import entering
from loaderdoctor.probe import session, workers
from loaderdoctor.probe.failures import record_failure
from loaderdoctor.process.journal import Journal, RunKey, get
from loaderdoctor.targets.target import Reference, resolve_callable

if TYPE_CHECKING:
    from loaderdoctor.frameworks.parts import LoaderParts

_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class BenchTask:
    """What a benchmark's session does with the target that it has built."""

    takes_one_loader: ClassVar[bool] = True
    start_method: str | None
    device: str
    step: Reference | None
    simulated_step: SimulatedStep | None

    def perform(self, all_parts: dict[int, "LoaderParts"], journal: Journal) -> None:
        """Say that the session is ready, and then answer each request in turn. It never returns."""
        from loaderdoctor.benchmarking.speedups.analysis import AnalysisRun
        from loaderdoctor.benchmarking.timing import fetching, window
        from loaderdoctor.benchmarking.timing.epochs import EpochRun

        ((loader_number, parts),) = all_parts.items()
        step = self.simulated_step or resolve_callable(self.step)
        consumer = consumer_for(self.device, step)
        method = self.start_method or parts.context_method or processes.default_start_method()
        if method not in parts.start_methods:
            raise UsageError(f"This loader cannot be timed under {method}, as {NOT_OFFERED}.")
        is_slowed = entering.installed_areas().holds_every_write
        journal.record(
            messages.Ready(consumer.device_name, consumer.gpus, method, consumer.can_pin, is_slowed)
        )
        journal.key = RunKey(journal.key.rank, loader_number, method)
        indices = window.FreshIndices(parts)
        for serial in count():
            journal.set_stage(stages.IDLE)
            while (request := get(messages.request_file(journal.folder, serial))) is None:
                sleep(_POLL_SECONDS)
            run: AnalysisRun | window.WindowRun
            if isinstance(request, messages.AnalysisRequest):
                run = AnalysisRun(request, parts, journal)
            else:
                run_class = EpochRun if request.whole_epochs else window.WindowRun
                run = run_class(request, parts, indices, consumer, journal)
            outcome: messages.Answer
            try:
                outcome = run.answer(serial)
            except window.StepError as error:
                outcome = messages.StepBroke(serial, str(error))
            except window.NoBatch:
                outcome = messages.LoaderBroke(serial, "the loader gave no batch")
            except Exception as error:
                loader_hooks().ignore_deaths(run.iterator)
                record_failure(error, run.iterator, journal)
                outcome = messages.LoaderBroke(serial)
            for hung in workers.stop(run.iterator, journal, session.facts.patience):
                journal.record(hung.as_event())
                outcome = messages.LoaderBroke(serial)
            fetching.change_in_force.close()
            journal.record(messages.IndicesDrawn(indices.drawn))
            journal.record(outcome)
