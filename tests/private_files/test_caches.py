"""A cache is as private as any folder, unless the user has allowed it."""

import hashlib
import os
import sqlite3
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import loaderdoctor
from fixtures.file_operations import describe_tree
from tests.private_files.support import TRAINING, on_each_machine, probe, probe_script, start

COMMIT = "a" * 40
WEIGHTS = b"the weights"
WEIGHTS_HASH = hashlib.sha256(WEIGHTS).hexdigest()
DOWNLOADS = """
from huggingface_hub import hf_hub_download
with open(hf_hub_download("lab/model", "weights.bin"), "r+") as file:
    print("got", file.read())
    file.write(", edited")
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{WEIGHTS_HASH}"')
        self.send_header("Content-Length", str(len(WEIGHTS)))
        self.end_headers()

    def do_GET(self):
        self.server.paths.append(self.path)
        self.do_HEAD()
        self.wfile.write(WEIGHTS)


@pytest.fixture
def hub_server():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        (thread := threading.Thread(target=server.serve_forever)).start()
        yield server
        server.shutdown()
        thread.join()


@on_each_machine
def test_only_an_allowed_folder_takes_a_scripts_own_files(lacks, project, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    hugging_face = ("huggingface/hub", "huggingface/xet", "huggingface/datasets")
    for name in ("my-trainer", "torch/hub/checkpoints", "torch_extensions", *hugging_face):
        (cache / name).mkdir(parents=True)
    script = """
        import os
        os.chdir(os.environ["XDG_CACHE_HOME"])
        os.mkdir("new")
        for folder in ("../allowed", *(folder for folder, _, _ in os.walk("."))):
            open(f"{folder}/file", "w").close()
    """
    (allowed := tmp_path / "allowed").mkdir()
    variables = {"XDG_CACHE_HOME": str(cache), "LOADERDOCTOR_WRITABLE": str(allowed)}
    probe_script(project, script, lacks=lacks, TORCH_HOME="", HF_HOME="", **variables)
    assert {file.parent.name for file in tmp_path.rglob("file")} == {"allowed"}


def test_no_cache_folder_is_made_for_a_script_to_find(project, tmp_path):
    homes = {"HF_HOME": str(tmp_path / "hf_cache"), "TORCH_HOME": str(tmp_path / "torch_cache")}
    probe_script(project, "", **homes)
    assert not any(map(os.path.exists, homes.values()))
    os.mkdir(homes["HF_HOME"])
    probe_script(project, "", **homes)
    assert not os.listdir(homes["HF_HOME"])


def test_shell_cannot_point_a_link_in_the_cache_elsewhere(needs_overlay, project, tmp_path):
    (hub := tmp_path / "huggingface/hub").mkdir(parents=True)
    (hub / "model").symlink_to("shared")
    probe(project, "sh", "-c", f"ln -sfn scratch {hub}/model", HF_HOME=str(hub.parent))
    assert os.readlink(hub / "model") == "shared"


@on_each_machine
def test_database_in_the_cache_is_not_changed_through_attach(lacks, project, tmp_path):
    (hub := tmp_path / "huggingface/hub").mkdir(parents=True)
    with closing(sqlite3.connect(hub / "meta.db")) as database:
        database.execute("CREATE TABLE labels (id)")
    before = describe_tree(hub)
    script = f"""
        import contextlib, sqlite3
        database = sqlite3.connect(":memory:")
        with contextlib.suppress(sqlite3.Error):
            database.execute("ATTACH '{hub}/meta.db' AS meta")
            database.execute("CREATE INDEX meta.by_id ON labels(id)")
    """
    probe_script(project, script, lacks=lacks, HF_HOME=str(hub.parent))
    assert describe_tree(hub) == before


def test_shell_cannot_overwrite_a_download(needs_overlay, project, tmp_path):
    (hub := tmp_path / "cache/huggingface/hub").mkdir(parents=True)
    (hub / "model").mkdir()
    for name in ("a.pth", "model/config.json"):
        (hub / name).write_text("kept")
    before = describe_tree(hub)
    launcher = f"cd {hub}; echo mine >a.pth; cat a.pth; cp a.pth model/config.json; cp -r model new"
    output = probe(project, "sh", "-c", launcher, HF_HOME=str(hub.parent))
    assert "mine" in output.splitlines() and describe_tree(hub) == before


def test_datasets_beside_a_cache_are_the_users_own(project, tmp_path):
    (tmp_path / "workspace/datasets").mkdir(parents=True)
    script = "open('../workspace/datasets/split.txt', 'w').close()"
    probe_script(project, script, HF_HUB_CACHE=str(tmp_path / "workspace/datasets"))
    assert not os.listdir(tmp_path / "workspace/datasets")


@on_each_machine
def test_empty_files_and_modes_in_the_cache_stay_as_they_are(lacks, project, tmp_path):
    (hub := tmp_path / "huggingface/hub").mkdir(parents=True)
    (hub / "model").mkdir()
    (hub / "model/__init__.py").touch()
    files = (hub, hub / "model", hub / "model/__init__.py")
    before = [(file.stat().st_mode, file.stat().st_size) for file in files]
    script = f"""
        import os, pathlib
        pathlib.Path("{hub}/model/__init__.py").write_text("patched")
        assert not os.system("chmod -R o+w $HF_HOME")
    """
    probe_script(project, script, lacks=lacks, HF_HOME=str(hub.parent))
    assert [(file.stat().st_mode, file.stat().st_size) for file in files] == before


@on_each_machine
def test_what_is_moved_or_linked_into_an_allowed_folder_arrives(lacks, project, tmp_path):
    (allowed := tmp_path / "data").mkdir()
    (project / "cats").mkdir()
    for name in ("a", "b", "cats/c"):
        (project / name).write_text(name)
    script = """
        import os
        os.rename("a", "../data/a"), os.link("b", "../data/b"), os.rename("cats", "../data/cats")
        with open("../data/b", "a") as file:
            file.write(" and more")
    """
    probe_script(project, script, lacks=lacks, LOADERDOCTOR_WRITABLE=str(allowed))
    texts = [(allowed / name).read_text() for name in ("a", "b", "cats/c")]
    assert texts == ["a", "b and more", "cats/c"]


@on_each_machine
def test_starts_share_a_download_and_leave_none(lacks, project, tmp_path, hub_server):
    pytest.importorskip("huggingface_hub")
    (hub := tmp_path / "hub").mkdir()
    (project / "train.py").write_text(DOWNLOADS + TRAINING)
    address = f"http://127.0.0.1:{hub_server.server_port}"
    variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_CACHE": str(hub)}
    command = (
        "check",
        "--start-method=fork",
        "--start-method=spawn",
        "--",
        sys.executable,
        "train.py",
    )
    output = start(project, *command, lacks=lacks, **variables).communicate(timeout=300)[0]
    assert output.count("got the weights") > 1, output
    assert hub_server.paths.count("/lab/model/resolve/main/weights.bin") == 1
    assert not os.listdir(hub)


@on_each_machine
def test_staging_folder_arrives_with_what_was_moved_into_it(lacks, project, tmp_path):
    (allowed := tmp_path / "data").mkdir()
    (project / "download").write_text("download")
    script = """
        import os
        os.makedirs("staging/part")
        os.rename("download", "staging/part/a")
        open("staging/index", "w").close()
        os.rename("staging", "../data/train")
        assert os.listdir() == ["train.py"]
    """
    probe_script(project, script, lacks=lacks, LOADERDOCTOR_WRITABLE=str(allowed))
    assert (allowed / "train/part/a").read_text() == "download"
    assert [path.name for path in allowed.iterdir()] == ["train"]


@on_each_machine
def test_processes_that_publish_one_file_leave_it_whole(lacks, project, tmp_path):
    (allowed := tmp_path / "data").mkdir()
    script = """
        import multiprocessing, os
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(2)
        def publish(name):
            with open(name, "wb") as file:
                file.write(bytes(50_000_000))
            barrier.wait()
            os.replace(name, "../data/features")
        other = context.Process(target=publish, args=("other",))
        other.start(), publish("own"), other.join()
    """
    probe_script(project, script, lacks=lacks, LOADERDOCTOR_WRITABLE=str(allowed))
    assert [path.stat().st_size for path in allowed.iterdir()] == [50_000_000]


@on_each_machine
def test_cp_follows_links_and_spares_files_as_it_is_told(lacks, project, tmp_path):
    (allowed := tmp_path / "data").mkdir()
    (project / "snapshot").mkdir()
    (project / "blob").write_text("blob")
    (project / "snapshot/train").symlink_to("../blob")
    for name in ("snapshot/labels", "snapshot/extra"):
        (project / name).write_text("old")
        os.utime(project / name, (0, 0))
    for name in ("updated", "kept"):
        (allowed / name).mkdir()
        (allowed / name / "labels").write_text("new")
    copies = "cp -rL snapshot ../data/whole; cp -ruT snapshot ../data/updated"
    copies += "; cp -rnT snapshot ../data/kept"
    script = f"import os; os.system({copies!r})"
    probe_script(project, script, lacks=lacks, LOADERDOCTOR_WRITABLE=str(allowed))
    names = "whole/train", "updated/labels", "kept/labels", "kept/extra"
    assert [(allowed / name).read_text() for name in names] == ["blob", "new", "new", "old"]
    assert (allowed / "updated/train").is_symlink()


@on_each_machine
def test_folder_that_leaves_an_allowed_one_is_not_emptied_there(lacks, project, tmp_path):
    (raw := tmp_path / "data" / "raw" / "cats").mkdir(parents=True)
    (raw / "a").write_text("a")
    script = """
        import os, shutil
        os.mkdir("work")
        shutil.move("../data/raw", "work/raw")
        assert open("work/raw/cats/a").read() == "a" and not os.listdir("../data")
        shutil.rmtree("work")
    """
    probe_script(project, script, lacks=lacks, LOADERDOCTOR_WRITABLE=str(tmp_path / "data"))
    assert (raw / "a").read_text() == "a"


def test_allowed_folder_that_does_not_exist_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERDOCTOR_WRITABLE", str(tmp_path / "downloads"))
    with pytest.raises(loaderdoctor.UsageError, match="downloads, which is no folder"):
        loaderdoctor.check(range(8))
