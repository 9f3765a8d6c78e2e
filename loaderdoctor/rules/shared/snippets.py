"""Code to paste. One piece serves every culprit of a class, since a second would override it."""

from collections.abc import Sequence
from textwrap import indent
from typing import NamedTuple

from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.harms import Seeding


class PerProcess(NamedTuple):
    """An attribute as a property. Values are kept by process id: freeing the parent's can hang."""

    name: str
    expression: str
    needs: tuple[str, ...]
    kind: str

    @property
    def _is_kept_in_forks(self) -> bool:
        return self.kind == "lmdb"

    @property
    def values(self) -> str:
        return f"_own_{self.name.lstrip('_')}"

    @property
    def arguments(self) -> str:
        return f"_{self.name.lstrip('_')}_from"

    @property
    def _nothing(self) -> str:
        return "None" if self._is_kept_in_forks else "{}"

    @property
    def _own(self) -> str:
        return f"self.{self.values}" + "[os.getpid()]" * (not self._is_kept_in_forks)

    @property
    def in_init(self) -> str:
        needs = [f"self.{self.arguments} = {', '.join(self.needs)}"] * bool(self.needs)
        return "\n".join([*needs, f"self.{self.values} = {self._nothing}"])

    @property
    def method(self) -> str:
        why = "Each process makes its own, since workers cannot share one."
        is_missing = f"os.getpid() not in self.{self.values}"
        if self._is_kept_in_forks:
            why = "Made on first use. A forked worker keeps it, as lmdb will not open one twice."
            is_missing = f"{self._own} is None"
        lines = [
            "@property",
            f"def {self.name}(self):",
            f'    """{why}"""',
            f"    if {is_missing}:",
            *[f"        {', '.join(self.needs)} = self.{self.arguments}"] * bool(self.needs),
            f"        {self._own} = {self.expression}",
            f"    return {self._own}",
        ]
        return "\n".join(lines)

    @property
    def setter(self) -> str:
        return f"@{self.name}.setter\ndef {self.name}(self, value):\n    {self._own} = value"

    @property
    def in_getstate(self) -> str:
        return f'state["{self.values}"] = {self._nothing}'


def getstate_code(lines: str, copy: str = "self.__dict__.copy()") -> str:
    return f"def __getstate__(self):\n    state = {copy}\n{indent(lines, '    ')}\n    return state"


def reopening_code(places: Sequence[Place]) -> str:
    """For attributes of one class."""
    owner = places[0].owner
    handles = [
        PerProcess(str(one.attribute), str(one.opener), one.opener_needs, one.kind)
        for one in places
    ]
    lacks_os = not places[0].has_os and any("os.getpid" in one.method for one in handles)
    sections = [
        *["# At the top of the file:\nimport os"] * lacks_os,
        "\n".join(
            f"# In {owner}.__init__, in place of `self.{one.name} = ...`:\n{one.in_init}"
            for one in handles
        ),
        f"# In class {owner}:\n" + "\n\n".join(one.method for one in handles),
        getstate_code("\n".join(one.in_getstate for one in handles)),
    ]
    return "\n\n".join(sections)


def seeding_lines(seedings: Sequence[Seeding], names: Sequence[str]) -> list[str]:
    """`names` has an expression for each generator. With no generator, it seeds OpenCV's."""
    if not seedings:
        return ["cv2.setRNGSeed(get_worker_info().seed % 2**31)"]
    if len(seedings) == 1:
        return ["info = get_worker_info()", seedings[0].code.format(it=names[0], seed="info.seed")]
    lines = ["info = get_worker_info()", "seed = info.seed"]
    for number, (one, name) in enumerate(zip(seedings, names, strict=True)):
        # Workers' seeds are consecutive, so a plain offset would give one worker the next one's.
        lines += ["seed += info.num_workers"] * bool(number)
        lines.append(one.code.format(it=name, seed="seed"))
    return lines


def seeding_code(seedings: Sequence[Seeding], init_fn: Frame | None) -> str:
    """Passing a second worker_init_fn would replace the user's own, so theirs calls it."""
    modules = sorted({one.module for one in seedings if one.module} if seedings else {"cv2"})
    names = [one.place.path if one.module else f"info.{one.place.path}" for one in seedings]
    lines = ["from torch.utils.data import get_worker_info", *(f"import {one}" for one in modules)]
    body = "\n".join([*lines, *seeding_lines(seedings, names)])
    use = "pass worker_init_fn=reseed_worker"
    if init_fn and init_fn.yours:
        use = "call it at the end of your worker_init_fn"
    elif init_fn:
        use = f"call it after {init_fn.file} in your worker_init_fn"
    return f"# At the top level. Then {use}.\ndef reseed_worker(worker_id):\n{indent(body, '    ')}"
