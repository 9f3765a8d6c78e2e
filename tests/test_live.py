"""Objects that exist in the caller's process."""

import multiprocessing
import os
import queue
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import loaderdoctor
from fixtures import faulty, healthy, video
from fixtures.basic import Numbers, Vectors
from loaderdoctor.targets import target
from loaderdoctor.targets.live import holding
from tests.support import QUICKEST, QUICKEST_THAT_PICKLES, alarms, environment, needs_fork
from tests.test_rules import FAULTY

# What the copy of this process cannot judge, and the reason that the report must give.
STATED_REASONS = {"Remote": "connection was left untouched", "Refreshed": "lacks its threads"}


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    """Building these fixtures here changes their module, as it would in a user's process."""
    monkeypatch.setattr(faulty, "SETTINGS", dict(faulty.SETTINGS))
    monkeypatch.setattr(faulty, "PADDING", faulty.PADDING)
    monkeypatch.setattr(faulty.Labelled, "labels", None)
    monkeypatch.setattr(faulty, "TABLE_LOCK", threading.Lock())
    monkeypatch.setattr(faulty, "ASKED", threading.Event())


@needs_fork
@pytest.mark.parametrize("name", FAULTY)
def test_live_object_gets_the_findings_of_its_spec(name):
    rule, path, methods = FAULTY[name]
    obj = getattr(faulty, name)()
    if name == "Refreshed":
        faulty.ASKED = threading.Event()
    report = loaderdoctor.check(
        obj,
        start_methods="fork" if "fork" in methods else "forkserver",
        patience=2 if rule == "fork-deadlock" else 30,
    )
    assert alarms(report) == {(rule, path)}
    assert STATED_REASONS.get(name, "") in " ".join(report.not_checked)
    if name == "Remote":  # The caller's own connection is still in step.
        assert obj[7] == bytes([7])


@needs_fork
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (faulty.tracker_in_args, {("unloadable", "dataset.args.run")}),
        (video.Frames, {("unpicklable", "dataset.capture"), ("shared-handle", "dataset.capture")}),
        (lambda: faulty.Segfaults(bad=[3]), {("worker-crash", "dataset[3]")}),
    ],
)
def test_caller_survives_and_gets_every_finding(make, expected):
    assert alarms(loaderdoctor.check(make(), start_methods=["fork", "forkserver"])) == expected


class Stateful(Numbers):
    def __init__(self, file):
        super().__init__(file=file, lazy=None, table=torch.arange(16.0))

    def __getstate__(self):
        return {**vars(self), "file": None}

    def __getitem__(self, index):
        self.lazy = self.lazy or object()
        if self.file:
            os.read(self.file.fileno(), 1)
        return self.table[index] + random.random() + np.random.rand() + torch.rand(())


