"""Seeing a program prepare to train, and begin to."""

import gc
import sys
from collections.abc import Callable

from loaderdoctor.internals.patching import call_before


def before_training(action: Callable[[], None]) -> None:
    call_before(sys.modules["paddle"].Tensor, "backward", action)


def has_optimizer() -> bool:
    optimizer = sys.modules["paddle"].optimizer.Optimizer
    return any(issubclass(type(obj), optimizer) for obj in gc.get_objects())


def is_grad_enabled() -> bool:
    return bool(sys.modules["paddle"].is_grad_enabled())
