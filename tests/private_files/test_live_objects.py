"""The caller goes on to use a live object, so a check leaves it and its files as they were."""

import logging
import multiprocessing.util
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import loaderdoctor
from fixtures.basic import Numbers
from loaderdoctor.targets import target
from tests.support import QUICKEST_THAT_PICKLES, alarms

TEST_PROCESS = os.getpid()


@pytest.fixture
def kept(tmp_path):
    (file := tmp_path / "kept").write_text("kept")
    return file


@pytest.fixture
def without_fork(monkeypatch):
    monkeypatch.setattr(target, "can_fork_caller", lambda: False)


class RemovesItsFile:
    def __del__(self):
        if os.getpid() == TEST_PROCESS:
            self.file.unlink(missing_ok=True)


class Cache(RemovesItsFile):
    def __init__(self, file):
        self.file = file
        self.itself = self  # Only the garbage collector can free it.


class StagingLoader(RemovesItsFile, DataLoader):
    pass


class Log:
    def __init__(self, file):
        self.file = file

    def __setstate__(self, state):
        state["file"].write_text("")


def test_twin_that_the_search_makes_removes_nothing(kept):
    cache = Cache(kept)
    assert loaderdoctor.find_unpicklable(cache) == []
    assert kept.exists()
    cache.itself = None
    del cache
    assert not kept.exists()


@pytest.mark.parametrize("member", [Cache, Log])
def test_object_that_cannot_be_copied_is_searched_without_a_write(member, kept, without_fork):
    dataset = Numbers(guard=threading.Lock(), member=member(kept))
    assert alarms(loaderdoctor.check(dataset)) == {("unpicklable", "dataset.guard")}
    assert kept.read_text() == "kept"


class SavesWhenPickled(Numbers):
    def __getstate__(self):
        self.file.write_text("saved")
        return vars(self)


class SavesItsLength(Numbers):
    def __len__(self):
        self.file.write_text("8")
        return 8


@pytest.mark.parametrize("kind", [SavesWhenPickled, SavesItsLength])
def test_object_that_would_write_in_the_caller_is_refused(kind, kept, without_fork):
    with pytest.raises(loaderdoctor.UsageError, match="kept when it is pickled or measured"):
        loaderdoctor.check(kind(guard=threading.Lock(), file=kept))
    assert kept.read_text() == "kept"
    kept.unlink()  # The caller may write again.


def save_with_torch(file):
    torch.save({}, file)


def save_with_torchscript(file):
    torch.jit.script(torch.nn.Identity()).save(str(file))


def save_with_h5py(file):
    sys.modules["h5py"].File(file, "w").close()


def save_through_a_map(file):
    torch.from_file(str(file), shared=True, size=4, dtype=torch.uint8).zero_()


class SavesNatively(Numbers):
    def __getstate__(self):
        self.save(self.file)
        return vars(self)


@pytest.mark.parametrize(
    "save", [save_with_torch, save_with_torchscript, save_with_h5py, save_through_a_map]
)
def test_native_write_in_the_caller_is_refused(save, kept, without_fork):
    pytest.importorskip("h5py")
    with pytest.raises(loaderdoctor.UsageError, match="kept when it is pickled or measured"):
        loaderdoctor.check(SavesNatively(file=kept, save=save))
    assert kept.read_bytes() == b"kept"
    save(kept)  # The caller may write again.
    assert kept.read_bytes() != b"kept"


class MeasuresInAThread(Numbers):
    def __len__(self):
        with ThreadPoolExecutor() as pool:
            return pool.submit(self.file.write_text, "measured").result()


def test_thread_that_could_write_in_the_caller_is_refused(kept, without_fork):
    with pytest.raises(loaderdoctor.UsageError, match="starts a thread"):
        loaderdoctor.check(MeasuresInAThread(guard=threading.Lock(), file=kept))
    assert kept.read_text() == "kept"


def test_hook_for_after_a_fork_runs_only_in_the_view(kept):
    dataset = Numbers(file=kept)
    multiprocessing.util.register_after_fork(dataset, lambda it: it.file.write_text(""))
    assert loaderdoctor.check(dataset, start_methods="fork").ok
    assert kept.read_text() == "kept"


def test_data_module_that_cannot_be_copied_is_not_set_up(kept, without_fork):
    class Module:
        def __init__(self):
            self.guard = threading.Lock()

        def setup(self, stage):
            kept.write_text("prepared")

        def train_dataloader(self):
            return DataLoader(range(8))

    with pytest.raises(loaderdoctor.UsageError, match="Pass a function that builds it"):
        loaderdoctor.check(Module())
    assert kept.read_text() == "kept"


def test_loader_is_copied_without_a_second_one_in_the_caller(kept, without_fork):
    loader = StagingLoader(range(8), num_workers=1, persistent_workers=True)
    loader.file = kept
    iterator = iter(loader)
    assert loaderdoctor.check(loader, start_methods=QUICKEST_THAT_PICKLES).ok
    assert kept.exists() and iter(loader) is iterator


class Inbox(IterableDataset):
    def __init__(self, folder):
        self.entries = os.scandir(folder)

    def __iter__(self):
        return (entry.name for entry in self.entries)


def test_listing_of_a_folder_is_not_used_up(kept):
    dataset = Inbox(kept.parent)
    loaderdoctor.check(dataset, start_methods="fork")
    assert list(dataset) == ["kept"]


class LogsWhenPickled(Numbers):
    def __getstate__(self):
        logging.getLogger("rows").warning("pickled")
        return vars(self)


def test_hook_in_the_caller_adds_nothing_to_its_log(caplog, without_fork):
    assert loaderdoctor.check(LogsWhenPickled(), start_methods=QUICKEST_THAT_PICKLES).ok
    logging.getLogger("rows").warning("afterwards")
    assert caplog.messages == ["afterwards"]
