"""The account of an epoch, and how ranks and workers divide it."""

import json
import sys
import time

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import loaderdoctor
from fixtures import ranks
from fixtures.lifetime import Dealt, LooksAhead
from loaderdoctor.checking.job import READ_SECONDS
from loaderdoctor.machine import PLATFORM_START_METHOD
from loaderdoctor.render import html, text
from tests.support import alarms, check_script, cli, found, needs_fork, torchrun


def on_two_ranks(name):
    return loaderdoctor.check(f"fixtures.ranks:{name}", ranks=2, start_methods="fork")


def account_of(report, label):
    return next(loader.account for loader in report.loaders if loader.label == label)


def totals(account):
    return account.received, account.distinct, account.repeated, account.missing


def test_each_fault_is_found_with_its_places_and_figures():
    report = on_two_ranks("faulty")
    assert {label: alarms(report, label) for label in ranks.FAULTY} == {
        label: {expected} for label, (_, expected) in ranks.FAULTY.items()
    }
    said = {finding.loader: f"{finding.message}. {finding.detail}" for finding in report.findings}
    for label, phrases in {
        "two samplers": (
            "48 of 96",
            "DistributedSampler (batch_sampler.sampler.inner)",
            "EveryNth",
        ),
        "three shares": ("64 of 96", "more ranks than exist"),
        "own files": ("48 of 96", "dataset.files (fixtures/ranks.py:", "DistributedSampler"),
        "own shards, too long": ("50% of the stream",),
        "split": ("of rank 0's 80 samples are not in rank 1's split", "leaking"),
    }.items():
        assert [phrase for phrase in phrases if phrase not in said[label]] == [], said[label]
    assert totals(account_of(report, "two samplers")) == (48, 48, 0, 48)
    assert totals(account_of(report, "asks twice")) == (48, 48, 0, 48)
    assert totals(account_of(report, "split")) == (80, None, None, None)
    assert max(map(len, text.render(report).splitlines()[:12])) <= 80
    assert "48 of 96 missing" in html.render(report)


def test_healthy_ranks_are_quiet_and_accounted_for():
    report = on_two_ranks("healthy")
    assert [(finding.loader, finding.rule) for finding in report.findings] == []
    assert totals(account_of(report, "padded")) == (96, 95, 1, 0)
    for label in ("own files", "noise by rank", "drawn at build", "a wrapper divides", "asks once"):
        assert totals(account_of(report, label)) == (96, 96, 0, 0), label
    rows = account_of(report, "asks once").rows
    assert [(row.rank, row.read) for row in rows] == [(0, (24, 24)), (1, (24, 24))]
    assert not account_of(report, "endless").whole


def test_account_without_ranks_is_taken_after_drop_last_and_wrappers(tmp_path):
    loaders = {
        "map": DataLoader(range(10), 4, drop_last=True),
        "stream": DataLoader(Dealt(20), 4, drop_last=True),
        "wrapper": LooksAhead(faulty=True),
        "val": DataLoader(range(10), 4),
    }
    report = loaderdoctor.check(loaders, start_methods="fork")
    assert [loader.account and totals(loader.account) for loader in report.loaders] == [
        (8, 8, 0, 2),
        (16, 16, 0, 4),
        (60, 60, 0, 4),
        None,
    ]
    assert "8 of 10" in text.render(report)
    report.save(tmp_path / "report.json")
    assert loaderdoctor.load(tmp_path / "report.json").loaders == report.loaders


def test_sampler_is_counted_for_a_dataset_too_large_to_read():
    class Slow:
        def __len__(self):
            return 50_000

        def __getitem__(self, index):
            return sum(range(100_000))

    report = loaderdoctor.check(DataLoader(Slow(), 100, shuffle=True), start_methods="none")
    assert not report.coverage.complete
    assert totals(report.loaders[0].account) == (50_000, 50_000, 0, 0)


class TwoShards(IterableDataset):
    def __init__(self, when_empty=list):
        self.when_empty = when_empty

    def __iter__(self):
        info = get_worker_info()
        shards = [range(32), range(32, 64)][info.id :: info.num_workers] if info else [range(64)]
        self.when_empty(shards)
        return (number for shard in shards for number in shard)


def needs_a_lock(shards):
    if not shards:
        raise OSError("the database is locked")


