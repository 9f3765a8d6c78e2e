"""A safe edit leaves the main process as it was, and gives a worker the object as it is by then.

Each script runs in a Python of its own, since a helper registers itself with multiprocessing.
"""

import ast
import dataclasses
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from loaderdoctor.model import remedies
from loaderdoctor.model.code import Place
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.repairing.syntax import module_level_names
from tests.support import ROOT

DATA = """
{imports}

class Base:
    thing = None
    {in_base}

class Rows(Base):
    def __init__(self, path=None):
        self.thing = {make}

    def __getitem__(self, index):
        return {read}
"""
USE = """
import copy, multiprocessing, os, pickle
from data import *

def send(rows, index, connection):
    try:
        connection.send(rows[index])
    except Exception as error:
        connection.send(str(error))

def in_worker(rows, index=0, method="spawn"):
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context(method).Process(target=send, args=(rows, index, theirs))
    try:
        worker.start()
    except TypeError:
        return "not sent"
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "ended"

if __name__ == "__main__":
"""


def data(make, read, imports="", in_base=""):
    return DATA.format(imports=imports, make=make, read=read, in_base=in_base)


def thing(at, class_name, member=""):
    return Place(
        f"dataset.thing{member}",
        class_name,
        owner="Rows",
        attribute="thing",
        directly_held=not member,
        source=at("self.thing = "),
        class_name=class_name,
        owner_at=at("class Rows"),
    )


