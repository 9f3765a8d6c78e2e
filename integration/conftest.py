import os

# Set before collection, since libraries read the first two as they are imported.
for name in ("NO_ALBUMENTATIONS_UPDATE", "HF_HUB_OFFLINE", "LOADERDOCTOR_RAISE_INTERNAL_ERRORS"):
    os.environ[name] = "1"
