"""Importing this module inside a probed command hooks each framework that the command imports.

hooking/bootstrap/sitecustomize.py imports it, in each Python that the user's command starts.
"""

import os
from functools import partial
from importlib import import_module
from pathlib import Path

from loaderdoctor import frameworks
from loaderdoctor.internals.patching import when_imported
from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.probe import local_ranks


def _hook(folder: str, framework: str) -> None:
    """Hook a framework that has just been imported. Only then is installing.py imported."""
    import_module("loaderdoctor.probe.command.installing").hook_framework(folder, framework)


def _keep_ledger(folder: str) -> None:
    """A semaphore may be made before any framework is imported, or by a launcher."""
    if os.path.isdir(folder):
        import_module("loaderdoctor.process.leftovers").keep_ledger_in(Path(folder))


if folder := os.environ.get("LOADERDOCTOR_SESSION"):
    local_ranks.announce_variable(Path(folder))
    when_imported("multiprocessing.synchronize", partial(_keep_ledger, folder))
    for name in FRAMEWORKS:
        frameworks.when_loaded(name, partial(_hook, folder, name))
