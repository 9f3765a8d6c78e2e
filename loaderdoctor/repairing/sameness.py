"""Whether a patched copy reads what the original does."""

from collections.abc import Callable, Iterator

from loaderdoctor.model.evidence import Event, Stopped
from loaderdoctor.repairing.digests import BatchDigested, PassEnded
from loaderdoctor.repairing.probing import Readings
from loaderdoctor.repairing.source import NoRepair

Field = tuple[object, bool, str, str]
"""The loader, whether its own generators were pinned, "samples" or "batches", and a path."""
_ABSENT = -1


def _columns(readings: Readings) -> dict[Field, list[int | None]]:
    columns: dict[Field, list[int | None]] = {}
    for loader, events in readings.items():
        for pinned in (False, True):
            read = [
                one for one in events if isinstance(one, BatchDigested) and one.pinned == pinned
            ]
            kinds = {
                "samples": [s for one in read for s in one.samples],
                "batches": [one.batch for one in read],
            }
            for kind, rows in kinds.items():
                for path in {path for row in rows for path in row}:
                    columns[loader, pinned, kind, path] = [row.get(path, _ABSENT) for row in rows]
    return columns


def _agree(one: list[int | None] | None, other: list[int | None] | None) -> bool:
    """A slow loader is read for a time, so one reading may be longer."""
    return bool(one and other) and all(a == b for a, b in zip(one or (), other or (), strict=False))


def _endings(events: list[Event]) -> Iterator[object]:
    for event in events:
        if isinstance(event, PassEnded) and not event.pinned:
            count = sum(isinstance(one, BatchDigested) and not one.pinned for one in events)
            yield (
                (count, event.error and event.error.type) if event.is_whole or event.error else None
            )
        elif isinstance(event, Stopped):
            yield type(event)


def require_same(
    original: Readings, patched: Readings, again: Callable[[], Readings], kinds: tuple[str, ...]
) -> int:
    """Returns how many samples were compared. `again` reads the original a second time."""
    if original.keys() != patched.keys():
        raise NoRepair("the patched copy made other loaders")
    for key, events in patched.items():
        if list(_endings(events)) != list(_endings(original[key])):
            errors = [one.error for one in events if isinstance(one, PassEnded) and one.error]
            ending = f"raised {errors[0]}" if errors else "gave another number of batches"
            raise NoRepair(f"the patched copy {ending} without workers")
    old, new = _columns(original), _columns(patched)
    if old.keys() != new.keys():
        raise NoRepair("the patched copy's samples had other fields")
    compared: dict[object, int] = {}
    for loader, _, kind, path in (one for one in old if not one[1] and one[2] in kinds):
        if None in old[loader, False, kind, path]:
            raise NoRepair(f"{f'field {path} of ' if path else ''}the {kind} cannot be compared")
        # A field that a private, unseeded generator decides is compared with that one seeded.
        for field in ((loader, False, kind, path), (loader, True, kind, path)):
            if _agree(old.get(field), new.get(field)):
                if kind == "samples":
                    compared[loader] = min(len(old[field]), len(new[field]))
                break
            if _agree(old.get(field), _columns(again()).get(field)):
                raise NoRepair(f"the patched copy gave other {kind} without workers")
        else:
            raise NoRepair(
                "the samples differ from run to run even with fixed seeds, so they cannot be shown "
                "to stay the same"
            )
    if not compared:
        raise NoRepair("no sample could be read and compared without workers")
    return sum(compared.values())
