"""The private names that we rely on. When a new torch or Python moves one, this says which."""

import inspect
import multiprocessing
import os
import socket
import sys
from multiprocessing import context, popen_spawn_posix, queues, spawn
from multiprocessing.reduction import ForkingPickler

import numpy
import torch
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import worker

from loaderdoctor.frameworks.pytorch import distributed, loaders, tensors
from loaderdoctor.internals import patching, processes
from loaderdoctor.objects.frames import describe_error
from loaderdoctor.probe import seeding


def test_worker_loop_calls_what_we_replace():
    source = inspect.getsource(worker._worker_loop)
    for call in ("signal_handling._set_worker_signal_handlers()", "_DatasetKind.create_fetcher("):
        assert call in source
    assert "init_exception = ExceptionWrapper(" in source
    assert list(inspect.signature(dataloader._DatasetKind.create_fetcher).parameters) == [
        "kind",
        "dataset",
        "auto_collation",
        "collate_fn",
        "drop_last",
    ]


def test_waiting_for_a_batch_uses_the_default_timeout():
    iterator = dataloader._MultiProcessingDataLoaderIter
    assert list(inspect.signature(iterator._try_get_data).parameters) == ["self", "timeout"]
    assert "self._try_get_data()" in inspect.getsource(iterator._get_data)


def test_a_rank_can_be_pretended_wherever_it_is_asked_for():
    from torch.distributed import get_rank, get_world_size

    with distributed.acting_as(rank=3, count=8) as askers:
        assert (get_rank(), get_world_size()) == (3, 8)
    assert "get_rank()" in askers[0].code


def test_numpy_shows_whether_a_generator_has_a_seed():
    legacy = numpy.random.RandomState()
    assert seeding.has_system_seed(legacy) and seeding.has_system_seed(numpy.random.default_rng())
    legacy.seed(0)
    assert not any(map(seeding.has_system_seed, (legacy, numpy.random.default_rng(0))))
    assert callable(numpy.random.bit_generator.randbits)


def test_multiprocessing_calls_what_we_replace():
    launch = inspect.getsource(popen_spawn_posix.Popen._launch)
    assert "spawn.get_preparation_data(" in launch
    assert "util.spawnv_passfds(" in launch
    assert "pipe_handle=7" in str(spawn.get_command_line(pipe_handle=7))
    assert "_ForkingPickler.dumps(obj)" in inspect.getsource(queues.Queue._feed)
    assert "semprefix" in multiprocessing.current_process()._config


def test_default_start_method_leaves_the_user_free_to_choose(monkeypatch):
    monkeypatch.setattr(context, "_default_context", context.DefaultContext(None))
    processes.set_default_start_method("spawn")
    assert processes.default_start_method() == "spawn"
    context._default_context.set_start_method("fork")
    assert processes.default_start_method() == "fork"


def test_pretending_to_spawn_lets_locks_and_sockets_through():
    lock = multiprocessing.get_context("spawn").Lock()
    assert processes.is_process_lock(lock) and not processes.is_fork_only(lock)
    assert processes.is_fork_only(multiprocessing.get_context("fork").Lock())
    with socket.socket() as original, processes.pretending_to_spawn():
        ForkingPickler.dumps(lock)
        with ForkingPickler.loads(ForkingPickler.dumps(original)) as copy:
            assert os.path.sameopenfile(copy.fileno(), original.fileno())


def test_workers_can_be_deferred_listed_and_killed():
    with loaders.workers_start_on_first_batch():
        deferred = iter(DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
    assert deferred.started is None
    assert next(deferred).item() == 0
    (process,) = loaders.workers_of(deferred.started)
    loaders.stop_workers(deferred.started, kill=True)
    assert not process.is_alive()


def test_storage_liveness():
    tensor = torch.ones(3)
    assert tensors.is_storage(tensor.untyped_storage())
    exists = tensors.liveness_of(tensor.untyped_storage())
    assert exists()
    del tensor
    assert not exists()


def test_action_runs_right_after_an_import(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    patching.when_imported("late_module", lambda: seen.append(sys.modules["late_module"].value))
    assert seen == []
    __import__("late_module")
    assert seen == [1]


def test_error_of_cuda_is_shown_without_the_advice_that_torch_adds_to_each():
    message = (
        "CUDA error: initialization error\n"
        "Search for `cudaErrorInitializationError' in the manual for more information.\n"
        "CUDA kernel errors might be asynchronously reported at some other API call.\n"
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )
    assert describe_error(RuntimeError(message)).message == "CUDA error: initialization error"
