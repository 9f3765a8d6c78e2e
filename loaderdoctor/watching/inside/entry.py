"""Importing this module inside a watched job hooks torch, once the job imports it."""

from contextlib import suppress
from importlib import import_module

from loaderdoctor.frameworks import pytorch


def _install() -> None:
    with suppress(ImportError):  # The job's own modules may hide some that the hooks need.
        import_module("loaderdoctor.watching.inside.hooks").install()


pytorch.when_loaded(_install)
