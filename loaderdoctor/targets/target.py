"""What the user asked about, in a form that can be handed to a probe."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from loaderdoctor.model.options import require_positive
from loaderdoctor.targets import importing
from loaderdoctor.targets.spec import Spec, parse_spec

if TYPE_CHECKING:
    from loaderdoctor.targets.recipe import Recipe


@dataclass(frozen=True)
class Target:
    source: Spec
    batch_size: int | None = None
    collate_fn: Spec | None = None

    @classmethod
    def of(cls, source: str, batch_size: int | None, collate_fn: str | None) -> "Target":
        require_positive("batch size", batch_size, whole=True)
        return cls(parse_spec(source), batch_size, parse_spec(collate_fn) if collate_fn else None)

    def __str__(self) -> str:
        return str(self.source)

    def build(self) -> list["Recipe"]:
        """Runs user code and imports torch, so only probes call it."""
        from loaderdoctor.internals.loaders import workers_start_on_first_batch
        from loaderdoctor.targets.discovery import recipes_in

        with workers_start_on_first_batch():
            built = importing.build(self.source)
            collate_fn = self.collate_fn and importing.resolve_callable(self.collate_fn)
            return recipes_in(built, self.batch_size, collate_fn)
