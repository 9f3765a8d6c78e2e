"""The CUDA path: python -m tools.gpu runs these, and then the GPU benchmark."""

import pytest
import torch
from torch.utils.data import DataLoader

import loaderdoctor
from tests.support import check_script
from tests.test_bench import nested_batch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU"),
]


def collate_nested(samples):
    return nested_batch()


def nested():
    return DataLoader(range(100_000), batch_size=4, collate_fn=collate_nested)


def step_on_device(batch):
    assert batch["pair"].left.is_cuda


def greedy_step(batch):
    torch.empty(1 << 45, device=batch.device)


def test_batches_reach_the_step_on_the_device():
    report = loaderdoctor.bench(
        f"{__name__}:nested", step=f"{__name__}:step_on_device", workers=[0, 2], budget=8
    )
    assert report.ok and not report.benchmark.simulated
    assert report.benchmark.unmoved == ("batch['opaque'].hidden",)
    window = report.points[1].windows[0]
    assert window.copy_seconds > 0 and window.device_memory_bytes > 0
    variants = [point for point in report.benchmark.variants if not point.threads_limited]
    assert [point.pin_memory for point in variants if point.workers] == [False]


def test_step_ms_runs_work_on_the_device():
    report = loaderdoctor.bench("fixtures.workloads:steady", step_ms=50, workers=4, budget=8)
    assert report.points[0].windows[0].step_seconds > 0


def test_running_out_of_device_memory_names_the_batch():
    report = loaderdoctor.bench("fixtures.workloads:steady", step=f"{__name__}:greedy_step")
    assert "batch 1 (batch (8, 32))" in report.benchmark.problem
    assert "out of memory" in report.benchmark.problem


def collate_on_gpu(samples):
    return {"pixels": torch.ones(2, device="cuda")}


def pinned_gpu_batches():
    return DataLoader(range(16), 4, collate_fn=collate_on_gpu, pin_memory=True)


def test_gpu_batch_that_would_be_pinned_is_found():
    report = loaderdoctor.check(f"{__name__}:pinned_gpu_batches", start_methods="none")
    assert [finding.path for finding in report.findings] == ["batch['pixels']"]


LOOP = """
import torch
model = torch.nn.Linear(4096, 4096).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
inputs = torch.ones(16384, 4096, device="cuda")
for batch in torch.utils.data.DataLoader(range(9999)):
    loss = model(inputs).mean()
    loss.backward()
    {wait}
"""


@pytest.mark.parametrize("wait", ["loss.item()", ""])
def test_own_step_tells_whether_the_loop_runs_ahead(wait, tmp_path):
    flags = "--own-step", "--workers=0", "--budget=2"
    _, report = check_script(tmp_path, LOOP.format(wait=wait), *flags, command="bench")
    step = report["own_step"]
    runs_ahead = step["ahead_milliseconds"] > step["milliseconds"] / 2
    assert step["on_gpu"] and runs_ahead is (wait == "")


REPLAYING_LOOP = """
import torch
model = torch.nn.Linear(4096, 4096).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
inputs = torch.ones(16384, 4096, device="cuda")

def step():
    optimizer.zero_grad()
    model(inputs).mean().backward()
    optimizer.step()

with torch.cuda.stream(torch.cuda.Stream()):
    step()
torch.cuda.synchronize()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    step()
for batch in torch.utils.data.DataLoader(range(9999)):
    graph.replay()
"""


def test_own_step_times_a_loop_that_replays_a_graph(tmp_path):
    flags = "--own-step", "--workers=0", "--budget=2"
    _, report = check_script(tmp_path, REPLAYING_LOOP, *flags, command="bench")
    assert report["own_step"]["on_gpu"] and report["own_step"]["has_backward_pass"]
