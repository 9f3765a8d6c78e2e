"""What a worker gets in place of a lock, or of an attribute that cannot be sent."""

import dataclasses
from pathlib import Path

import pytest

from loaderdoctor.model import remedies
from loaderdoctor.repairing.source import NoRepair
from tests.quick.repaired_programs import data, thing, use


def test_helper_with_a_long_docstring_gets_the_line_ends_of_the_file(propose):
    # From Python 3.14, dedent gives a blank line another end.
    source = "".join(f"{line}\r\n" for line in data("path", "index").splitlines() if line.strip())
    proposal = propose(source, lambda at: remedies.NewLockInWorker(thing(at, "lock")))
    (patched,) = proposal.project.patched.values()
    assert patched.count(b"\n") == patched.count(b"\r\n") > source.count("\n")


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
        assert in_worker(rows, "self.thing == self.other.thing") is True
        del args.run.lock
        assert in_worker(rows, "self.thing.run.owners[0] is self") is True
    """
    use(propose(data("path", "eval(index)"), leave_out(".run")), script)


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
    Path("train.py").write_text("import data, threading\ndef go(): threading.Thread().start()")
    proposal = propose(data("path", "0"), lambda at: remedies.NewLockInWorker(thing(at, "lock")))
    assert "a thread of yours" in proposal.changes


def test_worker_gets_a_thread_lock_of_its_own_that_is_shared_as_here(propose):
    read = "self.thing.acquire(), self.thing.acquire(), self.thing == self.other.thing"
    script = """
        import threading
        rows = Rows(lock := threading.RLock())
        rows.other = Rows(lock)
        assert in_worker(rows) == (True, True, True) and copy.copy(rows).thing is lock
        rows.thing = threading.Lock()
        with rows.thing:
            assert in_worker(rows) == "not sent"
        rows.thing = multiprocessing.get_context("spawn").RLock()
        in_worker(rows)
        assert not rows.thing.acquire(block=False), "A lock between processes was replaced."
    """
    use(
        propose(data("path", read), lambda at: remedies.NewLockInWorker(thing(at, "RLock"))), script
    )


def test_new_lock_is_unsafe_beside_a_thread(propose):
    source = data("path", "index", "from threading import Thread")
    assert (
        "thread" in propose(source, lambda at: remedies.NewLockInWorker(thing(at, "lock"))).changes
    )