@needs_fork
def test_caller_is_left_as_it_was():
    def fingerprint():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            torch.get_rng_state().tolist(),
            multiprocessing.get_start_method(allow_none=True),
            torch.get_num_threads(),
            os.lseek(file.fileno(), 0, os.SEEK_CUR),
            dataset.lazy,
            dataset.table.is_shared(),
        )

    with open(__file__, "rb", buffering=0) as file:
        dataset = Stateful(file)
        loader = DataLoader(
            Numbers(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
        batches = iter(loader)
        next(batches)
        before = fingerprint()
        assert loaderdoctor.check(dataset, start_methods=["fork", "forkserver"]).coverage.complete
        assert loaderdoctor.check(loader, start_methods="fork").ok
        assert fingerprint() == before
        assert [batch.item() for batch in batches] == list(range(1, 16))


@needs_fork
def test_lock_made_for_fork_is_not_blamed_but_its_factory_is_judged():
    counter = healthy.Counted(epoch=multiprocessing.get_context("fork").Value("i"))
    report = loaderdoctor.check(counter, start_methods="forkserver")
    if multiprocessing.get_all_start_methods()[0] == "fork":
        assert (report.findings, report.start_methods["forkserver"]) == ((), "skipped")
        assert "Pass a function that builds" in " ".join(report.not_checked)
    report = loaderdoctor.check(healthy.shared_counter, start_methods="forkserver")
    assert report.start_methods["forkserver"] == "ok"


class Tallied(Numbers):
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        super().__init__(
            reads=context.Value("i", 5), seen=torch.zeros(16).share_memory_(), first=torch.ones(1)
        )
        self.first.share_memory_()
        self.spent = context.Event()

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        self.seen[index] = 1
        self.spent.set()
        assert self.reads.value > 5 and self.first.item() == 1
        return index


@needs_fork
def test_shared_values_and_tensors_of_a_live_object_are_left_as_they_were():
    dataset = Tallied()
    report = loaderdoctor.check(dataset)
    assert report.findings == () and set(report.start_methods.values()) == {"ok"}
    assert (dataset.reads.value, dataset.seen.sum().item(), dataset.spent.is_set()) == (5, 0, False)


class Spilling(Numbers):
    def __getitem__(self, index):
        self.scratch[index] /= 2
        self.spill.write(b"sample")
        return index


@needs_fork
def test_temporary_files_of_a_live_object_are_left_as_they_were():
    with tempfile.TemporaryFile() as mapped, tempfile.TemporaryFile(buffering=0) as spill:
        dataset = Spilling(scratch=np.memmap(mapped, "float32", "w+", shape=16), spill=spill)
        dataset.scratch[:] = 8
        spill.write(b"header")
        report = loaderdoctor.check(dataset, start_methods="fork")
        assert report.start_methods["none"] != "skipped"
        assert (set(dataset.scratch), spill.tell(), spill.read()) == ({8}, 6, b"")


class FromQueue(IterableDataset):
    def __iter__(self):
        with suppress(queue.Empty):
            while True:
                yield self.shards.get(timeout=0.5)


@needs_fork
def test_queue_of_the_caller_is_not_emptied():
    dataset = FromQueue()
    dataset.shards = multiprocessing.get_context("fork").Queue()
    for shard in range(8):
        dataset.shards.put(shard)
    report = loaderdoctor.check(dataset, start_methods="fork")
    assert list(dataset) == list(range(8))
    assert report.findings == () and "leaves your queues" in " ".join(report.not_checked)


class Fed(Numbers):
    def __getitem__(self, index):
        seen = self.ticks.value
        while self.ticks.value == seen:
            time.sleep(0.01)
        return index


def tick(ticks):
    while True:
        ticks.value += 1
        time.sleep(0.005)


@needs_fork
def test_wait_for_another_process_to_write_to_shared_memory_is_no_hang():
    context = multiprocessing.get_context("fork")
    dataset = Fed(ticks=context.RawValue("i"))
    feeder = context.Process(target=tick, args=(dataset.ticks,))
    feeder.start()
    try:
        report = loaderdoctor.check(dataset, start_methods="fork", patience=2)
    finally:
        feeder.kill()
        feeder.join()
    assert report.findings == ()
    assert "may need another process" in " ".join(report.not_checked)


class Heavy(Numbers):
    def __getitem__(self, index):
        return torch.ones(300_000).sum()


@pytest.mark.parametrize("make", [Heavy, lambda: lambda: Heavy(mean=torch.ones(300_000).mean())])
def test_works_after_the_caller_has_run_parallel_operations(make):
    torch.ones(1_000_000).sum()
    report = loaderdoctor.check(make(), start_methods=QUICKEST, patience=5)
    assert (report.findings, report.start_methods["none"]) == ((), "ok")


def test_bench_takes_a_live_step_and_collate_fn():
    def step(batch):
        assert batch == 4

    report = loaderdoctor.bench(
        Vectors(),
        step=step,
        collate_fn=len,
        workers=1,
        budget=1,
        start_method=QUICKEST,
    )
    assert report.ok and report.benchmark.step.endswith("step")


def test_without_fork_a_copy_is_probed_or_else_the_object_is_searched(monkeypatch):
    monkeypatch.setattr(target, "can_fork_caller", lambda: False)
    report = loaderdoctor.check(Numbers(step=lambda: 1), start_methods=QUICKEST_THAT_PICKLES)
    assert alarms(report) == {("unpicklable", "dataset.step")}
    for obj, found in (
        (Numbers(guard=threading.Lock()), ("unpicklable", "dataset.guard")),
        (faulty.tracker_in_args(), ("unloadable", "dataset.args.run")),
    ):
        report = loaderdoctor.check(obj)
        assert (alarms(report), report.start_methods["fork"]) == ({found}, "skipped")


def test_script_with_no_main_guard(tmp_path):
    (tmp_path / "explore.py").write_text(
        "import loaderdoctor\n"
        "SCALE = sum([1, 2])\n"
        "class Scaled:\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, index): return index * SCALE\n"
        "open('runs', 'a').write('x')\n"
        "print(loaderdoctor.check(Scaled(), start_methods='spawn').start_methods['spawn'])\n"
    )
    done = subprocess.run(
        [sys.executable, "explore.py"],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert (done.stdout, (tmp_path / "runs").read_text()) == ("ok\n", "x"), done.stderr


def test_copy_of_a_live_object_holds_each_storage_once():
    inputs, labels = torch.rand(200, 500), torch.arange(200)
    with holding(list(zip(inputs, labels, strict=True))) as live:
        copied = live.copied()
    assert len(copied.payload) < 2 * inputs.nbytes
    row, label = copied.get()[150]
    assert row.equal(inputs[150]) and label == 150
