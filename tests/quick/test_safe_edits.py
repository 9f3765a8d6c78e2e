"""A safe edit leaves the main process as it was, and gives a worker the object as it is by then."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from loaderdoctor.repairing.edits.helpers import add_helpers
from loaderdoctor.repairing.source import NoRepair, SourceFile
from loaderdoctor.repairing.syntax import module_level_names
from tests.quick.repaired_programs import REPLACED_ON_THE_WAY, data, opening, reducer, use
from tests.support import ROOT


def test_native_object_arrives_with_its_later_settings(propose):
    source = data("cv2.createCLAHE(1.0)", "self.thing.getClipLimit()", "import cv2")
    script = """
        (rows := Rows()).thing.setClipLimit(8.0)
        assert in_worker(rows) == 8.0 and copy.copy(rows).thing is rows.thing
    """
    use(propose(source, reducer("clahe")), script)


def test_hdf5_file_is_sent_only_if_it_is_read_only_and_still_there(propose):
    read = "self.thing.filename if index else int(self.thing['x'][()])"
    source = data("path", read, "import h5py")
    script = """
        os.mkdir("run")
        for name, value in (("a.h5", 1), ("run/a.h5", 2)):
            with h5py.File(name, "w") as file:
                file["x"] = file["group/x"] = value
                assert in_worker(Rows(file)) == "not sent"
        file = h5py.File("a.h5")
        assert in_worker(Rows(file)) == in_worker(Rows(file["group"])) == 1
        assert in_worker(Rows(file), 1) == "a.h5"
        with h5py.File("index.h5", "w") as index:
            index["other"], index["group"] = h5py.ExternalLink("a.h5", "/"), h5py.SoftLink("/other")
        assert in_worker(Rows(h5py.File("index.h5")["group"])) in (1, "not sent")
        with h5py.File("joined.h5", "w") as joined:
            (layout := h5py.VirtualLayout((), int))[()] = h5py.VirtualSource("a.h5", "x", ())
            joined.create_virtual_dataset("x", layout)
        assert in_worker(Rows({"x": h5py.File("joined.h5")["x"]})) == "not sent"
        os.chdir("run")
        assert in_worker(Rows(file)) == "not sent"
    """
    use(propose(source, reducer("hdf5")), script)


def test_view_still_follows_its_dict_in_a_worker(propose):
    source = data("path, path.keys()", "self.thing[0].setdefault(index) or list(self.thing[1])")
    use(propose(source, reducer("dict_view")), "assert in_worker(Rows({1: 2}), 5) == [1, 5]")


def test_view_is_not_sent_if_its_dict_would_change_on_the_way(propose):
    script = """
        import collections, torch
        class Counts(collections.Counter): pass
        assert in_worker(Rows(Counts("aab").items())) == "not sent"
        assert in_worker(Rows(collections.Counter("aab").items())) == [("a", 2), ("b", 1)]
        bank = {"a": [weights := torch.ones(2)]}
        assert in_worker(Rows(bank.keys())) == "not sent" and not weights.is_shared()
    """
    use(propose(data("path", "list(self.thing)"), reducer("dict_view")), script)


def test_module_of_the_project_is_not_sent(propose):
    script = """
        import data, json
        assert (in_worker(Rows(json)), in_worker(Rows(data))) == ("json", "not sent")
    """
    proposal = propose(data("path", "self.thing.__name__"), reducer("module"))
    use(proposal, script, is_safe=False)


def test_sending_a_generator_loads_no_lazy_module(propose):
    script = """
        import importlib.util, sys
        open("viewer.py", "w").write("import a_package_that_is_missing")
        spec = importlib.util.spec_from_file_location("viewer", "viewer.py")
        sys.modules["viewer"] = importlib.util.module_from_spec(spec)
        importlib.util.LazyLoader(spec.loader).exec_module(sys.modules["viewer"])
        assert in_worker(Rows(), 3) == 3
        del sys.modules["viewer"]
    """
    use(propose(data("torch.Generator()", "index", "import torch"), reducer("generator")), script)


def test_generator_arrives_in_its_present_state(propose):
    source = data("torch.Generator()", "torch.rand(1, generator=self.thing).item()", "import torch")
    script = "(rows := Rows())[0]\nassert in_worker(rows) == rows[0]"
    use(propose(source, reducer("generator")), script)


@pytest.mark.parametrize("imports", ["", "from .h5py import open_table"])
def test_reducer_adds_no_library_to_a_file(imports, propose):
    with pytest.raises(NoRepair, match="has no plain import of h5py"):
        propose(data("path", "index", imports), reducer("hdf5"))


@pytest.mark.parametrize(
    ("helper", "library", "mock"), [("hdf5", "h5py", ""), ("clahe", "cv2", "CLAHE = []")]
)
def test_repaired_file_can_be_imported_with_a_mocked_library(helper, library, mock, propose):
    proposal = propose(data("path", "index", f"import {library}"), reducer(helper))
    Path(f"{library}.py").write_text(mock)
    use(proposal, "assert Rows()[3] == 3")


@pytest.mark.parametrize(
    "imports", ["from tools import *\n_os.list()", "_operator = 1", "def type(): pass"]
)
def test_helper_is_not_added_where_its_names_mean_something_else(imports, propose):
    with pytest.raises(NoRepair, match="for something else"):
        propose(data("path", "index", f"import h5py\n{imports}"), reducer("hdf5"))


@pytest.mark.parametrize("helper", ["sqlite", "memmap", "lmdb", "module"])
def test_reducer_that_cannot_see_all_of_the_state_is_unsafe(helper, propose):
    assert propose(data("path", "index", "import lmdb, numpy"), reducer(helper)).changes


def test_open_file_keeps_its_place_in_each_worker(propose):
    read = "self.thing.seek(index) * '' + self.thing.read(2) if index else self.thing.read(2)"
    script = """
        open("a.txt", "w").write("abcdef" + "z" * 20_000)
        (rows := Rows("a.txt"))[0]
        assert type(rows.thing) is type(open("a.txt")) and copy.copy(rows).thing is rows.thing
        os.mkdir("run"), os.chdir("run")
        assert in_worker(rows, 15_000, "fork") == "zz"
        assert os.lseek(rows.thing.fileno(), 0, os.SEEK_CUR) < 10_000
        assert in_worker(rows, 0, "fork") == in_worker(rows) == rows[0] == "cd"
        rows.thing = open("../a.txt", "r+")
        assert in_worker(rows) == "not sent"
    """
    proposal = propose(data("open(path)", read), opening("open_file", "TextIOWrapper"))
    use(proposal, script, is_safe=False)


def test_archive_arrives_with_the_members_that_were_left_in_it(propose):
    script = """
        numpy.savez("a.npz", meta=0, x=1)
        (rows := Rows("a.npz")).thing.files.remove("meta")
        assert in_worker(rows) == "x"
    """
    source = data("numpy.load(path)", "self.thing.files[index]", "import numpy")
    use(propose(source, opening("open_file", "NpzFile")), script, is_safe=False)


def test_other_picklers_and_registered_reducers_are_left_alone(propose):
    script = """
        import copyreg, threading
        from multiprocessing.reduction import ForkingPickler
        try:
            ForkingPickler.dumps({}.keys())
        except TypeError:
            copyreg.pickle(type({}.keys()), lambda view: (list, (sorted(view),)))
        assert in_worker(Rows({2: 0, 1: 0}.keys())) == [1, 2]
    """
    use(propose(data("path", "self.thing"), reducer("dict_view")), script)


@pytest.mark.parametrize(
    ("held", "made"),
    [("RNG", "RNG = torch.Generator()"), ("Rng.one", "class Rng: one = torch.Generator()")],
)
def test_generator_that_a_module_or_class_holds_too_is_not_sent(held, made, propose):
    proposal = propose(data(held, "index", f"import torch\n{made}"), reducer("generator"))
    proposal.project.write()
    script = f"from data import *; import data; print(data._reduce_generator({held}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None\n"


def test_second_helper_follows_the_first(propose):
    propose(data("path", "len(self.thing[0])", "import cv2"), reducer("dict_view")).project.write()
    script = "assert in_worker(Rows(({1: 2}.keys(), cv2.createCLAHE()))) == 1"
    use(propose(Path("data.py").read_text(), reducer("clahe")), script)


def test_archive_arrives_at_its_present_member(propose):
    script = """
        with tarfile.open("a.tar", "w") as archive:
            archive.add("data.py"), archive.add("use.py")
        (rows := Rows("a.tar"))[0]
        assert in_worker(rows) == rows[0] == "use.py"
    """
    source = data("tarfile.open(path)", "self.thing.next().name", "import tarfile")
    use(propose(source, opening("open_file", "TarFile")), script, is_safe=False)


@pytest.mark.parametrize("file", sorted((ROOT / "loaderdoctor/rules/shared/helpers").iterdir()))
def test_helper_passes_no_name_on_through_a_star(file):
    assert all(name.startswith("_") for name in module_level_names(ast.parse(file.read_text())))


def test_hdf5_file_that_is_replaced_as_a_worker_starts_ends_it(propose):
    script = """
        h5py.File("first.h5", "w").close(), h5py.File("next.h5", "w").close()
    """
    proposal = propose(data("h5py.File(path)", "0", "import h5py"), reducer("hdf5"))
    use(proposal, script + REPLACED_ON_THE_WAY.format(suffix="h5"), error="was replaced")


def test_helper_does_not_take_the_name_of_a_packages_module(tmp_path):
    (tmp_path / "_io.py").touch()
    with pytest.raises(NoRepair, match="uses the name _io"):
        add_helpers(SourceFile(tmp_path / "__init__.py", b"import os\n"), "not_sent")
