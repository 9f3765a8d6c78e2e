"""torch's hooks for seeing a program prepare to train, and begin to.

They run in a session that is the user's command.
"""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from loaderdoctor.internals.patching import call_before


def before_training(action: Callable[[], None]) -> None:
    """Call `action` before each backward pass and each optimizer step."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    before_backward(action)
    register_optimizer_step_pre_hook(lambda *_: action())


def before_replay_of_training(action: Callable[[], None]) -> None:
    """Call `action` before each replay of a CUDA graph in whose capture a backward pass began."""
    cuda = sys.modules["torch"].cuda
    capture_begin, replay = cuda.CUDAGraph.capture_begin, cuda.CUDAGraph.replay
    latest: weakref.WeakSet[Any] = weakref.WeakSet()  # A graph keeps memory on the GPU.
    training: weakref.WeakSet[Any] = weakref.WeakSet()

    def noting_capture(graph: Any, *arguments: Any, **keywords: Any) -> None:
        latest.clear()
        latest.add(graph)
        capture_begin(graph, *arguments, **keywords)

    def note_backward() -> None:
        if latest and cuda.is_current_stream_capturing():
            training.update(latest)

    def noting_replay(graph: Any) -> None:
        if graph in training:
            action()
        replay(graph)

    cuda.CUDAGraph.capture_begin, cuda.CUDAGraph.replay = noting_capture, noting_replay
    before_backward(note_backward)


def has_optimizer() -> bool:
    """Whether any optimizer exists in this process."""
    optimizer = sys.modules["torch"].optim.Optimizer
    return any(issubclass(type(obj), optimizer) for obj in gc.get_objects())


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def before_backward(action: Callable[[], None]) -> None:
    """Call `action` before each backward pass."""
    call_before(sys.modules["torch"].autograd, "backward", action)
