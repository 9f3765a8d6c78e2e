"""Decode a JPEG at a half, a quarter or an eighth of its size, if it is then shrunk that far."""

import ast
import math
from collections.abc import Iterator
from dataclasses import replace

from loaderdoctor.benchmarking.speedups.change import Change, Edit
from loaderdoctor.benchmarking.speedups.editing import Site, last_line
from loaderdoctor.benchmarking.speedups.observing import Decode, Resize
from loaderdoctor.benchmarking.speedups.pipeline import Pipeline
from loaderdoctor.objects.walk import attributes

_TITLE = "Decode each JPEG at a reduced size"
_SAME_PART = 0.1
_OPEN = """\
from PIL import Image

def open_reduced(file):
    image = Image.open(file)
    image.draft(None, ({side}, {side}))  # No side gets shorter than this.
    return image"""
_LOAD = """

def load_reduced(path):
    with open_reduced(path) as image:
        return image.convert("RGB")"""
_OPENCV = """\
import cv2

def {name}_reduced(source, flags=cv2.IMREAD_COLOR):
    image = cv2.{name}(source, cv2.IMREAD_REDUCED_COLOR_{factor})
    if image is None or min(image.shape[:2]) < {side}:
        return cv2.{name}(source, flags)
    return image"""


def _first_resizes(decode: Decode) -> Iterator[Resize]:
    """Not those of an image that has been resized already."""
    for number, resize in enumerate(decode.resizes):
        earlier = decode.resizes[:number]
        if not any(
            all(map(float.__le__, map(float, resize.source), map(float, one.result)))
            for one in earlier
        ):
            yield resize


def _side_needed(decode: Decode) -> float:
    """The shorter side that the image must have for no resize to enlarge it."""
    scales = (
        new / max(old, 1)
        for resize in _first_resizes(decode)
        for old, new in zip(resize.source, resize.result, strict=True)
    )
    return min(decode.sides) * max(scales, default=1)


def _parts_resized(decodes: list[Decode]) -> list[float]:
    return [
        math.prod(resize.source) / math.prod(decode.sides)
        for decode in decodes
        for resize in decode.resizes[:1]
    ]


def _calling(site: Site, old: str, new: str) -> Iterator[Edit]:
    nodes = {node for block in site.blocks() for one in block for node in ast.walk(one)}
    for node in nodes:
        called = node.func if isinstance(node, ast.Call) and site.is_in(node) else None
        if isinstance(called, ast.Attribute) and called.attr == old:
            yield site.edit(called.lineno, last_line(called), site.replaced(called, new))
            return


def _candidate(pipeline: Pipeline, jpegs: list[Decode], side: int) -> Change | None:
    name = jpegs[0].function
    sites = sorted({one.site for one in jpegs if one.site and one.function == name})
    old, definitions = "open", _OPEN.format(side=side)
    if name != "PIL":
        usual = sorted(min(one.sides) for one in jpegs)[len(jpegs) // 4]
        factor = max((one for one in (4, 8) if usual / one >= side), default=2)
        old, definitions = name, _OPENCV.format(name=name, factor=factor, side=side)
    if edits := tuple(edit for site in sites for edit in _calling(site, old, f"{old}_reduced")):
        return Change(_TITLE, definitions, edits)
    # torchvision's datasets take the function that opens their images.
    holders = [link.path for link in pipeline.parts if callable(attributes(link.obj).get("loader"))]
    if name != "PIL" or not holders:
        return None
    statements = "\n".join(f"{path}.loader = load_reduced" for path in holders)
    return Change(_TITLE, definitions + _LOAD, statements=statements, touched=tuple(holders))


def propose(pipeline: Pipeline) -> Iterator[Change]:
    decodes = pipeline.original.seen.decodes
    if not (jpegs := [one for one in decodes if one.is_jpeg]):
        return
    side = math.ceil(round(max(map(_side_needed, jpegs)), 3))
    if max(min(one.sides) for one in jpegs) < 2 * side:
        return
    if not (change := _candidate(pipeline, jpegs, side)):
        return
    try:
        after = _parts_resized(pipeline.read(change).seen.decodes)
    except Exception:
        return
    # A crop of so many pixels would take another part of a smaller image.
    before = _parts_resized(decodes)
    same = (
        math.isclose(old, new, rel_tol=_SAME_PART) for old, new in zip(before, after, strict=False)
    )
    if len(before) == len(after) and all(same):
        crops_at_random = max(before) - min(before) > _SAME_PART
        remark = (
            f"Crops keep their relative size but land elsewhere. {side} pixels is what the "
            f"smallest of {len(before)} crops needed, so a rarer one is enlarged a little."
        )
        yield replace(change, may_differ=crops_at_random, remark=remark * crops_at_random)
