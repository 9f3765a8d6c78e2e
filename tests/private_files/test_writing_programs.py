"""With no help from the kernel, the commonest programs are refused before they write."""

import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest

from loaderdoctor.private_files.writing_programs import PATHS_WRITTEN_BY
from tests.private_files.support import TRAINING, WITHOUT_KERNEL_HELP, probe, probe_script


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("tar -xzf data.tgz", "."),
        ("tar xfzC data.tgz out", "out"),
        ("tar --extract --file data.tgz --directory=out", "out"),
        ("tar czf code.tgz src", "code.tgz"),
        ("tar -tf data.tgz", ""),
        ("tar -xOf data.tgz a.jpg", ""),
        ("unzip -qo data.zip -d out", "out"),
        ("unzip -p data.zip a.jpg", ""),
        ("zip -rq code.zip src", "code.zip"),
        ("7z x data.7z -oout", "out"),
        ("7z l data.7z", ""),
        ("gunzip -f rows.csv", "rows.csv"),
        ("pigz -p 8 -dc rows.csv", ""),
        ("gzip -d", ""),
        ("wget -nc -q http://host/data.zip", "."),
        ("wget -c http://host/data.zip -P out", "out"),
        ("wget -qO- http://host/data.zip", "-"),
        ("curl -sSLo data.zip http://host/data.zip", "data.zip"),
        ("curl -C - -LO http://host/data.zip", "."),
        ("curl -s -f -L http://host/shard.tar", ""),
        ("rsync -a --delete src/ backup --exclude .git", "backup"),
        ("rsync -an src backup", ""),
        ("sed -i.bak s/a/b/ rows.csv", "rows.csv"),
        ("sed -n -e /i/p rows.csv", ""),
        ("perl -pi -e s/a/b/ rows.csv", "rows.csv"),
        ("perl filter.pl -i rows.csv", ""),
        ("ffmpeg -y -i a.mp4 -r 5 frames/%d.jpg -loglevel error", "frames/%d.jpg"),
        ("ffmpeg -nostdin -itsoffset -1 -i a.wav -f s16le -ac 1 -", ""),
        ("ffmpeg -nostats -i a.wav -f wav pipe:1", ""),
        ("find runs -name *.pt -delete", "runs"),
        ("find runs -name *.pt", ""),
        ("git -C code commit -am run", "code"),
        ("git stash", "."),
        ("git tag run-1", "."),
        ("git clone --depth 1 http://host/code.git out", "out"),
        ("git clone http://host/code.git out --depth 1 -b main", "out"),
        ("git archive -o code.zip HEAD", "code.zip"),
        ("git tag --force last", "."),
        ("git config --global --add safe.directory .", "."),
        ("git config user.name", ""),
        ("git branch --show-current", ""),
        ("git remote get-url origin", ""),
        ("git --version", ""),
        ("git rev-parse HEAD", ""),
        ("zstd -d --rm rows.csv -o out", "out rows.csv"),
        ("curl --output-dir out -O http://host/data.zip", "out"),
        ("split -l 9 rows.csv part", "part"),
        ("git diff --stat -C", ""),
        ("git branch --contains HEAD", ""),
        ("git submodule status", ""),
        ("sort -k 1 -o rows.csv rows.csv", "rows.csv"),
        ("truncate -s 0 train.log", "train.log"),
    ],
)
def test_paths_that_a_command_would_write(command, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").touch()
    name, *words = shlex.split(command)
    assert PATHS_WRITTEN_BY[name](words) == written.split()


@pytest.fixture
def with_data(project):
    """The archive has other labels than the folder that it would replace."""
    (project / "data").mkdir()
    (project / "data" / "labels.txt").write_text("as downloaded")
    with tarfile.open(project / "data.tgz", "w:gz") as archive:
        archive.add(project / "data", "data")
    (project / "data" / "labels.txt").write_text("as corrected")
    return project


@pytest.mark.parametrize("lacks", [["namespaces"], WITHOUT_KERNEL_HELP])
def test_folder_that_is_renamed_and_unpacked_again_is_kept(lacks, with_data):
    script = "import os\nos.rename('data', 'old')\nos.system('tar xzf data.tgz')\n"
    (with_data / "train.py").write_text(f"{script}open('data/labels.txt'){TRAINING}")
    output = probe(with_data, sys.executable, "train.py", lacks=lacks)
    message = output.partition("error: ")[2]
    assert "LOADERDOCTOR_WRITABLE" in message
    assert "open('data/labels.txt')" in message
    assert "private_files" not in message


def test_launcher_changes_no_file_and_goes_on(with_data):
    if shutil.which("git"):
        subprocess.run(["git", "init", "-q"], cwd=with_data, check=True)
    (with_data / "train.py").write_text(TRAINING)
    lines = [
        "sed -i s/as/not/ data/labels.txt",
        "find data -name '*.txt' -delete",
        "gunzip data.tgz",
        "tar cf code.tar train.py",
        "git add train.py; git clean -fdq",
        f"{sys.executable} train.py",
    ]
    output = probe(with_data, "sh", "-c", "\n".join(lines), lacks=WITHOUT_KERNEL_HELP)
    assert "No problems found" in output


def test_reading_and_writing_to_an_allowed_folder_still_work(with_data, tmp_path):
    (allowed := tmp_path / "staged").mkdir()
    script = f"""
        import subprocess, tempfile
        packed = subprocess.check_output("gzip -dc data.tgz | tar -xO | sed s/as/is/", shell=True)
        assert packed == b"is downloaded"
        for folder in (tempfile.mkdtemp(), {str(allowed)!r}):
            subprocess.run(["tar", "-xzf", "data.tgz", "-C", folder], check=True)
            assert open(folder + "/data/labels.txt").read() == "as downloaded"
    """
    probe_script(with_data, script, lacks=WITHOUT_KERNEL_HELP, LOADERDOCTOR_WRITABLE=str(allowed))
    assert (allowed / "data" / "labels.txt").exists()


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_refused_step_is_not_marked_as_done(shell, with_data):
    (with_data / "train.py").write_text(TRAINING)
    launcher = f"tar xzf data.tgz\ndate > data/.unpacked\n{sys.executable} train.py"
    (with_data / "run.sh").write_text(launcher)
    output = probe(with_data, shell, "run.sh", lacks=WITHOUT_KERNEL_HELP)
    assert "The cause may be" in output


@pytest.mark.parametrize("line", ["sort data.tgz > data/labels.txt", "make -s"])
def test_sh_does_not_replace_a_file(line, with_data):
    (with_data / "Makefile").write_text("all:\n\techo new > data/labels.txt\n")
    probe_script(with_data, f"import os; assert os.system({line!r})", lacks=WITHOUT_KERNEL_HELP)


UNPACKS_ITS_SHARDS = """
import glob, os
from torch.utils.data import DataLoader, IterableDataset

class Shards(IterableDataset):
    def __iter__(self):
        yield from glob.glob("data/*")
        os.makedirs("scratch", exist_ok=True)
        os.system("tar xzf data.tgz -C scratch")
        yield from glob.glob("scratch/*/*")

list(DataLoader(Shards(), num_workers=2))
"""


@pytest.mark.parametrize("lacks", [["namespaces"], WITHOUT_KERNEL_HELP])
def test_stream_whose_program_was_refused_is_not_judged(lacks, with_data):
    (with_data / "train.py").write_text(UNPACKS_ITS_SHARDS)
    output = " ".join(probe(with_data, sys.executable, "train.py", lacks=lacks).split())
    assert "a program that the stream ran has failed" in output
    assert "Nothing could be checked" in output


def test_refusal_is_named_whatever_error_follows_it(with_data):
    (with_data / "train.py").write_text("import os\nos.system('gunzip data.tgz')\n1 / 0")
    assert "The cause may be" in probe(with_data, sys.executable, "train.py", lacks=["namespaces"])
