"""A benchmark session: it carries out the supervisor's orders until it is ended."""

from dataclasses import dataclass
from itertools import count
from time import sleep
from typing import TYPE_CHECKING, ClassVar

from loaderdoctor.internals import loaders, processes
from loaderdoctor.model import stages
from loaderdoctor.model.evidence import Stalled
from loaderdoctor.probe.bench import orders
from loaderdoctor.probe.runtime import session, workers
from loaderdoctor.probe.runtime.failures import record_failure
from loaderdoctor.probe.runtime.journal import Journal, RunKey, get
from loaderdoctor.targets.target import Reference, resolve_callable

if TYPE_CHECKING:
    from loaderdoctor.targets.recipe import Recipe

_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class BenchTask:
    takes_one_loader: ClassVar[bool] = True
    start_method: str | None
    device: str
    step: Reference | None
    step_ms: float | None

    def perform(self, recipes: dict[int, "Recipe"], journal: Journal) -> None:
        import torch

        from loaderdoctor.probe.bench.consumers import consumer_class
        from loaderdoctor.probe.bench.window import FreshIndices, NoBatch, StepError, WindowRun

        ((number, recipe),) = recipes.items()
        make_consumer = consumer_class(self.device)
        consumer = make_consumer(resolve_callable(self.step), self.step_ms)
        method = self.start_method or recipe.context_method or processes.default_start_method()
        gpus = torch.cuda.device_count() if consumer.device_name else 0
        journal.record(orders.Ready(consumer.device_name, gpus, method))
        journal.key = RunKey(journal.key.rank, number, method)
        indices = FreshIndices(recipe)
        for serial in count():
            journal.beat(stages.IDLE)
            while (order := get(orders.order_file(journal.folder, serial))) is None:
                sleep(_POLL_SECONDS)
            run = WindowRun(order, recipe, indices, consumer, journal)
            outcome: orders.Outcome
            try:
                outcome = orders.Measured(serial, *run.measure(), consumer.unmoved or ())
            except StepError as error:
                outcome = orders.StepBroke(serial, str(error))
            except NoBatch:
                outcome = orders.LoaderBroke(serial, "the loader gave no batch")
            except Exception as error:
                loaders.ignore_deaths(run.iterator)
                record_failure(error, run.iterator, journal)
                outcome = orders.LoaderBroke(serial)
            for hung in workers.stop(run.iterator, journal, session.situation.patience):
                pulse = hung.pulse
                journal.record(
                    Stalled(pulse.worker, pulse.stage, pulse.sample, (), hung.seconds, hung.busy)
                )
                outcome = orders.LoaderBroke(serial)
            journal.record(outcome)
