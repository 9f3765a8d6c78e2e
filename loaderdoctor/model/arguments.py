"""Arguments that messages name: as flags on the command line, and as keywords in Python.

Any process writes an argument into a message as a placeholder. The supervisor fills it in last,
since only it knows how loaderdoctor was called.
"""

from enum import Enum
from typing import TypeVar

from loaderdoctor.model.nesting import with_each_changed

T = TypeVar("T")


class Argument(Enum):
    """A flag, with its spelling in Python. In an f-string it gives its placeholder."""

    ALL_LOADERS = "`check --loaders all`", '`Command(..., loaders="all")`'
    BATCH_SIZE = "--batch-size", "`batch_size`"
    BUDGET = "--budget", "`budget`"
    CHECK = "`loaderdoctor check`", "`loaderdoctor.check`"
    DEVICE_CPU = "--device cpu", '`device="cpu"`'
    DEVICE_CUDA = "--device cuda", '`device="cuda"`'
    DEVICE_MPS = "--device mps", '`device="mps"`'
    DEVICE_XPU = "--device xpu", '`device="xpu"`'
    FULL = "--full", "`full=True`"
    GPUS = "--gpus N", "`gpus=N`"
    PATIENCE = "--patience", "`patience`"
    RANKS = "--ranks", "`ranks`"
    STEP = "--step", "`step`"
    STEP_MS = "--step-ms", "`step_ms`"
    UNSAFE = "--unsafe", "`unsafe=True`"

    def __init__(self, flag: str, keyword: str) -> None:
        self.flag = flag
        self.keyword = keyword

    def __str__(self) -> str:
        return f"<argument:{self.name}>"

    @classmethod
    def device(cls, kind: str) -> "Argument":
        """The argument that selects this kind of device, such as "cuda"."""
        return cls[f"DEVICE_{kind.upper()}"]


def with_arguments_filled(value: T, from_python: bool) -> T:
    """A message, or a report with all its messages, with flags or keywords for its placeholders."""

    def filled(text: str) -> str:
        for argument in Argument:
            text = text.replace(str(argument), argument.keyword if from_python else argument.flag)
        return text

    return with_each_changed(value, str, filled)
