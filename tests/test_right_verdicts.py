"""Loaders and scripts whose flags or first error would give the wrong verdict."""

import itertools
import random
import sys
import textwrap
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import loaderdoctor
from fixtures.basic import Numbers
from loaderdoctor.process.stacks import parse_stack
from loaderdoctor.render import text
from loaderdoctor.targets.roles import EVALUATION, TRAINING, role_in
from tests.support import alarms, check_script, cli, found

ONE_ITERATOR = """
import itertools, time, torch
from torch.utils.data import DataLoader

torch.multiprocessing.set_start_method("fork")  # The script has no main guard.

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
    assert [(finding.rule, finding.start_methods) for finding in report.findings] == [
        ("order-dependent", ("fork",))
    ]
    assert report.start_methods["none"] == "ok"


@pytest.mark.parametrize(("loader", "notes"), [("OneIterator", 1), ("DataLoader", 0)])
def test_kept_iterator_draws_its_order_before_set_epoch(loader, notes, tmp_path):
    script = ONE_ITERATOR.partition("loader = LOADER")[0] + textwrap.dedent(f"""
        sampler = torch.utils.data.DistributedSampler(range(16), num_replicas=1, rank=0)
        loader = {loader}(range(16), 4, sampler=sampler, num_workers=2)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            list(loader)
    """)
    findings = check_script(tmp_path, script)[1]["findings"]
    assert [(finding["rule"], finding["severity"]) for finding in findings] == [
        ("epoch-not-set", "note")
    ] * notes


def own_share(items):
    info = torch.utils.data.get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class ShuffledOnce(IterableDataset):
    def __iter__(self):
        items = own_share(list(range(64)))
        random.Random(7).shuffle(items)
        return iter(items)


class ShuffledByEpoch(IterableDataset):
    epoch = 0

    def __iter__(self):
        items = own_share(list(range(64)))
        random.Random(7 + self.epoch).shuffle(items)
        return iter(items)


class SeededBySample(IterableDataset):
    def __iter__(self):
        for item in own_share(range(64)):
            yield random.Random(item).random()


def test_stream_with_a_constant_seed_gets_a_note_at_that_line():
    streams = {"once": ShuffledOnce(), "by_epoch": ShuffledByEpoch(), "each": SeededBySample()}
    (finding,) = loaderdoctor.check(streams, start_methods="fork").findings
    assert (finding.loader, finding.rule, finding.severity) == ("once", "repeated-epoch", "note")
    assert "Random(7)" in finding.source.code


class OwnBatches(IterableDataset):
    def __iter__(self):
        return ((torch.full((4, 3), start), torch.arange(start, start + 4)) for start in range(10))


def test_batches_that_a_stream_makes_are_not_called_samples():
    report = loaderdoctor.check(DataLoader(OwnBatches(), batch_size=None), start_methods="fork")
    assert "an epoch has 20 batches instead of 10" in report.findings[0].detail
    assert "whole epoch, 10 batches" in text.render(report)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.01)
            yield random.random()


def test_row_whose_checks_did_not_finish_says_so():
    shown = text.render(loaderdoctor.check(Endless(), start_methods="fork"))
    (row,) = (line for line in shown.splitlines() if line.startswith("  fork  "))
    assert "partly ok" in row and "No problems found in what could be checked" in shown


def test_command_that_fails_before_its_training_loader_is_not_ok(tmp_path):
    script = """
        from torch.utils.data import DataLoader
        val_loader = DataLoader(range(8))
        list(val_loader)
        train_loader = DataLoader(open("missing.txt").readlines())
    """
    code, report = check_script(tmp_path, script)
    assert (code, report["missed_training"]) == (2, True)
    assert "missing.txt" in " ".join(report["not_checked"])


@pytest.mark.parametrize("command", ["check", "watch"])
def test_report_has_the_libraries_of_the_job(command, tmp_path):
    (info := tmp_path / "site" / "lmdb-0.0.7.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: lmdb\nVersion: 0.0.7\n")
    script = "import sys, torch; sys.path.insert(0, 'site'); [*torch.utils.data.DataLoader([1])]"
    flags = ["--start-method=fork"] if command == "check" else []
    cli(command, *flags, "--output-file=r.json", "--", sys.executable, "-c", script, cwd=tmp_path)
    assert loaderdoctor.load(tmp_path / "r.json").environment.libraries["lmdb"] == "0.0.7"


class Step:
    def __init__(self, function):
        self.function = function


@Step
def louder(value):
    return value * 2


def test_function_inside_its_decorator_is_not_told_to_move_with_it():
    @Step
    def quieter(value):
        return value / 2

    report = loaderdoctor.check(Numbers(a=louder, b=quieter), start_methods="forkserver")
    assert alarms(report) == {
        ("unpicklable", "dataset.a.function"),
        ("unpicklable", "dataset.b.function"),
    }
    assert all("without its decorators" in finding.fix for finding in report.findings)


class OpensOnUse:
    def __init__(self):
        self.files = {}

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if __file__ not in self.files:
            self.files[__file__] = open(__file__, "rb", buffering=0)  # noqa: SIM115
        self.files[__file__].seek(index)
        return self.files[__file__].read(4)


def test_cache_that_the_main_process_filled_is_not_told_to_open_on_first_use():
    (dataset := OpensOnUse())[0]
    (finding,) = loaderdoctor.check(dataset, start_methods="fork").findings
    assert finding.rule == "shared-handle" and "the main process used it" in finding.fix


class PlansOnce:
    """Only its first reads are slow, as on a cold disk."""

    def __init__(self):
        self.steps, self.reads = [], itertools.count()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.steps = self.steps or ["open", "decode", "crop", "label"]
        time.sleep(0.01 if next(self.reads) < 4 else 0)
        return index + len(self.steps)


def test_what_the_first_read_prepares_is_no_lost_cache():
    assert loaderdoctor.check(PlansOnce(), start_methods="fork").findings == ()


class Stages(IterableDataset):
    def __iter__(self):
        return mapped(
            abs, mapped(lambda item: item // (item % 4), mapped(int, own_share(range(64))))
        )


def mapped(function, items):
    for item in items:
        try:
            result = function(item)
        except ZeroDivisionError:
            continue
        yield result


def test_function_that_is_several_stages_counts_each_item_once():
    (finding,) = loaderdoctor.check(Stages(), start_methods="fork").findings
    assert "16 of 64 samples" in finding.message


class ChangedFromOutside:
    """Stands for labels that another job keeps rewriting."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.15 - time.time() % 0.15)  # The workers stay in step, as behind one server.
        return index, round(time.time() / 0.15)


def test_data_that_changes_while_workers_read_is_no_shared_generator():
    loader = DataLoader(ChangedFromOutside(), 4, num_workers=2)
    assert not alarms(loaderdoctor.check(loader, start_methods="fork"))


UNRELATED_GLOBAL = """
import argparse, functools, inspect
from torch.utils.data import DataLoader

class Labels:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        inspect.signature(functools.partial(lambda value: value, 1))  # This mentions `args`.
        return list({f"{index} {letter}" for letter in "abcdef"})[0]

if __name__ == "__main__":
    args = argparse.ArgumentParser().parse_args()
    list(DataLoader(Labels(), 4, num_workers=2))
"""


def test_global_that_only_a_library_seems_to_name_is_not_blamed(tmp_path):
    methods = "--start-method=fork", "--start-method=spawn"
    _, report = check_script(tmp_path, UNRELATED_GLOBAL, *methods)
    assert found(report) == [("state-lost", None)]


class NoShards(IterableDataset):
    def __iter__(self):
        return iter(())


def test_stream_that_gives_nothing_does_not_pass():
    report = loaderdoctor.check(NoShards(), start_methods="fork")
    assert "gave no samples" in " ".join(report.not_checked)
    assert "No problems found" not in str(report)
