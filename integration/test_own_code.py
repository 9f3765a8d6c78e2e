"""Real loader classes through their own __iter__, a second epoch, and a resume."""

import pytest

import loaderdoctor

METHODS = ("none", "fork", "forkserver")
HEALTHY = (
    *("timm_multi_epochs", "timm_prefetch", "accelerate_shard", "accelerate_shard(stateful=True)"),
    *("stateful", "stateful(shuffle=True)", "stateful(shuffle=True, persistent_workers=True)"),
    *("hugging_face_stream", "web_loader"),
    *("pyg_loader", "pyg_prefetch", "pyg_random_nodes"),
    *("monai_loader('DataLoader')", "monai_loader('ThreadDataLoader')"),
)
FOUND = {
    "timm_multi_epochs(stale=True)": ("stale-workers", "error", "stay alive"),
    "accelerate_shard(stale=True)": ("stale-workers", "error", "stay alive"),
    "hugging_face_stream(shuffled=True, shards=1)": (
        "resume-differs",
        "error",
        "shuffle buffer",
    ),
    "hugging_face_in_a_stock_loader": ("resume-differs", "note", "main process's copy"),
    "webdataset_in_a_stateful_loader": ("resume-differs", "error", "One resume works"),
    "timm_with_broken_images": ("errors-swallowed", "warning", "FileNotFoundError"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_loader_is_run_as_written_and_is_quiet(name):
    report = loaderdoctor.check(f"integration.own_code:{name}", start_methods=METHODS)
    assert (report.findings, report.loaders[0].as_written) == ((), METHODS), report
    assert not [gap for gap in report.not_checked if "resum" in gap or "set_epoch" in gap], report


@pytest.mark.parametrize("name", FOUND)
def test_fault_is_found(name):
    """A stream of one shard also leaves a worker idle, which is beside the point here."""
    target = f"integration.own_code:{name}"
    report = loaderdoctor.check(target, start_methods="fork", ignore="idle-workers")
    rule, severity, words = FOUND[name]
    found = {(finding.rule, finding.severity) for finding in report.findings}
    assert found == {(rule, severity)}, report
    assert any(words in finding.detail for finding in report.findings), report
