"""A repair is unsafe where a write could show that spawn has moved a tensor to shared memory."""

import pytest

from loaderdoctor.model.code import Place
from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.runs import Run
from tests.quick.sample_programs import in_training


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        ("self.erase may overwrite", {"read": "self.erase(self.images[index])"}),
        ("step may overwrite", {"read": "[step(self.images[index]) for step in self.steps]"}),
        ("", {"read": "self.crop(self.images[0])", "method": "def crop(self, x): return x[:2]"}),
        ("may overwrite", {"read": "self.padded.zero_() + index"}),
        ("NumPy array", {"method": "def f(self, x): self.x = torch.from_numpy(x).view(-1)"}),
        ("NumPy array", {"bottom": in_training("truth = rows.labels.numpy()")}),
        (
            "middle of an epoch",
            {"read": "self.labels[0]", "bottom": in_training("rows.labels += 1")},
        ),
        (
            "middle of an epoch",
            {
                "top": "def smooth(targets): targets[:] = 0",
                "read": "self.labels[0]",
                "bottom": in_training("smooth(rows.labels)"),
            },
        ),
        (
            "a write to it",
            {"bottom": in_training("labels = zeros(4); Rows(labels); labels[:] = 1")},
        ),
        (
            "default collate_fn",
            {"bottom": in_training("for box in Loader(rows, collate_fn=f): box /= 2")},
        ),
        ("", {"bottom": in_training("for box in Loader(rows): box /= 2")}),
        (
            "a write to it",
            {
                "top": "def average(old): old *= 0.9",
                "read": "self.stats['mean']",
                "bottom": in_training("average(rows.stats['mean'])"),
            },
        ),
        ("", {"read": "self.labels[index]"}),
    ],
)
def test_tensor_that_spawn_would_move_to_shared_memory(expected, code, warning_for):
    trip = RoundTrip((), (), 0, tensor=Place("dataset.labels", "Tensor"))
    warning = warning_for(**code, runs=[Run("spawn", None, (trip,))])
    assert expected in warning and bool(warning) == bool(expected)
