"""A wrapped cv2.VideoCapture behaves as the real one, and each worker has it at its frame."""

from pathlib import Path

import pytest

from loaderdoctor.model import remedies
from loaderdoctor.model.code import Place
from loaderdoctor.repairing.source import NoRepair
from tests.quick.repaired_programs import REPLACED_ON_THE_WAY, data, opening, use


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


@pytest.mark.parametrize(
    ("seek", "is_safe"),
    [("self.thing.set(1, index)", True), ("if self.seeks: self.thing.set(1, index)", False)],
)
def test_wrapper_is_unsafe_if_a_worker_may_read_in_order(seek, is_safe, propose):
    reading = (
        f"def frame(self, index):\n    {seek}\n    found, it = self.thing.read()\n    return it"
    )
    source = data("cv2.VideoCapture(path)", "frame(self, index)", f"import cv2\n{reading}")
    assert (propose(source, opening("capture", "VideoCapture")).changes == "") == is_safe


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
    use(propose(source, opening("capture", "VideoCapture")), script, is_safe=False)


def test_capture_is_at_its_frame_after_a_damaged_one(propose, monkeypatch):
    monkeypatch.delenv("OPENCV_FFMPEG_LOGLEVEL", raising=False)  # fixtures.video sets it.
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
    use(propose(source, opening("capture", "VideoCapture")), script, is_safe=False, error="mjpeg")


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


def test_capture_that_a_function_sets_up_is_not_wrapped(propose):
    source = data("VideoCapture(path)", "0", "import cv2")
    source += "def VideoCapture(path): return cv2.VideoCapture(path)"
    script = "assert type(Rows('missing.avi').thing) is cv2.VideoCapture"
    proposal = propose(source, opening("capture", "VideoCapture"))
    use(proposal._replace(changes=""), script)


WRITING_VIDEOS = """
        import numpy as np
        for name in ("first.avi", "next.avi"):
            writer = cv2.VideoWriter(name, cv2.VideoWriter_fourcc(*"MJPG"), 25, (32, 32))
            for number in range(9):
                writer.write(np.zeros((32, 32, 3), np.uint8))
            writer.release()
"""


def test_capture_catches_up_before_it_describes_its_frame(propose):
    script = """
        rows = Rows("first.avi")
        rows.thing.set(cv2.CAP_PROP_POS_FRAMES, 5), rows.thing.read()
        assert in_worker(rows) == in_worker(rows, 0, "fork") == rows[0] == 5
    """
    source = data("cv2.VideoCapture(path)", "self.thing.get(cv2.CAP_PROP_PTS)", "import cv2")
    use(propose(source, opening("capture", "VideoCapture")), WRITING_VIDEOS + script)


def test_video_that_is_replaced_as_a_worker_starts_ends_it(propose):
    source = data("cv2.VideoCapture(path)", "0", "import cv2")
    script = WRITING_VIDEOS + REPLACED_ON_THE_WAY.format(suffix="avi")
    use(propose(source, opening("capture", "VideoCapture")), script, error="was replaced")
