"""Importing this module imports torch, faster: collecting garbage meanwhile would find none."""

import gc

gc.disable()
try:
    import torch  # noqa: F401
finally:
    gc.enable()
