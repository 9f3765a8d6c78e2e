"""Does once what every forked probe would otherwise do for itself."""

import gc

from loaderdoctor.objects.ownership import user_modules

gc.disable()  # Collecting garbage during these imports would find none.
try:
    import torch  # noqa: F401

    import loaderdoctor.probe.check.baseline
    import loaderdoctor.probe.check.round_trip  # noqa: F401

    user_modules()
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
finally:
    gc.enable()