def use(proposal, script, is_safe=True, error=""):
    assert (proposal.changes == "") is is_safe
    proposal.project.write()
    Path("use.py").write_text(USE + textwrap.indent(textwrap.dedent(script), "    "))
    done = subprocess.run([sys.executable, "use.py"], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert error in done.stderr if error else not done.stderr, done.stderr


def reducer(helper):
    return lambda at: remedies.RegisterReducer(thing(at, ""), helper)


def opening(helper, class_name):
    return lambda at: remedies.OpenForWorkers(thing(at, class_name), helper)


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


def test_helper_with_a_long_docstring_gets_the_line_ends_of_the_file(propose):
    source = data("path", "index").replace("\n", "\r\n")
    proposal = propose(source, lambda at: remedies.NewLockInWorker(thing(at, "lock")))
    (patched,) = proposal.project.patched.values()
    assert patched.count(b"\n") == patched.count(b"\r\n") > source.count("\n")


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


@pytest.mark.parametrize(
    ("more", "change"),
    [
        ("def is_video(it: cv2.VideoCapture): return isinstance(it, (cv2.VideoCapture,))", ""),
        ("copyreg.pickle(cv2.VideoCapture, reduce)", "wrapper"),
        ("SKIPPED = ['VideoCapture']", "wrapper"),
        ("READ = cv2.VideoCapture.read", "wrapper"),
        ("KNOWN = dict(inspect.getmembers(sys.modules[__name__]))", "may list"),
        ("KNOWN = list(globals().values())", "may list"),
        ("def fill(it): return inspect.getmembers(it)", "may list"),
        ("for epoch in range(9): Rows.size *= 2", "sets Rows.size"),
        ("def grow():\n    global size\n    size = 2", "sets size"),
        ("Rows.size = 2", ""),
        ("def labels(): return np.memmap('a', mode='r+')", "mapped memory"),
        ("KNOWN = dict(locals())", "may list"),
        ("def can_be_saved(it): return 'cv2' not in str(type(it))", "wrapper"),
        ("os.environ['OPENCV_FFMPEG_CAPTURE_OPTIONS'] = 'framerate;5'", "OPENCV_"),
        ("cfg = importlib.import_module(name); print(vars(cfg))", "may list"),
        ("torch.save(Rows(), 'run.pt', pickle_module=dill)", "dill"),
        ("def given(**more): return locals()", ""),
        ("make = globals()['Rows']; print(vars(args))", ""),
    ],
)
def test_wrapper_is_unsafe_where_the_code_could_tell(more, change, propose):
    source = data("cv2.VideoCapture(path)", "size", "import cv2") + more
    changes = propose(source, opening("capture", "VideoCapture")).changes
    assert change in changes and bool(change) == bool(changes)


def test_wrapper_is_unsafe_beside_a_module_that_hides_one_of_its_own(propose):
    Path("resource.py").touch()
    source = data("cv2.VideoCapture(path)", "0", "import cv2")
    assert "resource.py" in propose(source, opening("capture", "VideoCapture")).changes


def test_call_among_the_imports_is_not_rewritten(propose):
    def remedy(at):
        place = Place("data.CLIP", "VideoCapture", attribute="CLIP", source=at("CLIP ="))
        return remedies.OpenForWorkers(place, "capture")

    with pytest.raises(NoRepair, match="before it has finished its imports"):
        propose("import cv2\nCLIP = cv2.VideoCapture('a.avi')\nimport os\nx = 1", remedy)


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


def test_repaired_class_can_be_saved_by_value(propose):
    script = """
        import cloudpickle, data
        cloudpickle.register_pickle_by_value(data)
        assert not pickle.loads(cloudpickle.dumps(Rows))("missing.avi").thing.isOpened()
    """
    source = data("cv2.VideoCapture(path)", "0", "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), script)


def test_capture_is_saved_and_named_as_before(propose):
    script = """
        import copyreg
        copyreg.pickle(cv2.VideoCapture, lambda capture: (str, ("left out",)))
        assert pickle.loads(pickle.dumps(Rows("missing.avi"))).thing == "left out"
        assert type(Rows("missing.avi").thing).__name__ == "VideoCapture"
    """
    source = data("cv2.VideoCapture(path)", "0", "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), script)


def test_wrapper_has_each_special_method_of_a_capture(propose):
    script = """
        capture = Rows("missing.avi").thing
        special = {name for name in dir(cv2.VideoCapture) if name.startswith("__")}
        assert special <= set(dir(type(capture)))
        if "__enter__" in special:
            with capture as entered:
                assert entered is capture
    """
    source = data("cv2.VideoCapture(path)", "0", "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), script)


def test_capture_follows_later_calls(propose):
    read = "self.thing.set(1, index) and int(self.thing.read()[1].mean().round())"
    script = """
        import numpy as np
        for name, shade in (("a.avi", 50), ("b.avi", 150)):
            writer = cv2.VideoWriter(name, cv2.VideoWriter_fourcc(*"MJPG"), 25, (32, 32))
            for number in range(4):
                writer.write(np.full((32, 32, 3), shade + 20 * number, np.uint8))
            writer.release()
        (rows := Rows("a.avi")).thing.open("b.avi")
        assert isinstance(rows.thing, cv2.VideoCapture) and copy.copy(rows).thing is rows.thing
        os.mkdir("run"), os.chdir("run")
        assert in_worker(rows, 2) == in_worker(rows, 2, "fork") == rows[2] > 180
        rows.thing.setExceptionMode(True)
        assert "OpenCV" in in_worker(rows, 99, "fork")
        rows.thing.release()
        assert in_worker(rows) == "not sent" and not rows.thing.isOpened()
        cv2.VideoCapture = str
        assert Rows("a.avi").thing == "a.avi"
    """
    source = data("cv2.VideoCapture(path)", read, "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), script)


def test_capture_that_cannot_seek_exactly_is_at_its_frame(propose):
    script = """
        import numpy as np
        frames = [np.full((32, 32, 3), 20 * number, np.uint8) for number in range(9)]
        with open("a.mjpeg", "wb") as file:
            file.writelines(cv2.imencode(".jpg", frame)[1] for frame in frames)
        rows = Rows("a.mjpeg")
        rows[0], rows[0], rows.thing.grab(), rows.thing.grab()
        assert in_worker(rows) == in_worker(rows, 0, "fork") == rows[0] == 4
    """
    source = data("cv2.VideoCapture(path)", "round(self.thing.read()[1].mean() / 20)", "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), script)


def test_capture_is_at_its_frame_after_a_damaged_one(propose):
    script = """
        import numpy as np
        writer = cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 25, (32, 32))
        for number in range(9):
            writer.write(np.full((32, 32, 3), 20 * number, np.uint8))
        writer.release()
        video = bytearray(open("a.avi", "rb").read())
        starts = [at for at in range(len(video)) if video.startswith(b"\\xff\\xd8", at)]
        end = video.index(b"\\xff\\xd9", starts[2])
        video[starts[2] : end] = bytes(end - starts[2])
        open("a.avi", "wb").write(video)
        rows = Rows("a.avi")
        assert [rows.thing.read()[0] for _ in range(4)] == [True, True, False, True]
        assert in_worker(rows) == in_worker(rows, 0, "fork") == rows[0] == 4
    """
    source = data("cv2.VideoCapture(path)", "round(self.thing.read()[1].mean() / 20)", "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), script, error="mjpeg")


def test_capture_of_linked_images_under_a_hard_limit_and_at_exit(propose):
    script = """
        import numpy as np, resource
        os.mkdir("all"), os.mkdir("picked")
        for number in range(9):
            cv2.imwrite(f"all/{number}.png", np.full((8, 8, 3), number, np.uint8))
        for number in range(3):
            os.symlink(f"../all/{4 * number}.png", f"picked/{number}.png")
        rows = Rows([("picked/0.png", cv2.CAP_IMAGES)])
        assert in_worker(rows, 3, "fork") == [0, 4, 8]
        writer = cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 25, (32, 32))
        for shade in (0, 128):
            writer.write(np.full((32, 32, 3), shade, np.uint8))
        writer.release()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.kept_until_exit = Rows([("a.avi",)] * 150)
        assert in_worker(os.kept_until_exit, 2, "fork") == Rows([("a.avi",)])[1] * 150 + [128] * 150
    """
    source = data(
        "[cv2.VideoCapture(*one) for one in path]",
        "[int(one.read()[1].max()) for _ in range(index) for one in self.thing]",
        "import cv2",
        "def __del__(self): self.thing[0].get(1), self.thing[0].release()",
    )
    use(propose(source, opening("capture", "VideoCapture")), script, is_safe=False)


@pytest.mark.parametrize(
    ("held", "made"),
    [("RNG", "RNG = torch.Generator()"), ("Rng.one", "class Rng: one = torch.Generator()")],
)
def test_generator_that_a_module_or_class_holds_too_is_not_sent(held, made, propose):
    proposal = propose(data(held, "index", f"import torch\n{made}"), reducer("generator"))
    proposal.project.write()
    script = f"from data import *; import data; print(data._reduce_generator({held}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None\n"


def test_what_multiprocessing_can_send_is_not_left_out(propose):
    script = """
        import socket
        ours, theirs = socket.socketpair()
        assert in_worker(Rows(theirs), "self.thing.send(b'a')") == 1 and ours.recv(1) == b"a"
    """
    use(propose(data("path", "eval(index)"), leave_out()), script)


def test_map_that_an_array_may_lie_over_is_not_left_out(propose):
    script = 'import mmap; assert in_worker(Rows(mmap.mmap(-1, 8))) == "not sent"'
    use(propose(data("path", "index"), leave_out()), script)


def leave_out(member=""):
    return lambda at: remedies.LeaveOutOfPickle(thing(at, "lock", member))


def test_use_of_what_is_left_out_ends_a_worker_and_it_stays_in_copies(propose):
    script = """
        import argparse, threading
        rows = Rows(argparse.Namespace(run=threading.Lock()))
        assert in_worker(rows, "1") == 1 and copy.copy(rows).thing.run.acquire()
        for use in ("it.locked()", "bool(it)", "isinstance(it, int)", "str([it])", "next(it)"):
            assert in_worker(rows, f"(it := self.thing.run, {use})") == "ended"
        assert in_worker(rows, "__import__('pickle').dumps(self.thing)") == "ended"
        assert in_worker(Rows(argparse.Namespace(run=5)), "self.thing.run") == 5
        queue = multiprocessing.get_context("spawn").SimpleQueue()
        in_worker(Rows(argparse.Namespace(run=queue)), "self.thing.run.put(7)")
        assert queue.get() == 7
    """
    proposal = propose(data("path", "eval(index)"), leave_out(".run"))
    use(proposal, script, error="thing.run cannot be sent")


def test_tensors_of_what_is_left_out_stay_where_they_are(propose):
    script = """
        import threading, torch
        rows = Rows([weights := torch.ones(2), threading.Lock()])
        assert in_worker(rows, 1) == 1 and not weights.is_shared()
    """
    use(propose(data("path", "index"), leave_out()), script)


def test_holder_is_still_shared_and_may_lead_back_to_its_owners(propose):
    script = """
        import argparse, threading
        args = argparse.Namespace(run=argparse.Namespace(owners=[], lock=threading.Lock()))
        args.run.owners += [Rows(args) for _ in range(50)]
        rows, other = args.run.owners[:2]
        rows.other = other
        assert in_worker(rows, "self.thing is self.other.thing") is True
        del args.run.lock
        assert in_worker(rows, "self.thing.run.owners[0] is self") is True
    """
    use(propose(data("path", "eval(index)"), leave_out(".run")), script)


def test_second_helper_follows_the_first(propose):
    propose(data("path", "len(self.thing[0])", "import cv2"), reducer("dict_view")).project.write()
    script = "assert in_worker(Rows(({1: 2}.keys(), cv2.createCLAHE()))) == 1"
    use(propose(Path("data.py").read_text(), reducer("clahe")), script)


@pytest.mark.parametrize(
    ("read", "in_base", "member"),
    [
        ("index", "def rare(self): return self.thing", ""),
        ("getattr(self, f'{index}ing')", "", ""),
        ("log(self)", "", ""),
        ("index > 99 and self.thing.run", "", ".run"),
        ("vars(self.thing)['run']", "", ".run"),
        ("log(self.thing)", "", ".run"),
        ("self.thing.get(index)", "", ".run"),
    ],
)
def test_what_workers_may_use_is_not_left_out(read, in_base, member, propose):
    source = data("path", read, "def log(given):\n    given.thing, given.run", in_base)
    with pytest.raises(NoRepair, match="may need it"):
        propose(source, leave_out(member))


def test_module_is_not_left_out(propose):
    def remedy(at):
        return remedies.LeaveOutOfPickle(dataclasses.replace(thing(at, "module"), kind="module"))

    with pytest.raises(NoRepair, match="may need it"):
        propose(data("path", "index"), remedy)


def test_new_lock_is_unsafe_if_another_file_starts_a_thread(propose):
    Path("train.py").write_text("import data, threading\nthreading.Thread(target=print).start()")
    proposal = propose(data("path", "0"), lambda at: remedies.NewLockInWorker(thing(at, "lock")))
    assert "a thread of yours" in proposal.changes


def test_worker_gets_a_thread_lock_of_its_own_that_is_shared_as_here(propose):
    read = "self.thing.acquire(), self.thing.acquire(), self.thing is self.other.thing"
    script = """
        import threading
        rows = Rows(lock := threading.RLock())
        rows.other = Rows(lock)
        assert in_worker(rows) == (True, True, True) and copy.copy(rows).thing is lock
        rows.thing = threading.Lock()
        with rows.thing:
            assert in_worker(rows) == "not sent"
        rows.thing = multiprocessing.get_context("fork").RLock()
        try:
            in_worker(rows)
        except (RuntimeError, EOFError):
            raise SystemExit
        raise SystemExit("A lock between processes was replaced.")
    """
    use(
        propose(data("path", read), lambda at: remedies.NewLockInWorker(thing(at, "RLock"))), script
    )


def test_new_lock_is_unsafe_beside_a_thread(propose):
    source = data("path", "index", "from threading import Thread")
    assert (
        "thread" in propose(source, lambda at: remedies.NewLockInWorker(thing(at, "lock"))).changes
    )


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
