"""Faults that raise nothing, and healthy loaders that look like them."""

import subprocess
import sys

import pytest

import loaderdoctor
from fixtures import decoys, silent
from fixtures.basic import Numbers
from tests.support import COMMAND, ROOT, alarms, environment

FAULTY = {
    silent.rare_transform: ("duplicate-rng", "dataset.transform.rng"),
    silent.generator_on_a_collators_class: ("duplicate-rng", "fixtures.silent.Masker.rng"),
    silent.RaggedNoise: ("duplicate-rng", "dataset.rng"),
    silent.NativeRandom: ("duplicate-rng", None),
    silent.NoisyStream: ("duplicate-rng", "dataset.rng"),
    silent.SeededInIter: ("duplicate-rng", "dataset"),
    silent.endless_images: ("duplicate-samples", "dataset"),
    silent.LabelledUnsharded: ("duplicate-samples", "dataset"),
    silent.FromIterator: ("duplicate-samples", "dataset.rows"),
    silent.NormalizedInPlace: ("aliased-buffer", "dataset.images"),
    silent.OneDict: ("aliased-buffer", "dataset.record"),
    silent.collate_into_one_tensor: ("aliased-buffer", "collate_fn.out"),
    silent.GrowingVocabulary: ("mutation-lost", "dataset.ids"),
    silent.ClassCounts: ("mutation-lost", "dataset.seen"),
    silent.CachedFunction: ("mutation-lost", "fixtures.silent.slow_features"),
    silent.NativeLeak: ("memory-leak", None),
}
HEALTHY = (
    decoys.AlwaysApplied,
    decoys.SeededByScene,
    decoys.jumped_generators,
    decoys.set_epoch_behind_a_subset,
    decoys.ShuffleBuffer,
    decoys.SamplesThenShares,
    decoys.RepeatedRows,
    decoys.Packed,
    decoys.Synthetic,
    decoys.EndlessWithSteps,
    decoys.stream_that_drops_last,
    decoys.RecentlyUsed,
    decoys.Scratch,
    decoys.SharedCounts,
    decoys.CyclicGarbage,
    decoys.two_sizes,
    decoys.rows_of_one_tensor,
    decoys.ShardHandles,
)


def name_of(make):
    return make.__name__


@pytest.mark.parametrize("make", FAULTY, ids=name_of)
def test_faulty(make):
    assert alarms(loaderdoctor.check(make, start_methods="fork")) == {FAULTY[make]}


@pytest.mark.parametrize("make", HEALTHY, ids=name_of)
def test_healthy(make):
    report = loaderdoctor.check(make, start_methods="fork")
    assert report.findings == ()
    assert "raised" not in " ".join(report.not_checked)


def test_evidence_is_given_in_numbers():
    (finding,) = loaderdoctor.check(silent.rare_transform, start_methods="fork").findings
    assert finding.detail == "Workers 0 and 1 drew the same values for 16 of 16 samples."


class Opaque(Numbers):
    def __getitem__(self, index):
        return {"handle": object()}


def test_what_cannot_be_compared_or_finished_is_said():
    report = loaderdoctor.check(Opaque, collate_fn=len, start_methods="fork")
    assert report.findings == () and "sample['handle']" in " ".join(report.not_checked)


def test_batches_of_more_tensors_than_the_descriptor_limit(tmp_path):
    (tmp_path / "many.py").write_text(
        "import torch\n"
        "def apart(rows): return [torch.ones(1) for row in rows]\n"
        "loader = torch.utils.data.DataLoader(range(3000), batch_size=300, collate_fn=apart)"
    )
    limited = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *COMMAND]
    arguments = ["check", f"{tmp_path}/many.py:loader", "--start-method=fork", "--patience=10"]
    done = subprocess.run([*limited, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert "error[too-many-fds]" in done.stdout and "\n1 error" in done.stdout, (
        done.stdout + done.stderr
    )


LEAKS_INTO_A_FREED_HEAP = """
import loaderdoctor
from fixtures.silent import NativeLeak
blocks = [bytearray(b"1") * 50_000 for _ in range(6000)]
blocks = blocks[::100]  # These keep the allocator from giving the others back.
print(loaderdoctor.check(NativeLeak(), start_methods="fork"))
"""


def test_leak_shows_in_a_fork_of_a_process_that_has_freed_much_memory():
    script = [sys.executable, "-c", LEAKS_INTO_A_FREED_HEAP]
    assert "memory-leak" in subprocess.check_output(script, env=environment(), text=True)
