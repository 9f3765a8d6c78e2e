"""A repair is safe only while the dataset gets nothing but scalars after it was made."""

import pytest

from tests.quick.sample_programs import in_training

SETTER = "def set_level(self, level): self.level = level"
DROP = (
    "def drop(self, easy):\n        for group in self.level.values(): group.difference_update(easy)"
)


@pytest.mark.parametrize(
    ("changed", "method", "line"),
    [
        ("rows.level", "", "rows.level = Labeller(model)"),
        ("rows.level", "", "rows.level = losses > 0.5"),
        ("options.level", "", "if fine: options.level = load()\n    Rows(options)"),
        ("rows.level", "", "for rows.level in masks: pass"),
        ("self.level", SETTER, "rows.set_level(model.weight.detach())"),
        ("self.level", SETTER, "for mask in masks: rows.set_level(mask)"),
        ("self.level", SETTER, "scheduler.bind(rows.set_level)"),
        ("rows.level", "", "rows.level[index] = 0.5"),
        ("rows.level", "", "rows.level.temperature = 2"),
        ("rows.level", "", "rows.level.update(losses)"),
        ("levels", "", "levels = rows.level; levels[0] = 1"),
        ("group", DROP, "rows.drop(easy)"),
    ],
)
def test_object_that_training_gives_the_dataset(changed, method, line, warning_for):
    warning = warning_for(read="self.level", method=method, bottom=in_training(line))
    assert f"Your code changes {changed} as it runs" in warning


@pytest.mark.parametrize(
    ("method", "line"),
    [
        ("", "rows.level = trainer.current_epoch >= 5"),
        ("", "size = 64 if epoch else 32; rows.level = min(size * 2, 96)"),
        ("", "rows.level = loss.item()"),
        (SETTER, "for stage in range(3): rows.set_level(stage / 2)"),
        ("", "rows.history = [model]"),
        ("", "options.level = load(); Rows(options)"),
        ("def __init__(self): self.build()\n    def build(self): self.level = load()", "pass"),
    ],
)
def test_scalar_or_unread_attribute_is_safe(method, line, warning_for):
    assert warning_for(read="self.level", method=method, bottom=in_training(line)) == ""


@pytest.mark.parametrize(
    ("is_late", "code"),
    [
        (True, in_training("for batch in loader: pass\n    Rows('validation')")),
        (True, in_training("for epoch in range(2): score()") + "\ndef score(): Rows('test')"),
        (False, in_training("Rows('validation')\n    for batch in loader: pass")),
    ],
)
def test_dataset_that_is_made_once_training_has_begun(is_late, code, warning_for):
    assert ("makes another Rows" in warning_for(bottom=code)) == is_late
