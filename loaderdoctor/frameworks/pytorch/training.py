"""Seeing a program prepare to train, and begin to."""

import functools
import gc
import io
import sys
from collections.abc import Callable
from typing import Any

from loaderdoctor.internals.patching import call_before, when_imported


def before_training_or_saving(action: Callable[[], None]) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    torch = sys.modules["torch"]
    before_backward(action)
    call_before(torch, "save", action)
    register_optimizer_step_pre_hook(lambda *_: action())


def has_optimizer() -> bool:
    optimizer = sys.modules["torch"].optim.Optimizer
    return any(issubclass(type(obj), optimizer) for obj in gc.get_objects())


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def before_backward(action: Callable[[], None]) -> None:
    call_before(sys.modules["torch"].autograd, "backward", action)


def uses_device() -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized())


def wait_for_device() -> None:
    if uses_device():
        sys.modules["torch"].cuda.synchronize()


def skip_saving_if(applies: Callable[[], bool]) -> None:
    """For the functions that write a checkpoint in native code, where Python's audit is blind."""

    def patch(module: str, name: str) -> None:
        save = getattr(sys.modules[module], name)

        @functools.wraps(save)
        def call(*arguments: Any, **keywords: Any) -> Any:
            given = (*arguments[1:2], keywords.get("f"))
            in_memory = any(isinstance(one, io.BytesIO) for one in given)
            return save(*arguments, **keywords) if in_memory or not applies() else None

        setattr(sys.modules[module], name, call)

    patch("torch", "save")
    when_imported("safetensors.torch", lambda: patch("safetensors.torch", "save_file"))
