"""How repaired files are written, and when they are not."""

import os
import stat
import subprocess
import sys
import textwrap

import pytest

from loaderdoctor.model import remedies
from loaderdoctor.model.code import Frame
from loaderdoctor.model.errors import UsageError
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import NoRepair


def move(at):
    return remedies.MoveToModule(at("lambda", "<lambda>"))


LATIN = "#!/usr/bin/env python\r\n# coding: latin-1\r\n"
LATIN += "def build(scale):\r\n\treturn lambda x: x * scale  # \xe9"


def test_writing_keeps_encoding_line_ends_mode_and_links(edit, tmp_path):
    mode = 0o750
    (tmp_path / "data.py").symlink_to(real := tmp_path / "real.py")
    project = edit(LATIN, move, "latin-1")
    real.chmod(mode)
    project.write()
    data = real.read_bytes()
    assert data.startswith(b"#!/usr/bin/env python\r\n# coding: latin-1\r\n") and data.endswith(
        b"# \xe9"
    )
    assert data.count(b"\n") == data.count(b"\r\n") and b"partial(" in data
    assert stat.S_IMODE(real.stat().st_mode) == mode and (tmp_path / "data.py").is_symlink()
    assert sorted(os.listdir()) == ["data.py", "real.py"]


def test_writing_keeps_extended_attributes(edit, tmp_path):
    """An access control list is one."""
    project = edit(LATIN, move, "latin-1")
    try:
        os.setxattr("data.py", "user.team", b"vision")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    os.utime("data.py", (0, 0))
    project.write()
    assert os.getxattr("data.py", "user.team") == b"vision" and os.path.getmtime("data.py") > 0


def test_diff_applies_to_a_file_with_a_mark_and_no_last_line_end(edit, tmp_path):
    project = edit("def build(scale):\n    return lambda x: x * scale", move, "utf-8-sig")
    subprocess.run(["git", "apply"], input=project.diff_from(Project()).encode(), check=True)
    assert [(tmp_path / "data.py").read_bytes()] == list(project.patched.values())


def test_file_that_changed_meanwhile_is_refused(edit, tmp_path):
    project, file = edit("step = lambda x: x\n", move), tmp_path / "data.py"
    file.write_text("# Mine.\n")
    before = file.read_bytes()
    with pytest.raises(UsageError, match="changed meanwhile"):
        project.write()
    assert (file.read_bytes(), os.listdir()) == (before, ["data.py"])


def test_read_only_file_is_left_alone():
    """Root may write to any file, so the script gives that up."""
    script = """
        import os, pathlib, tempfile
        from loaderdoctor.repairing.project import Project
        if os.getuid() == 0:
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            (file := pathlib.Path(folder, "data.py")).touch(0o444)
            Project({file: b"new"}, {file: b""}).write()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert b"is read-only, so nothing was written" in done.stderr


def test_no_file_is_written_unless_all_can_be(tmp_path, monkeypatch):
    files = [tmp_path / "a.py", tmp_path / "b.py"]
    for file in files:
        file.write_text("old")
    replace_file = os.replace

    def refuse_the_second(source, target):
        if target == files[1]:
            raise PermissionError(13, "It is locked")
        replace_file(source, target)

    # As Windows does for a file that another program has open.
    monkeypatch.setattr(os, "replace", refuse_the_second)
    with pytest.raises(UsageError, match="locked"):
        Project(dict.fromkeys(files, b"new"), dict.fromkeys(files, b"old")).write()
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["old", "old"]


def test_installed_package_is_never_edited(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "data.py").write_text("")
    with pytest.raises(NoRepair, match="not a file of your project"):
        Project().source(Frame(str(folder / "data.py"), 1, "", ""))
