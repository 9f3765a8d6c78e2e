"""Seeing a program prepare to train, and begin to."""

import gc
import sys
from collections.abc import Callable

from loaderdoctor.internals.patching import call_before


def before_training_or_saving(action: Callable[[], None]) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    torch = sys.modules["torch"]
    call_before(torch.autograd, "backward", action)
    call_before(torch, "save", action)
    register_optimizer_step_pre_hook(lambda *_: action())


def has_optimizer() -> bool:
    optimizer = sys.modules["torch"].optim.Optimizer
    return any(issubclass(type(obj), optimizer) for obj in gc.get_objects())


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())
