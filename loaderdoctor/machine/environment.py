"""Describes this Python, its libraries and its machine. Any process may use it."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from loaderdoctor.machine import PLATFORM_START_METHOD, limits
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.model.report import Environment

_OF_INTEREST = (
    "paddlepaddle",
    "paddlepaddle-gpu",
    "mindspore",
    "numpy",
    "torchvision",
    "opencv-python",
    "opencv-python-headless",
    "h5py",
    "lmdb",
)


@cache
def library_versions() -> dict[str, str]:
    """The versions of torch and of the libraries of interest. None of them is imported for this."""
    versions = {}
    for name in ("torch", *_OF_INTEREST):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_environment() -> Environment:
    """The versions and limits that a bug report needs."""
    versions = dict(library_versions())
    return Environment(
        python=platform.python_version(),
        torch=versions.pop("torch", ""),
        platform=f"{platform.system()} {platform.machine()}".replace("Darwin", "macOS"),
        cores=limits.usable_cores(),
        memory_bytes=limits.total_memory(),
        shared_memory_bytes=limits.shared_memory_size(),
        default_start_method=PLATFORM_START_METHOD,
        libraries=versions,
    )


def require_framework() -> None:
    """Raise UsageError unless torch, Paddle or MindSpore is installed."""
    if not any(map(find_spec, FRAMEWORKS)):
        raise UsageError(
            "torch is not installed in this Python, nor Paddle or MindSpore: pip install torch"
        )


def has_gpu_driver() -> bool:
    """Whether Linux has a GPU device file of NVIDIA, WSL, AMD or Intel. CUDA is not touched."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/dri")))


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
