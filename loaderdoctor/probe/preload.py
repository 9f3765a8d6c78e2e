"""Imports what every probe needs, once and faster: collecting garbage meanwhile would find none."""

import gc

gc.disable()
try:
    import torch  # noqa: F401

    import loaderdoctor.probe.check.baseline
    import loaderdoctor.probe.check.round_trip  # noqa: F401
finally:
    gc.enable()
