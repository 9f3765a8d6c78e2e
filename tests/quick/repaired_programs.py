"""A small dataset to repair, and a way to use it afterwards.

Each script runs in a Python of its own, since a helper registers itself with multiprocessing.
"""

import subprocess
import sys
import textwrap
from pathlib import Path

from loaderdoctor.model import remedies
from loaderdoctor.model.code import Place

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


REPLACED_ON_THE_WAY = """
        class Replacing:
            def __reduce__(self): return os.replace, ("next.{suffix}", "first.{suffix}")
        (rows := Rows.__new__(Rows)).earlier = Replacing()
        rows.__init__("first.{suffix}")
        assert in_worker(rows) == "ended"
"""
