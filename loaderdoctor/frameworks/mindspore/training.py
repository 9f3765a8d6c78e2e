"""A command is stopped at the first pipeline that it iterates, unless it names a training one."""

import sys
from collections.abc import Callable

from loaderdoctor.internals.patching import call_before


def before_training(action: Callable[[], None]) -> None:
    call_before(sys.modules["mindspore"].nn.Optimizer, "__call__", action)


def has_optimizer() -> bool:
    return False


def is_grad_enabled() -> bool:
    return True
