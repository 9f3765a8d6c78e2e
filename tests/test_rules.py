"""Each fixture through real workers. Forkserver stands in for spawn, as it starts sooner."""

import pytest

import loaderdoctor
from tests.support import alarms

EVERY = ("none", "fork", "forkserver")
WORKERS = ("fork", "forkserver")
PICKLED = ("forkserver",)
FAULTY = {
    "global_behind_augmentation": ("state-lost", "fixtures.faulty.SETTINGS", PICKLED),
    "global_in_collate": ("state-lost", "fixtures.faulty.PADDING", PICKLED),
    "Labelled": ("state-lost", "fixtures.faulty.Labelled.labels", PICKLED),
    "Forgetful": ("state-lost", "dataset.table", PICKLED),
    "corrupt_in_subset": ("sample-fails", "dataset[5]", EVERY),
    "EndsEarly": ("sample-fails", "dataset[6]", EVERY),
    "BrokenStream": ("sample-fails", "dataset", EVERY),
    "Exits": ("worker-crash", "dataset[5]", EVERY),
    "init_fails": ("worker-crash", "worker_init_fn", WORKERS),
    "none_label": ("collate-fails", "dataset[6]['label']", EVERY),
    "view_in_batch": ("batch-unpicklable", "batch['names']", WORKERS),
    "RawDescriptor": ("shared-handle", "dataset.fd", ("fork",)),
    "Remote": ("shared-handle", "dataset.connection", WORKERS),
    "Refreshed": ("fork-deadlock", "fixtures.faulty.TABLE_LOCK", ("fork",)),
}
HEALTHY = (
    "Reopened",
    "Locked",
    "Databases",
    "stamped_by_worker",
    "Noisy",
    "shared_counter",
    "sampler_with_lambda",
    "Sharded",
    "Ragged",
    "Batched",
)


@pytest.mark.parametrize("name", FAULTY)
def test_faulty(name):
    rule, path, methods = FAULTY[name]
    report = loaderdoctor.check(
        f"fixtures.faulty:{name}",
        start_methods=[method for method in methods if method != "none"],
        patience=2 if rule == "fork-deadlock" else 30,
    )
    assert [(f.rule, f.path, f.start_methods) for f in report.findings] == [(rule, path, methods)]
    assert ("not a worker problem" in report.findings[0].detail) == (methods == EVERY)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    report = loaderdoctor.check(f"fixtures.healthy:{name}", start_methods=WORKERS)
    assert report.findings == ()
    assert [report.start_methods[method] for method in EVERY] == ["ok"] * 3
    assert report.coverage.complete


def test_tracker_in_args_is_one_finding_that_quotes_the_workers_error():
    report = loaderdoctor.check("fixtures.faulty:tracker_in_args")
    (finding,) = report.findings
    assert (finding.rule, finding.path) == ("unloadable", "dataset.args.run")
    assert "state is not a dictionary" in finding.symptom
    assert finding.source.code == "self.args = args"
    assert list(report.start_methods.values()) == ["ok", "ok", "fail", "fail"]


def test_culprits_on_both_sides_come_in_one_run():
    report = loaderdoctor.check("fixtures.faulty:three_culprits", start_methods="spawn")
    paths = {path for _, path in alarms(report)}
    assert paths == {"dataset.guard", "dataset.generator", "worker_init_fn"}


def test_image_folder_passes_until_a_lambda_is_added():
    assert loaderdoctor.check("fixtures.images:image_folder", start_methods=WORKERS).findings == ()
    report = loaderdoctor.check("fixtures.images:with_lambda", start_methods=PICKLED)
    path = "dataset.transform.transforms[3].transforms[1].lambd"
    assert alarms(report) == {("unpicklable", path)}
    results = {part.path: part.result for part in report.loaders[0].parts}
    assert results["dataset.transform.transforms[1]"] == "ok"
    assert results["dataset.transform.transforms[3]"] == "unpicklable"


def test_crash_comes_with_the_stack_and_full_lists_every_bad_sample():
    spec = "fixtures.faulty:Segfaults(bad=[2, 9])"
    (finding,) = loaderdoctor.check(spec, start_methods="fork", full=True).findings
    assert (finding.path, finding.also_at) == ("dataset[2]", ("dataset[9]",))
    assert "SIGSEGV" in finding.message
    assert [frame.function for frame in finding.stack] == ["__getitem__", "string_at"]


def test_full_lists_every_sample_that_raises():
    bad = list(range(3, 200, 20))
    spec = f"fixtures.faulty:Corrupt(200, bad={bad})"
    (finding,) = loaderdoctor.check(spec, start_methods="fork", full=True).findings
    assert [finding.path, *finding.also_at] == [f"dataset[{index}]" for index in bad]


def test_long_epoch_is_sampled_to_its_end_and_slow_is_not_a_hang():
    spec = "fixtures.faulty:Slow(100_000, seconds=0.05, bad=[99_999])"
    report = loaderdoctor.check(spec, start_methods="fork", patience=2)
    assert alarms(report) == {("sample-fails", "dataset[99999]")}
    assert 0 < report.coverage.samples_read < report.coverage.samples == 100_000
