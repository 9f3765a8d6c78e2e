"""Pieces of the small programs that the search for stale state is tried on."""

import re

DATA = """
{top}
class Rows(Base):
    def __getitem__(self, index):
        return {read}
    {method}
{bottom}
"""
GUARD = "if __name__ == '__main__': "


def in_training(line):
    return f"def train(rows):\n    {line}"


_USUAL_IMPORTS = {
    **{
        name: f"import {name}"
        for name in ["atexit", "cv2", "linecache", "os", "shutil", "tempfile"]
    },
    **{name: f"import {name}" for name in ["logging", "time", "timm", "torch", "wandb"]},
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    "mp": "import multiprocessing as mp",
    "nn": "from torch import nn",
    "dist": "import torch.distributed as dist",
    "stats": "from scipy import stats",
    "Image": "from PIL import Image",
    "Thread": "from threading import Thread",
    "getLogger": "from logging import getLogger",
    "RawArray": "from multiprocessing import RawArray",
    "TensorDataset": "from torch.utils.data import TensorDataset",
}


def with_usual_imports(text):
    """The program, with an import for each common library that it uses."""
    imported = re.findall(r"import (\w+)", text)
    used = set(re.findall(r"(?<![.\w])(\w+)[.(]", text)).difference(imported)
    return "".join(f"{line}\n" for name, line in _USUAL_IMPORTS.items() if name in used) + text
