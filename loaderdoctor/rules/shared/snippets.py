"""Code to paste. One piece serves every culprit of a class, since a second would override it."""

from collections.abc import Sequence
from textwrap import indent

from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.harms import Seeding


def _property(place: Place) -> tuple[list[str], str]:
    """The lines for __init__, and the property."""
    name, needs = str(place.attribute), ", ".join(place.opener_needs)
    own, arguments = f"self._own_{name.lstrip('_')}", f"self._{name.lstrip('_')}_from"
    in_init = [
        f"# In {place.owner}.__init__, in place of `self.{name} = ...`:",
        *[f"{arguments} = {needs}"] * bool(needs),
        f"{own} = {{}}",
    ]
    lines = [
        "@property",
        f"def {name}(self):",
        f"    if os.getpid() not in {own}:",
        *[f"        {needs} = {arguments}"] * bool(needs),
        f"        {own}[os.getpid()] = {place.opener}",
        f"    return {own}[os.getpid()]",
    ]
    return in_init, "\n".join(lines)


def reopening_code(places: Sequence[Place]) -> str:
    """For attributes of one class. Each is kept by process id: freeing the parent's can hang."""
    in_init, properties = zip(*map(_property, places), strict=True)
    emptied = ", ".join(f'"_own_{str(place.attribute).lstrip("_")}": {{}}' for place in places)
    sections = [
        *["# At the top of the file:\nimport os"] * (not places[0].has_os),
        "\n".join(line for lines in in_init for line in lines),
        f"# In class {places[0].owner}:\n" + "\n\n".join(properties),
        f"def __getstate__(self):\n    return {{**self.__dict__, {emptied}}}",
    ]
    return "\n\n".join(sections)


def in_worker_init(lines: Sequence[str], init_fn: Frame | None) -> str:
    """Passing a second worker_init_fn would replace the user's own, so theirs calls it."""
    body = "\n".join(["from torch.utils.data import get_worker_info", *lines])
    use = "pass worker_init_fn=reseed_worker"
    if init_fn and init_fn.yours:
        use = "call it at the end of your worker_init_fn"
    elif init_fn:
        use = f"call it after {init_fn.file} in your worker_init_fn"
    return f"# At the top level. Then {use}.\ndef reseed_worker(worker_id):\n{indent(body, '    ')}"


def seeding_code(seedings: Sequence[Seeding], init_fn: Frame | None) -> str:
    lines = [f"import {module}" for module in sorted({one.module or "" for one in seedings} - {""})]
    lines += ["info = get_worker_info()", "seed = info.seed"]
    for number, one in enumerate(seedings):
        # Workers' seeds are consecutive, so a plain offset would give one worker the next one's.
        lines += ["seed += info.num_workers"] * bool(number)
        it = one.place.path if one.module else f"info.{one.place.path}"
        lines.append(one.code.format(it=it, seed="seed"))
    return in_worker_init(lines, init_fn)
