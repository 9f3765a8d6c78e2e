"""The edits that remedies make, and when they are declined."""

import copy
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from loaderdoctor.model import remedies
from loaderdoctor.model.code import Place
from loaderdoctor.model.harms import Seeding
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.places import place_of
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.rules.shared.snippets import seeding_lines


def text_of(project):
    (data,) = project.patched.values()
    return data.decode()


def names_of(project):
    exec(text_of(project), names := {"__name__": "data"})
    return names


def move(at):
    return remedies.MoveToModule(at("lambda", "<lambda>"))


def handle(at, name="file"):
    return Place(
        f"dataset.{name}",
        "",
        "file",
        "Rows",
        name,
        True,
        at(f"self.{name} ="),
        owner_at=at("class Rows"),
    )


@pytest.mark.parametrize(
    "body",
    [
        "return lambda x: x * scale  # Kept.",
        "factor = scale  # Kept.\n    return (lambda x, power=1: (x\n        * factor) ** power)",
        "def times(x):\n        # Kept.\n        return x * scale\n\n    return times",
    ],
)
def test_moved_function_keeps_its_variables_and_comments(body, edit):
    make = move if "lambda" in body else lambda at: remedies.MoveToModule(at("def times"))
    project = edit(f"def build(scale):\n    {body}\n", make)
    function = names_of(project)["build"](3)
    assert (
        function(2) == 6 and "<" not in function.func.__qualname__ and "# Kept." in text_of(project)
    )


def test_moved_function_is_unsafe_and_says_why(propose):
    assert "another name" in propose("step = lambda x: x + 1", move).changes
    assert "deep copy" in propose("def build(by):\n    return lambda x: x + by", move).changes


def test_moved_class_is_unsafe_and_keeps_its_local_name(propose):
    source = "def build():\n    class Rows:\n        cache = {}\n    return Rows()\n"
    proposal = propose(source, lambda at: remedies.MoveToModule(at("class")))
    assert "share one class" in proposal.changes
    assert type(names_of(proposal.project)["build"]()).__qualname__ == "_Rows"


def test_moved_function_takes_no_name_that_another_file_has(edit, tmp_path):
    (tmp_path / "other.py").write_text("import data\ndata._times = 2")
    source = "def build():\n    def times(x):\n        return x\n    return times\n"
    names = names_of(edit(source, lambda at: remedies.MoveToModule(at("def times"))))
    assert names["build"]() is names["_times_2"] and "times" not in names


@pytest.mark.parametrize(
    "body",
    [
        "return lambda x: x * SCALE\nSCALE = 1\nSCALE = 2",
        "return lambda x: x.__hidden",
        "step = lambda x: x * scale\n    scale = 2",
        "steps = [lambda x: x * one for one in range(scale)]",
        "for one in range(scale):\n        step = lambda x: x * one",
        "step = lambda x, by=scale: x * by",
    ],
)
def test_function_that_would_mean_something_else_is_not_moved(body, edit):
    with pytest.raises(NoRepair):
        edit(f"def build(scale):\n    {body}\n", move)


ROWS = """
class Rows:
    def __init__(self, path):
        {init}

    def __getitem__(self, index):
        return {read}
{more}
"""


def rows(init="self.file = open(path)", read="self.file.read()", more=""):
    return ROWS.format(init=init.replace("; ", "\n        "), read=read, more=more)


STREAM = """
class Rows:
    def __iter__(self):
        {before}
        for name in "abcd":
            {inside}
"""


@pytest.mark.parametrize(
    ("before", "inside", "by_loop"),
    [("pass", "yield name", True), ("seen = ''", "seen += name\n            yield seen", False)],
)
def test_loop_is_shared_out_only_if_its_passes_are_independent(before, inside, by_loop, edit):
    project = edit(
        STREAM.format(before=before, inside=inside),
        lambda at: remedies.ShardStream(at("def __iter__")),
    )
    names = names_of(project)
    whole = list(names["Rows"]())
    names["get_worker_info"] = lambda: SimpleNamespace(id=1, num_workers=2)
    assert list(names["Rows"]()) == whole[1::2] and len(whole) == 4
    assert ("_all_samples" not in text_of(project)) == by_loop


def test_stream_that_shuffles_is_not_shared_out(edit):
    with pytest.raises(NoRepair, match="shuffle"):
        edit(
            STREAM.format(before="shuffle(self.names)", inside="yield name"),
            lambda at: remedies.ShardStream(at("def __iter__")),
        )


def test_stored_sample_is_copied_before_it_changes(edit):
    source = rows(
        "self.rows = [[1]]",
        "double(self.rows[index])",
        "def double(row):\n    row[0] *= 2\n    return row",
    )
    dataset = names_of(edit(source, lambda at: remedies.CopyBeforeChange(handle(at, "rows"))))[
        "Rows"
    ](None)
    assert dataset[0] == dataset[0] == [2]


def test_reused_buffer_is_copied(edit):
    source = rows("self.buffer = [0]", "self.buffer, index")
    project = edit(source, lambda at: remedies.ReturnCopy(at("def __getitem__"), "[0]"))
    dataset = names_of(project)["Rows"](None)
    assert dataset[3] == ([0], 3) and dataset[3][0] is not dataset.buffer


