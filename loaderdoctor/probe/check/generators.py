"""Random generators, global and private, behind one interface."""

import pickle
import random
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import GeneratorType
from typing import Any, ClassVar
from zlib import crc32

import torch

from loaderdoctor.objects.arrays import raw_bytes
from loaderdoctor.objects.ownership import is_user_file
from loaderdoctor.objects.trail import Step
from loaderdoctor.objects.walk import is_a, walk_program

_MOST_GENERATORS = 64
_BYTES_AHEAD = 1 << 20
_LANDMARK = re.compile(rb"Z[\x00-\x03](.{8})", re.DOTALL)


@dataclass(frozen=True)
class Generator:
    step: Step
    is_global: bool = False
    seeding_code: ClassVar[str] = "{it}.seed({seed})"
    """In place, since several objects may hold the one generator."""

    @property
    def obj(self) -> Any:
        return self.step.obj

    def state(self) -> Any:
        raise NotImplementedError

    def restore(self, state: Any) -> None:
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        self.obj.seed(seed)

    def fingerprint(self) -> int:
        return crc32(pickle.dumps(self.state()))

    def _draw_bytes(self, count: int) -> bytes:
        return bytes(self.obj.bytes(count))

    def landmarks(self) -> frozenset[bytes]:
        """A few values picked by content from the coming draws.

        Two generators on one sequence share some, even if one has drawn a little further.
        """
        state = self.state()
        try:
            return frozenset(_LANDMARK.findall(self._draw_bytes(_BYTES_AHEAD)))
        finally:
            self.restore(state)


class _Python(Generator):
    def state(self) -> Any:
        return random.Random.getstate(self.obj)

    def restore(self, state: Any) -> None:
        random.Random.setstate(self.obj, state)

    def fingerprint(self) -> int:
        return hash(self.state()[1])  # Hashes of integers are the same in every process.

    def _draw_bytes(self, count: int) -> bytes:
        return bytes(random.Random.randbytes(self.obj, count))


class _Torch(Generator):
    seeding_code = "{it}.manual_seed({seed})"

    def state(self) -> Any:
        return self.obj.get_state()

    def restore(self, state: Any) -> None:
        self.obj.set_state(state)

    def seed(self, seed: int) -> None:
        self.obj.manual_seed(seed)

    def fingerprint(self) -> int:
        return crc32(raw_bytes(self.state()))

    def _draw_bytes(self, count: int) -> bytes:
        drawn = torch.empty(count // 2, dtype=torch.uint8, device="cpu")
        return raw_bytes(drawn.random_(generator=self.obj))


class _NumpyLegacy(Generator):
    seeding_code = "{it}.seed({seed} % 2**32)"

    def state(self) -> Any:
        return self.obj.get_state(legacy=False)

    def restore(self, state: Any) -> None:
        self.obj.set_state(state)

    def seed(self, seed: int) -> None:
        bits = getattr(sys.modules["numpy.random"], self.state()["bit_generator"])(seed)
        self.restore({**bits.state, "has_gauss": 0, "gauss": 0.0})


class _Numpy(Generator):
    seeding_code = "bits = {it}.bit_generator\nbits.state = type(bits)({seed}).state"

    def state(self) -> Any:
        return self.obj.bit_generator.state

    def restore(self, state: Any) -> None:
        self.obj.bit_generator.state = state

    def seed(self, seed: int) -> None:
        self.restore(type(self.obj.bit_generator)(seed).state)


def _adapter_for(obj: Any) -> type[Generator] | None:
    if is_a(obj, random.Random) and not is_a(obj, random.SystemRandom):
        return _Python
    if is_a(obj, torch._C.Generator) and obj.device.type == "cpu":
        return _Torch
    if numpy_random := sys.modules.get("numpy.random"):
        if is_a(obj, numpy_random.RandomState):
            return _NumpyLegacy
        if is_a(obj, numpy_random.Generator):
            return _Numpy
    return None


def is_generator(obj: object) -> bool:
    return _adapter_for(obj) is not None


def global_generators() -> list[Generator]:
    found: list[Generator] = [
        _Python(Step(random.random.__self__, "random"), True),  # type: ignore[attr-defined]
        _Torch(Step(torch.default_generator, "torch.default_generator"), True),
    ]
    if numpy := sys.modules.get("numpy"):
        found.append(_NumpyLegacy(Step(numpy.random.rand.__self__, "numpy.random"), True))
    return found


def find_generators(roots: list[Step]) -> list[Generator]:
    found = {id(generator.obj): generator for generator in global_generators()}
    for step in walk_program(roots):
        if len(found) < _MOST_GENERATORS and (adapter := _adapter_for(step.obj)):
            found.setdefault(id(step.obj), adapter(step))
    return list(found.values())


def local_generators(stream: object) -> list[Generator]:
    """Those in local variables of the user's running __iter__, and of what it loops over."""
    found = []
    frames: list[Any] = [stream]
    for running in islice(frames, _MOST_GENERATORS):  # The list grows as it is read.
        frame = running.gi_frame if type(running) is GeneratorType else None
        if frame and is_user_file(frame.f_code.co_filename):
            frames.append(running.gi_yieldfrom)
            for name, value in dict(frame.f_locals).items():
                if adapter := _adapter_for(value):
                    found.append(adapter(Step(value, f"{frame.f_code.co_name}.<locals>.{name}")))
                elif type(value) is GeneratorType:
                    frames.append(value)
    return found


@contextmanager
def pinned(generators: Iterable[Generator], seed: int) -> Iterator[None]:
    """Make the block repeatable, and leave the generators as they were."""
    saved = [(generator, generator.state()) for generator in generators]
    for generator, _ in saved:
        generator.seed(seed)
    try:
        yield
    finally:
        for generator, state in saved:
            generator.restore(state)
