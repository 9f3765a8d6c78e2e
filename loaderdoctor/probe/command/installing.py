"""Installs the hooks in a framework that the command has imported.

It runs in each process of a session that is the user's command.
"""

import functools
import sys
from pathlib import Path

from loaderdoctor import frameworks
from loaderdoctor.frameworks.adapters import loader_hooks
from loaderdoctor.frameworks.pytorch import distributed, tensors
from loaderdoctor.internals import processes
from loaderdoctor.model import evidence, secrets
from loaderdoctor.model.arguments import Argument
from loaderdoctor.model.frameworks import TORCH
from loaderdoctor.objects import ownership
from loaderdoctor.probe import local_ranks, seeding, session, workers
from loaderdoctor.probe.command.hook import LoaderHook
from loaderdoctor.process import leftovers


@functools.cache
def _hook_for(folder: str) -> LoaderHook:
    """This process's one LoaderHook, which all the frameworks that it imports share."""
    hook = LoaderHook(Path(folder))
    secrets.remember_arguments(sys.argv)
    if package := getattr(sys.modules["__main__"], "__package__", None):
        ownership.adopt(package)
    leftovers.keep_ledger_in(hook.folder)
    if not processes.is_starting_up():
        session.prepare_process(hook.plan, hook.folder)
    return hook


def hook_framework(folder: str, name: str) -> None:
    """Install the hooks in the framework `name`, for the session whose folder is `folder`."""
    if not (Path(folder) / session.PLAN_FILE).exists():
        return
    if not workers.observed:
        frameworks.use(name)
    hook = _hook_for(folder)
    hooks = loader_hooks(name)
    if name == TORCH:
        tensors.on_cuda_use(session.note_cuda_use)
        distributed.before_joining_a_group(lambda: local_ranks.announce_process(hook.folder))
        hooks.start_workers_on_first_batch_if(hook.is_in_constructor)
        if hook.plan.notes_seeds and not processes.is_starting_up():
            seeding.watch_seeding()
    hooks.around_each_fetch(hook.reading.batch)
    hooks.on_loader_made(hook.sites.note)
    if not hook.plan.follow_command:
        hooks.watch_epochs(hook.on_epoch, hook.on_set_epoch)
    elif name == TORCH:
        hook.plan.follow_command(hook)
    else:
        refusal = (
            f"A command's own step is timed only for PyTorch. Give {Argument.STEP_MS} instead."
        )
        hooks.watch_epochs(
            lambda loader: hook.end_with(evidence.Unusable(refusal)), hook.on_set_epoch
        )
