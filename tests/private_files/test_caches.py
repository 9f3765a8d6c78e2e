"""Downloads stay, and nothing else changes a cache."""

import os
import sqlite3
from contextlib import closing

import pytest

from fixtures.file_operations import describe_tree
from tests.private_files.support import on_each_machine, probe, probe_script


@on_each_machine
def test_downloads_stay_in_the_cache_folder_and_what_was_there_is_safe(lacks, project, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    hugging_face = ("huggingface/hub", "huggingface/xet", "huggingface/datasets")
    for name in ("my-trainer", "torch/hub/checkpoints", "torch_extensions", *hugging_face):
        (cache / name).mkdir(parents=True)
    script = """
        import os
        __name__ = "huggingface_hub.file_download"
        os.chdir(os.environ["XDG_CACHE_HOME"])
        os.mkdir("new")
        for folder in ("../allowed", *(folder for folder, _, _ in os.walk("."))):
            open(f"{folder}/file", "w").close()
    """
    (allowed := tmp_path / "allowed").mkdir()
    variables = {"XDG_CACHE_HOME": str(cache), "LOADERDOCTOR_WRITABLE": str(allowed)}
    probe_script(project, script, lacks=lacks, TORCH_HOME="", HF_HOME="", **variables)
    assert {file.parent.name for file in tmp_path.rglob("file")} == {"hub", "xet", "allowed"}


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


@on_each_machine
def test_cache_is_only_added_to(lacks, project, tmp_path):
    (hub := tmp_path / "cache/huggingface/hub").mkdir(parents=True)
    for name in ("a", "b", "c", "d/e", "f/g"):
        (hub / name).parent.mkdir(exist_ok=True)
        (hub / name).write_text("kept")
    (hub / "empty").touch()
    before = describe_tree(hub)
    script = """
        import os, shutil
        os.chdir(os.environ["XDG_CACHE_HOME"] + "/huggingface/hub")
        assert not os.system("rm -rf f")
        os.remove("a"), os.remove("empty"), open("b", "w").write("lost"), os.rename("d", "moved")
        open("features.npy", "w").close()
        __name__ = "huggingface_hub.file_download"
        for name in ("c", "new"):
            with open("partial", "w") as file:
                file.write("downloaded")
            shutil.move("partial", name)
        assert sorted(os.listdir()) == ["b", "c", "features.npy", "moved", "new"]
        __name__ = "__main__"
        with open("new", "a") as file:
            file.write(" and edited")
        assert open("new").read() == "downloaded and edited"
        os.remove("new")
    """
    probe_script(project, script, lacks=lacks, HF_HOME="", XDG_CACHE_HOME=str(hub.parents[1]))
    assert (hub / "new").read_text() == "downloaded"
    (hub / "new").unlink()
    assert describe_tree(hub) == before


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
def test_download_is_whole_in_a_cache_that_pools_its_files(lacks, project, tmp_path):
    """Only the network is stood in for. The cache is written by the library itself."""
    pytest.importorskip("huggingface_hub.utils._shared_blobs")
    (pool := tmp_path / "huggingface/hub/blobs").mkdir(parents=True)
    (pool / ".huggingface-shared-blobs").write_text("1\n")
    script = """
        from types import SimpleNamespace
        from huggingface_hub import file_download as hub
        xet = SimpleNamespace(file_hash="c" * 64)
        hub.get_hf_file_metadata = lambda url, **_: hub.HfFileMetadata("a" * 40, "b", url, 4, xet)
        hub.is_xet_available = lambda: True
        hub.xet_get = lambda incomplete_path, **_: incomplete_path.write_text("kept")
        hub.hf_hub_download("lab/model", "weights.bin")
    """
    defaults = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "0"}
    probe_script(project, script, lacks=lacks, HF_HOME=str(pool.parents[1]), **defaults)
    [weights] = pool.parent.rglob("weights.bin")
    assert weights.read_text() == "kept"
