"""Importing this module inside a probed command hooks torch, once the command imports it."""

import os
from functools import partial
from importlib import import_module
from pathlib import Path

from loaderdoctor.frameworks import pytorch
from loaderdoctor.internals.patching import when_imported
from loaderdoctor.probe import local_ranks

_OTHER_FRAMEWORKS = {
    "paddle.io": ("DataLoader", "__iter__"),
    "mindspore.dataset": ("Dataset", "create_tuple_iterator"),
}


def _call(function: str, *arguments: str) -> None:
    getattr(import_module("loaderdoctor.probe.command.hook"), function)(*arguments)


if folder := os.environ.get("LOADERDOCTOR_SESSION"):
    local_ranks.announce_variable(Path(folder))
    pytorch.when_loaded(partial(_call, "hook_torch", folder))
    for module, method in _OTHER_FRAMEWORKS.items():
        when_imported(module, partial(_call, "refuse_loaders_of", folder, module, *method))
