"""Send pixels as uint8, and scale them on the device."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from loaderdoctor.benchmarking.speedups.change import Change
from loaderdoctor.benchmarking.speedups.editing import Site, last_line
from loaderdoctor.benchmarking.speedups.pipeline import Pipeline
from loaderdoctor.objects import arrays
from loaderdoctor.objects.fields import leaves
from loaderdoctor.objects.walk import attributes

_TITLE = "Send uint8, and convert it on the device"
_EXACT = 1e-4
_SCALING_STEPS = ("ToTensor", "Normalize", "ToDtype", "ConvertImageDtype", "ToFloat")
_LAYOUT_STEPS = ("ToTensorV2", "ToImage", "ToPureTensor")
_MAKE_ARRAYS = ("array", "asarray", "tensor", "float32")
_TO_TENSOR = {
    "PIL": ("from torchvision.transforms import PILToTensor", "PILToTensor()"),
    "numpy": (
        "def to_uint8_tensor(image):\n    return torch.from_numpy(image).permute(2, 0, 1)",
        "to_uint8_tensor",
    ),
}
_TO_FLOAT = """\
def to_float(images):
    scale = torch.tensor({scale})
    shift = torch.tensor({shift})
    scale, shift = (one.view({shape}).to(images.device) for one in (scale, shift))
    return images.to({dtype}).mul_(scale).add_(shift)"""


def _is_one_of(step: object, names: tuple[str, ...]) -> bool:
    is_a_librarys = type(step).__module__.partition(".")[0] in ("torchvision", "albumentations")
    return is_a_librarys and type(step).__name__ in names and attributes(step).get("p", 1) == 1


def _in_lists(pipeline: Pipeline) -> Iterator[Change]:
    """Only steps that always scale are taken out. Any other may act on a rare sample alone."""
    objects = {link.path: link.obj for link in pipeline.parts}
    for path, steps in pipeline.step_lists().items():
        images = {at: (calls[0].given, calls[0].returned) for at, calls in steps.items() if calls}
        to_floats = (
            (at, old, new)
            for at, (old, new) in images.items()
            if old and new and old.is_uint8 and not new.is_uint8
        )
        if not (found := next(to_floats, None)):
            continue
        first, old, new = found
        definitions, kept = "", list[str]()
        if old.library != new.library and old.library in _TO_TENSOR:
            definitions, *kept = _TO_TENSOR[old.library]
        later = {at: objects.get(f"{path}[{at}]") for at in range(first, pipeline.length_of(path))}
        kept += [f"steps[{at}]" for at, step in later.items() if _is_one_of(step, _LAYOUT_STEPS)]
        if all(_is_one_of(step, _SCALING_STEPS + _LAYOUT_STEPS) for step in later.values()):
            statements = f"steps = {path}\nsteps[{first}:] = [{', '.join(kept)}]"
            yield Change(_TITLE, definitions, statements=statements, touched=(path,))


def _is_fixed(node: ast.AST) -> bool:
    """Whether it is a number that can be written into the conversion once and for all."""
    if isinstance(node, ast.Call):
        is_array = ast.unparse(node.func).rpartition(".")[2] in _MAKE_ARRAYS
        return is_array and all(map(_is_fixed, node.args))
    if isinstance(node, (ast.Name, ast.Attribute)):
        name = ast.unparse(node)
        return name.isupper() or name in ("self.mean", "self.std")
    children = (one for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr))
    return all(map(_is_fixed, children))


class _WithoutScaling(ast.NodeTransformer):
    """Takes out casts to float, and the arithmetic on what they return."""

    def __init__(self) -> None:
        self.scaled: set[str] = set()
        self.has_changed = False
        self.drops_a_variable = False

    def _is_image(self, node: ast.AST) -> bool:
        names = {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}
        return self.has_changed or bool(names & self.scaled)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        left = self.visit(node.left)
        if self._is_image(left) or ast.unparse(node.right) in ("255", "255.0"):
            self.drops_a_variable |= not _is_fixed(node.right)
            self.has_changed = True
            return left
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        floats = [
            one for one in node.keywords if one.arg == "dtype" and "float" in ast.unparse(one)
        ]
        node.keywords = [one for one in node.keywords if one not in floats]
        self.has_changed |= bool(floats)
        if isinstance(node.func, ast.Attribute):
            name, given = node.func.attr, "".join(map(ast.unparse, node.args))
            is_cast = name == "float" or (name in ("astype", "to") and "float" in given)
            if is_cast or (name.rstrip("_") in ("div", "sub") and self._is_image(node.func.value)):
                self.drops_a_variable |= not is_cast and not all(map(_is_fixed, node.args))
                self.has_changed = True
                return node.func.value
        return node

    def rewritten(self, statement: ast.stmt) -> str | None:
        """None if it stays as it is."""
        self.has_changed = False
        if isinstance(statement, ast.AugAssign):
            if not self._is_image(statement.target):
                return None
            self.drops_a_variable |= not _is_fixed(statement.value)
            return ""
        if not isinstance(statement, (ast.Assign, ast.Return)):
            return None
        new = self.visit(copy.deepcopy(statement))
        if not self.has_changed:
            return None
        targets = [ast.unparse(one) for one in getattr(new, "targets", ())]
        self.scaled.update(targets)
        return "" if targets == [ast.unparse(new.value)] else ast.unparse(new)


def _in_code(site: Site) -> Iterator[Change]:
    for block in site.blocks():
        for first in (at for at, one in enumerate(block) if "255" in ast.unparse(one)):
            for start in {first, max(0, first - 1)}:
                remover = _WithoutScaling()
                texts = [(one, remover.rewritten(one)) for one in block[start:]]
                changed = [(one, text) for one, text in texts if text is not None]
                if changed and not remover.drops_a_variable:
                    span = changed[0][0].lineno, last_line(changed[-1][0])
                    lines = (
                        site.text(one.lineno, last_line(one)).rstrip("\n")
                        if text is None
                        else text and site.replaced(one, text)
                        for one, text in texts
                        if span[0] <= one.lineno <= span[1]
                    )
                    yield Change(_TITLE, edits=(site.edit(*span, "\n".join(lines)),))


def _conversion(floats: Any, pixels: Any) -> str | None:
    """The function that turns `pixels` into `floats`, if a scale and shift for each channel do."""
    import numpy

    old, new = (numpy.asarray(one) for one in (floats, pixels))
    channels = min(range(1, old.ndim), key=old.shape.__getitem__)
    if old.shape[channels] > 4:
        old, new, channels = old[..., None], new[..., None], old.ndim
    fits = []
    for channel in range(old.shape[channels]):
        given, wanted = (one.take(channel, channels).ravel() for one in (new, old))
        low, high = given.argmin(), given.argmax()
        if given[low] == given[high]:
            return None
        scale = (float(wanted[high]) - float(wanted[low])) / (int(given[high]) - int(given[low]))
        shift = float(wanted[low]) - scale * int(given[low])
        if abs(given * scale + shift - wanted).max() > _EXACT * 255 * abs(scale):
            return None
        fits.append((float(f"{scale:.7g}"), round(shift, 6)))
    scales, shifts = map(list, zip(*fits, strict=True))
    shape = ", ".join(["-1"] + ["1"] * (old.ndim - 1 - channels))
    return _TO_FLOAT.format(scale=scales, shift=shifts, shape=shape, dtype=floats.dtype)


def _with_conversion(pipeline: Pipeline, change: Change) -> Change | None:
    try:
        changed = dict(leaves(pipeline.read(change).batches[0]))
    except Exception:
        return None
    functions, lines = set(), []
    for path, floats in leaves(pipeline.original.batches[0]):
        pixels: Any = changed.get(path)
        if arrays.is_tensor(floats) and arrays.is_tensor(pixels) and floats.dtype != pixels.dtype:
            is_image = (
                floats.ndim > 2 and floats.shape == pixels.shape and pixels.dtype.itemsize == 1
            )
            functions.add(_conversion(floats, pixels) if is_image else None)
            lines.append(f"batch{path} = to_float(batch{path}.to(device))")
    if len(functions) != 1 or not (function := functions.pop()):
        return None
    return replace(
        change,
        definitions=f"{change.definitions}\n\n{function}",
        in_loop="\n".join(lines),
        remark="Every loop that reads through this pipeline needs the conversion.",
    )


def propose(pipeline: Pipeline) -> Iterator[Change]:
    # Whatever did not act on these samples would meet bytes where it expects floats.
    meets_floats = any(
        not image.is_uint8 and not _is_one_of(link.obj, _SCALING_STEPS + _LAYOUT_STEPS)
        for link, image in pipeline.idle_transforms()
    )
    if meets_floats or pipeline.branch_not_taken:
        return
    seen = pipeline.original.seen
    sites = {one.site._replace(line=0) for one in (*seen.decodes, *seen.resizes) if one.site}  # type: ignore[attr-defined]
    in_code = (change for site in sorted(sites) for change in _in_code(site))
    for change in (*_in_lists(pipeline), *in_code):
        gap = "\n" if change.definitions.startswith("from") else "\n\n"
        change = replace(change, definitions=f"import torch{gap}{change.definitions}".strip())
        if converting := _with_conversion(pipeline, change):
            yield converting
