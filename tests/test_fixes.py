"""The code that a fix prints is pasted into the faulty class, which must then pass."""

import textwrap

import loaderdoctor

SOURCE = """
import os, sqlite3, threading
import cv2, h5py, lmdb, numpy as np
from fixtures.scratch import scratch_file
from fixtures.video import write_video

def write_table():
    with h5py.File(path := scratch_file("table.h5"), "w") as file:
        file["rows"] = np.arange(16)
    return path

def write_store():
    with lmdb.open(path := str(scratch_file("store"))) as store, store.begin(write=True) as writer:
        writer.put(b"key", b"value")
    return path

class Held:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {use}

    def __init__(self):
        path = {path}
        self.thing = {make}
"""
HANDLES = {
    "opencv": ("write_video()", "cv2.VideoCapture(path)", "self.thing.get(3)"),
    "clahe": ("None", "cv2.createCLAHE(clipLimit=2.0)", "self.thing.getClipLimit()"),
    "h5py": ("write_table()", "h5py.File(path, 'r')", "self.thing['rows'][index]"),
    "lmdb": (
        "write_store()",
        "lmdb.open(path, readonly=True, lock=False)",
        "self.thing.begin().get(b'key')",
    ),
    "sqlite": ("':memory:'", "sqlite3.connect(path)", "self.thing.execute('SELECT 1').fetchone()"),
    "file": ("__file__", "open(path, 'rb')", "self.thing.seek(index), self.thing.read(1)"),
    "lock": ("None", "threading.Lock()", "self.thing.locked()"),
}


def check_all(sources, write_module, methods):
    classes = {kind: write_module(source).Held for kind, source in sources.items()}
    return loaderdoctor.check(
        lambda: {kind: make() for kind, make in classes.items()}, start_methods=methods
    )


def test_printed_code_repairs_the_class(write_module):
    sources = {
        kind: SOURCE.format(path=path, make=make, use=use)
        for kind, (path, make, use) in HANDLES.items()
    }
    report = check_all(sources, write_module, "forkserver")
    assert [(one.loader, one.rule, one.path) for one in report.findings] == [
        (kind, "unpicklable", "dataset.thing") for kind in HANDLES
    ]
    for finding in report.findings:
        in_init, methods = finding.fix_code.split("\n\n", 1)
        repair = f"{textwrap.indent(in_init, ' ' * 8)}\n\n{textwrap.indent(methods, ' ' * 4)}"
        made = f"        self.thing = {HANDLES[finding.loader][1]}"
        sources[finding.loader] = sources[finding.loader].replace(made, repair)
    repaired = check_all(sources, write_module, ["fork", "forkserver"])
    assert (repaired.findings, len(repaired.loaders)) == ((), len(HANDLES))
