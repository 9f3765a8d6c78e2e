"""A sample or batch as a flat set of fields, such as [0] or ['meta']['id'], and their digests."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

from loaderdoctor.objects.arrays import is_array, is_numpy, raw_bytes
from loaderdoctor.objects.trail import UNNAMEABLE, attribute_edge, item_edge
from loaderdoctor.objects.walk import SCALARS, attributes, defines, is_a

Digest = dict[str, int | None]
"""By field. None marks a value that cannot be compared."""

MOST_FIELDS_APART = 16
"""A longer list or mapping counts as one field."""
_DEEPEST = 8
_DEEPEST_VALUE = 24


def _members(obj: Any) -> list[tuple[str, Any]] | None:
    """None for a value with no parts."""
    if type(obj) in SCALARS or is_array(obj) or is_a(obj, (str, bytes, Enum, PurePath, type)):
        return None
    if is_a(obj, (list, tuple)):
        return [(f"[{index}]", value) for index, value in enumerate(obj)]
    if is_a(obj, Mapping):
        return [(item_edge(key), value) for key, value in obj.items()]
    if is_numpy(obj):
        return _members(list(obj.flat))
    if defines(obj, "tobytes") or callable(obj):
        return None
    return [(attribute_edge(name), value) for name, value in attributes(obj).items()] or None


def fields(obj: Any, most: float = MOST_FIELDS_APART, path: str = "") -> Iterator[tuple[str, Any]]:
    too_long = type(obj) in (list, tuple) and len(obj) > most
    members = None if too_long or path.count("[") + path.count(".") >= _DEEPEST else _members(obj)
    if not members or any(edge == UNNAMEABLE for edge, _ in members) or len(members) > 16 * most:
        yield path, obj
        return
    for edge, value in members:
        yield from fields(value, most, path + edge)


def leaves(obj: Any) -> Iterator[tuple[str, Any]]:
    """Like `fields`, with long lists taken apart too, unless they start with a number."""
    for path, value in fields(obj):
        if is_a(value, (list, tuple)) and value and type(value[0]) not in SCALARS:
            for index, member in enumerate(value):
                yield from fields(member, path=f"{path}[{index}]")
        else:
            yield path, value


def checksum(value: Any, depth: int = 0) -> int | None:
    if type(value) in SCALARS or is_a(value, (str, Enum, PurePath, range, slice)):
        data = value if is_a(value, (bytes, bytearray)) else ascii(value).encode()
        return zlib.crc32(data)
    if is_array(value):
        return zlib.crc32(raw_bytes(value), zlib.crc32(f"{tuple(value.shape)}".encode()))
    if type(value) in (list, tuple) and set(map(type, value)) <= SCALARS:
        return zlib.crc32(ascii(value).encode())
    if defines(value, "tobytes") and not is_numpy(value):  # A PIL image, say.
        return zlib.crc32(value.tobytes())
    if depth > _DEEPEST_VALUE:
        return None
    unordered = is_a(value, (set, frozenset))
    members = _members(list(value) if unordered else value)
    if members is None:
        return None
    sums = [checksum(member, depth + 1) for _, member in members]
    known = [one for one in sums if one is not None]
    if len(known) < len(sums):
        return None
    return zlib.crc32(struct.pack(f"{len(known)}I", *(sorted(known) if unordered else known)))


def digest(sample: Any) -> Digest:
    try:
        return {path: checksum(value) for path, value in fields(sample)}
    except Exception:
        return {"": None}
