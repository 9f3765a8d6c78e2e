"""Numbers, lists and paths as they read in a sentence."""

import re
from collections.abc import Iterable

from loaderdoctor.model.options import NO_WORKERS


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("tch", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def listed(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def with_article(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeio' else 'a'} {noun}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def method_name(method: str) -> str:
    return "no workers" if method == NO_WORKERS else method


def size(amount: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if amount >= scale:
            return f"{amount / scale:.{1 if amount < 10 * scale else 0}f} {unit}"
    return f"{amount:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale, start in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1)):
        if seconds >= start:
            return f"{seconds / scale:.{1 if seconds < 10 * scale else 0}f} {unit}"
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer`, or something that it holds."""
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def path_shape(path: str) -> str:
    """The same for paths that differ only in an index or a key."""
    return re.sub(r"\[[^\]]*\]", "[]", path)
