"""A chain of references from a root to an object, and how it is written in Python."""

import re
from collections.abc import Iterator

from loaderdoctor.model.secrets import redact

UNNAMEABLE = "<>"
"""The edge to something that no expression reaches, such as a member of a set."""

_LONGEST_KEY = 60
_SUBMODULE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


class Link:
    """`edge` is the text that leads here from `parent`: ".name", "[3]", or a root's name."""

    __slots__ = ("depth", "edge", "obj", "parent")

    def __init__(self, obj: object, edge: str, parent: "Link | None" = None) -> None:
        self.obj = obj
        self.edge = edge
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0

    def upwards(self) -> Iterator["Link"]:
        link: Link | None = self
        while link is not None:
            yield link
            link = link.parent

    def from_root(self) -> list["Link"]:
        return list(self.upwards())[::-1]

    @property
    def path(self) -> str:
        edges, link = [self.edge], self.parent
        while link is not None:
            edges.append(link.edge)
            link = link.parent
        path = "".join(reversed(edges)).partition(UNNAMEABLE)[0]
        if "._" not in path:
            return path
        return _SUBMODULE.sub(lambda m: f"[{m[1]}]" if m[1].isdigit() else f".{m[1]}", path)

    @property
    def safe_path(self) -> str:
        return redact(self.path)


def is_literal(key: object) -> bool:
    if type(key) is tuple:
        return all(map(is_literal, key))
    return key is None or type(key) in (str, int, float, bool, bytes)


def item_edge(key: object) -> str:
    if not is_literal(key) or len(text := repr(key)) > _LONGEST_KEY:
        return UNNAMEABLE
    return f"[{text}]"


def attribute_edge(name: object) -> str:
    if type(name) is str and name.isidentifier():
        return f".{name}"
    return f".__dict__{item_edge(name)}" if is_literal(name) else UNNAMEABLE