@pytest.mark.parametrize(
    ("workers", "when_empty", "expected"),
    [
        (4, list, [("idle-workers", "warning")]),
        (4, lambda shards: shards[0], [("idle-workers", "error")]),
        (4, needs_a_lock, [("sample-fails", "error")]),
        (2, list, []),
    ],
)
def test_workers_without_a_share(workers, when_empty, expected):
    loader = DataLoader(TwoShards(when_empty), 4, num_workers=workers)
    report = loaderdoctor.check(loader, start_methods="fork")
    assert [(finding.rule, finding.severity) for finding in report.findings] == expected
    for finding in report.findings:
        assert finding.rule != "idle-workers" or "num_workers=2" in finding.fix


def test_repair_does_not_deal_one_file_to_several_workers(write_module):
    module = write_module(
        "import torch\n"
        "class Lines(torch.utils.data.IterableDataset):\n"
        "    files = [range(64)]\n"
        "    def __iter__(self):\n"
        "        for file in self.files:\n"
        "            yield from file\n"
    )
    report = loaderdoctor.fix(f"{module.__file__}:Lines", unsafe=True)
    (repair,) = report.repairs
    assert "_all_samples" in repair.diff and report.findings == ()


def test_bench_gives_too_few_shards_as_the_limit(write_module):
    module = write_module(
        "import time, torch\n"
        "class OneShard(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self):\n"
        "        info = torch.utils.data.get_worker_info()\n"
        "        for number in range(0 if info and info.id else 10**6):\n"
        "            time.sleep(0.005)\n"
        "            yield number\n"
    )
    report = loaderdoctor.bench(module.OneShard, workers=[1, 3], budget=4, start_method="fork")
    idle = {
        point.workers: point.windows[0].idle_workers for point in report.points if point.windows
    }
    assert (idle[1], idle[3]) == (0, 2), report
    assert report.recommended.bottleneck == "shards"


SEEDED = """
import random
import numpy as np
import torch

class Words:
    def __init__(self):
        self.words = {words}
        self.generator = {generator}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.words[index], self.generator.random() + random.random()

if __name__ == "__main__":
    print("started", flush=True)
    torch.manual_seed(0)
    for batch in torch.utils.data.DataLoader(Words(), 4, shuffle=True, num_workers=1):
        pass
"""
WORDS = "[f'word {number}' for number in range(16)]"


@pytest.mark.parametrize(
    ("words", "generator", "paths", "starts"),
    [
        (WORDS, "np.random.default_rng()", ["dataset.generator"], 3),
        (WORDS, "random.Random()", [None], 3),
        (f"list(set({WORDS}))", "np.random.default_rng(0)", ["dataset.words"], 3),
        (WORDS, "np.random.default_rng(0)", [], 1),
    ],
)
def test_what_escapes_a_scripts_seed_is_named(words, generator, paths, starts, tmp_path):
    (tmp_path / "train.py").write_text(SEEDED.format(words=words, generator=generator))
    flags = f"--start-method={PLATFORM_START_METHOD}", "--output-format=json"
    done = cli("check", *flags, "--", sys.executable, "train.py", cwd=tmp_path)
    findings = found(json.loads(done.stdout))
    assert [path for rule, path in findings if rule == "seed-escaped"] == paths
    assert done.stderr.count("started\n") == starts


def test_spawned_worker_that_asks_for_its_rank(tmp_path):
    script = """
        import torch
        import torch.distributed as dist
        from fixtures.ranks import SHARDS, AsksForItsRank
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            for batch in torch.utils.data.DataLoader(AsksForItsRank(SHARDS), 4):
                pass
    """
    _, report = check_script(tmp_path, script, "--start-method=forkserver", launcher=torchrun(2))
    assert [finding["message"] for finding in report["findings"]] == [
        "a spawned worker has no process group"
    ]


def test_watch_has_one_table_and_names_the_rank_that_the_other_waits_for(tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "def collate(samples): time.sleep(0.2 * dist.get_rank())\n"
        "for batch in torch.utils.data.DataLoader(range(15), collate_fn=collate):\n"
        "    dist.barrier()\n"
    )
    done = cli("watch", "--", *torchrun(2), "train.py", cwd=tmp_path)
    assert done.stderr.count("on 2 ranks)") == done.stderr.count("rank  batches") == 1
    assert "Rank 1 keeps the others waiting" in done.stderr


class WithALateWorker(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        if worker and worker.id == 0:
            time.sleep(READ_SECONDS + 0.5)
        return iter(range(32))


@needs_fork
def test_worker_that_waits_for_a_late_one_keeps_its_time_to_read():
    """On Windows, one worker may be ready many seconds before the next."""
    report = loaderdoctor.check(WithALateWorker(), start_methods="fork")
    assert "whole epoch, 64 samples" in text.render(report)
