import pytest


@pytest.fixture(autouse=True)
def offline_and_strict(monkeypatch):
    for name in (
        "NO_ALBUMENTATIONS_UPDATE",
        "HF_HUB_OFFLINE",
        "LOADERDOCTOR_RAISE_INTERNAL_ERRORS",
    ):
        monkeypatch.setenv(name, "1")
