"""What the user asked about, in a form that can be handed to a probe."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loaderdoctor.model.options import require_positive
from loaderdoctor.targets import importing
from loaderdoctor.targets.caller import Caller, describe_caller
from loaderdoctor.targets.live import Live, holding
from loaderdoctor.targets.spec import Spec, parse_spec

if TYPE_CHECKING:
    from loaderdoctor.targets.recipe import Recipe

Reference = Spec | Live


def resolve_callable(reference: Reference | None) -> Any:
    if isinstance(reference, Spec):
        return importing.resolve_callable(reference)
    return reference.get() if reference else None


def can_fork_caller() -> bool:
    """Without /proc, a forked probe could not get file positions of its own."""
    return sys.platform == "linux" and hasattr(os, "fork") and os.path.isdir("/proc/self/fd")


@dataclass(frozen=True)
class Target:
    source: Reference
    batch_size: int | None = None
    collate_fn: Reference | None = None
    step: Reference | None = None
    caller: Caller | None = None
    """Set if any of the above is live."""
    forks_caller: bool = False

    def __str__(self) -> str:
        return str(self.source)

    @property
    def is_built_already(self) -> bool:
        return isinstance(self.source, Live) and not self.source.is_factory

    def copied(self) -> "Target":
        """For probes that are not forked from the caller."""
        live: dict[str, Any] = {
            name: value.copied() for name, value in vars(self).items() if isinstance(value, Live)
        }
        return replace(self, **live, forks_caller=False)

    def _built(self) -> Any:
        if isinstance(self.source, Spec):
            return importing.build(self.source)
        obj = self.source.get()
        return (
            importing.call_factory(obj, Spec("", self.source.name))
            if self.source.is_factory
            else obj
        )

    def build(self) -> list["Recipe"]:
        """Runs user code and imports torch."""
        from loaderdoctor.internals.loaders import workers_start_on_first_batch
        from loaderdoctor.targets.discovery import recipes_in

        with workers_start_on_first_batch():
            return recipes_in(self._built(), self.batch_size, resolve_callable(self.collate_fn))


@contextmanager
def open_target(
    source: object, batch_size: int | None, collate_fn: object, step: object = None
) -> Iterator[Target]:
    """A string is a spec. Anything else is live, and is held while the block runs."""
    require_positive("batch size", batch_size, whole=True)
    with ExitStack() as stack:

        def refer(given: object) -> Reference:
            return parse_spec(given) if type(given) is str else stack.enter_context(holding(given))

        extras = [None if given is None else refer(given) for given in (collate_fn, step)]
        target = Target(refer(source), batch_size, extras[0], extras[1])
        if any(isinstance(value, Live) for value in vars(target).values()):
            target = replace(target, caller=describe_caller(), forks_caller=can_fork_caller())
        yield target