def test_view_is_cloned(edit):
    source = rows("self.clip = path", "self.clip[index : index + 2], 0")
    project = edit(source, lambda at: remedies.CloneView(at("def __getitem__")))
    view, _ = names_of(project)["Rows"](torch.arange(100, dtype=torch.uint8))[5]
    assert view.tolist() == [5, 6] and view.untyped_storage().nbytes() == 2


def test_dropped_attribute_is_made_again_unless_that_opens_a_file(edit):
    more = "    def __getstate__(self):\n        return {'path': self.path}"

    def rebuilt(line):
        source = rows(f"self.path = path; self.table = {line}", more=more)
        return edit(source, lambda at: remedies.RebuildInWorker(handle(at, "table")))

    assert copy.copy(names_of(rebuilt("list(path)"))["Rows"]("ab")).table == ["a", "b"]
    with pytest.raises(NoRepair, match="may not give the same"):
        rebuilt("open(path, MODE)")


def test_class_attribute_is_sent_by_a_stream_too(edit):
    source = "import collections.abc\nclass Rows(collections.abc.Iterable):\n    size = 1\n"
    source += "    def __iter__(self):\n        yield self.size\n"
    exec(source, names := {"__name__": "__main__"})
    hooks = place_of(Link(1, ".size", Link(names["Rows"](), "dataset"))).inherited_hooks

    def send(at):
        place = Place("Rows.size", "int", "object", "Rows", "size", owner_at=at("class Rows"))
        return remedies.SendClassAttribute(replace(place, inherited_hooks=hooks))

    assert names_of(edit(source, send))["Rows"]().__getstate__() == {"size": 1}


def test_setstate_undoes_getstate(edit):
    more = "    def __getstate__(self):\n        return [self.low, self.high]"
    source = rows("self.low, self.high = path", more=more)
    project = edit(source, lambda at: remedies.AddSetstate(at("class Rows")))
    assert vars(copy.copy(names_of(project)["Rows"]((1, 2)))) == {"low": 1, "high": 2}


def test_guarded_getattr_still_forwards_every_other_name(edit):
    more = "    def __getattr__(self, name):\n        return getattr(self.inner, name)"
    source = rows("self.inner = path", more=more)
    project = edit(source, lambda at: remedies.GuardGetattr(at("class Rows")))
    wrapper = copy.copy(names_of(project)["Rows"](SimpleNamespace(__getitems__=1, units="eV")))
    assert (wrapper.__getitems__, wrapper.units) == (1, "eV")


SCRIPT = """
SCALE = 1
def read():
    return SCALE
print(read())
{later}
"""


def test_main_guard_leaves_out_what_workers_read(edit, capsys):
    def guard(at):
        return remedies.GuardMain(at("print"))

    assert names_of(edit(SCRIPT.format(later=""), guard))["read"]() == 1
    assert capsys.readouterr().out == ""
    with pytest.raises(NoRepair, match="sets `SCALE`"):
        edit(SCRIPT.format(later="SCALE = 2"), guard)


def test_set_epoch_is_called_in_each_epoch(edit):
    source = """
        def train(make):
            loader = make()
            for epoch in range(3):
                print(loader)
    """
    project, epochs = edit(source, lambda at: remedies.CallSetEpoch(at("loader ="))), []
    sampler = SimpleNamespace(set_epoch=epochs.append)
    names_of(project)["train"](lambda: SimpleNamespace(sampler=sampler))
    assert epochs == [0, 1, 2]


def test_seeds_of_an_init_function_follow_the_worker(edit):
    source = "import random\ndef seed(worker):\n    random.seed(worker)\n"
    names = names_of(edit(source, lambda at: remedies.VaryWorkerSeeds(at("def seed"))))
    names["get_worker_info"] = lambda: SimpleNamespace(seed=40)
    names["seed"](2)
    assert random.random() == random.Random(42).random()


def test_generator_of_a_class_is_seeded_in_workers_alone(edit):
    def seed(at):
        seeding = Seeding(handle(at, "rng"), "{it}.seed({seed})", None)
        return remedies.SeedInWorkers((seeding,), None, at("def __getitem__"))

    names = names_of(
        edit("import random" + rows("self.rng = random.Random(0)", "self.rng.random()"), seed)
    )
    assert names["Rows"](None)[0] == random.Random(0).random()
    names["get_worker_info"] = lambda: SimpleNamespace(seed=40)
    assert names["Rows"](None)[0] != random.Random(0).random()


def test_transform_is_seeded_wherever_it_stands_in_its_list():
    class Jitter:
        rng = random.Random(0)

    seeding = Seeding(
        Place("dataset.steps[3].rng", "Random"), "{it}.seed({seed})", None, ("Jitter",)
    )
    info = SimpleNamespace(seed=40, num_workers=2, dataset=SimpleNamespace(steps=[abs, Jitter()]))
    lines = seeding_lines([seeding], ["info.dataset.steps[3].rng"])
    exec("\n".join(lines), {"get_worker_info": lambda: info})
    assert Jitter.rng.random() == random.Random(42).random()
