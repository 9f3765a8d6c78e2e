"""Loaders and scripts whose flags or first error would give the wrong verdict."""

import sys
import textwrap
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

import loaderdoctor
from loaderdoctor.process.stacks import parse_stack
from loaderdoctor.targets.roles import EVALUATION, TRAINING, role_in
from tests.support import check_script, cli

ONE_ITERATOR = """
import itertools, time, torch
from torch.utils.data import DataLoader

class Cached:
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index not in self.cache:
            time.sleep(0.02)
            self.cache[index] = torch.full((4,), index)
        return self.cache[index].clone()

class Repeated:
    def __init__(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.epoch))

class OneIterator(DataLoader):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        vars(self)["batch_sampler"] = Repeated(self.batch_sampler)
        self.batches = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.epoch)

    def __iter__(self):
        return itertools.islice(self.batches, len(self))

loader = LOADER(Cached(), 4, num_workers=2)
for epoch in range(3):
    list(loader)
"""


def rules(report):
    return sorted(finding["rule"] for finding in report["findings"])


@pytest.mark.parametrize(
    ("loader", "found"), [("OneIterator", []), ("DataLoader", ["mutation-lost"])]
)
def test_cache_is_lost_only_if_the_workers_end(loader, found, tmp_path):
    assert rules(check_script(tmp_path, ONE_ITERATOR.replace("LOADER", loader))[1]) == found


def test_watch_sees_the_epochs_of_one_iterator(tmp_path):
    (tmp_path / "job.py").write_text(ONE_ITERATOR.replace("LOADER", "OneIterator"))
    cli("watch", "--output-file=report.json", "--", sys.executable, "job.py", cwd=tmp_path)
    (loader,) = loaderdoctor.load(tmp_path / "report.json").watched.loaders
    assert [row.batches for row in loader.epochs] == [4, 4, 4]


def test_tensors_that_are_shared_by_name_take_no_descriptors(tmp_path):
    script = """
        import resource, torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        torch.multiprocessing.set_sharing_strategy("file_system")

        class Boxes:
            def __len__(self):
                return 128

            def __getitem__(self, index):
                return [torch.full((2,), index) for _ in range(6)]

        list(torch.utils.data.DataLoader(Boxes(), 32, num_workers=2, collate_fn=tuple))
    """
    assert rules(check_script(tmp_path, script)[1]) == []


@pytest.mark.parametrize(
    ("condition", "found"),
    [("True", ["unguarded-main", "unpicklable"]), ("__name__ == '__main__'", ["unpicklable"])],
)
def test_missing_guard_is_found_behind_a_lambda(condition, found, tmp_path):
    script = f"""
        import torch
        with torch.no_grad():
            if {condition}:
                list(torch.utils.data.DataLoader(range(8), collate_fn=lambda rows: rows))
    """
    report = check_script(tmp_path, textwrap.dedent(script), "--start-method=spawn")[1]
    assert rules(report) == found


def test_joined_splits_are_for_training():
    assert (role_in("train_val_loader"), role_in("train_eval_loader")) == (TRAINING, EVALUATION)


def test_windows_path_in_a_stack_is_no_escape():
    (frame,) = parse_stack(r'  File "C:\Users\xavier\train.py", line 3 in gr\xf6\xdfe')
    assert "xavier" in frame.file and frame.function == "größe"


class Noise(IterableDataset):
    def __iter__(self):
        return (np.random.rand(3) for _ in range(16))


def test_persistent_worker_that_draws_on_repeats_nothing():
    loader = DataLoader(Noise(), 4, num_workers=2, persistent_workers=True)
    assert loaderdoctor.check(loader, start_methods="fork").findings == ()


class Rearranged:
    """Each process turns its table round after its first sample."""

    def __init__(self, values):
        self.values, self.is_arranged = values, False

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        value = self.values[index]
        if not self.is_arranged:
            self.values, self.is_arranged = self.values[::-1], True
        return value


@pytest.mark.parametrize(
    ("values", "found"), [(list(range(16)), ["duplicate-samples"]), ([1, 2, 3, 3, 2, 1] * 2, [])]
)
def test_table_that_changes_in_an_epoch_repeats_samples(values, found):
    report = loaderdoctor.check(DataLoader(Rearranged(values)), start_methods="fork")
    assert [finding.rule for finding in report.findings] == found


class LongLog:
    """Too slow to be read whole, so the check jumps about in it."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.002)
        if index % 64 == 0:
            self.start = index
        return range(64)[index - self.start]


def test_failure_from_our_own_order_is_not_blamed_on_the_data():
    report = loaderdoctor.check(LongLog(), start_methods="fork")
    assert [(one.rule, one.start_methods) for one in report.findings] == [
        ("order-dependent", ("fork",))
    ]
    assert report.start_methods["none"] == "ok"
