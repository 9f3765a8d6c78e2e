"""A command is stopped at the first pipeline that it iterates, unless it names a training one."""

import sys
from collections.abc import Callable

from loaderdoctor.internals.patching import call_before


def before_training_or_saving(action: Callable[[], None]) -> None:
    mindspore = sys.modules["mindspore"]
    call_before(mindspore, "save_checkpoint", action)
    call_before(mindspore.nn.Optimizer, "__call__", action)


def has_optimizer() -> bool:
    return False


def is_grad_enabled() -> bool:
    return True
