"""Faults that strike on a GPU, found on a machine that need not have one."""

import pytest
import torch
from torch.utils.data import DataLoader

import loaderdoctor
from loaderdoctor.checking.planning.live_limits import within_live_limits
from loaderdoctor.model import evidence
from loaderdoctor.model.code import Error
from loaderdoctor.model.runs import Run
from loaderdoctor.targets.target import open_target
from tests.quick.test_advice import loader
from tests.support import alarms


class OnTheGpu:
    def __init__(self, falls_back=False):
        self.falls_back = falls_back

    def __len__(self):
        return 16

    def __getitem__(self, index):
        try:
            return torch.ones(2).cuda().cpu()
        except (RuntimeError, AssertionError):
            if not self.falls_back:
                raise
            return torch.ones(2)


def test_worker_that_starts_cuda_is_the_only_finding():
    report = loaderdoctor.check(f"{__name__}:OnTheGpu", start_methods=["none", "fork"])
    assert [(finding.rule, finding.start_methods) for finding in report.findings] == [
        ("cuda-before-fork", ("fork",))
    ]


def test_worker_that_falls_back_to_the_cpu_is_no_finding():
    assert not alarms(loaderdoctor.check(f"{__name__}:OnTheGpu(True)", start_methods="fork"))


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor


def in_containers(samples):
    return {"pair": (torch.ones(1), torch.ones(1, device="meta"))}


def in_an_object(samples):
    return Opaque(torch.ones(1, device="meta"))


@pytest.mark.parametrize(
    ("collate", "pin_memory", "paths"),
    [
        (in_containers, True, ["batch['pair'][1]"]),
        (in_containers, False, []),
        (in_an_object, True, []),
    ],
)
def test_device_tensor_is_reported_only_if_it_would_be_pinned(collate, pin_memory, paths):
    target = DataLoader(range(16), 4, collate_fn=collate, pin_memory=pin_memory)
    report = loaderdoctor.check(target, start_methods="none")
    assert [finding.path for finding in report.findings] == paths
    assert any(gap.startswith("pinning") for gap in report.not_checked) is pin_memory


def test_cuda_batch_that_a_fork_of_the_caller_cannot_take_is_no_finding():
    error = Error("RuntimeError", "Cannot re-initialize CUDA in forked subprocess.", ())
    events = evidence.Launched(2, in_fork=True), evidence.ReceiveFailed(error, True)
    with open_target(DataLoader(range(4)), None, None) as target:
        (run,) = within_live_limits([Run("spawn", loader(), events)], target)
    assert run.skipped
