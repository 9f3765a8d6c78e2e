"""How the search grows with the number of records, and what a check of 1 GB holds in memory."""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import threading
import time

import psutil

from loaderdoctor import find_unpicklable
from loaderdoctor.process.reaping import descendants

COUNTS = (100_000, 1_000_000, 10_000_000)
MOST_GROWTH = 2
"""The cost of a record at the largest count, as a multiple of that at the smallest."""
PLAIN_LOOP = """
from torch.utils.data import DataLoader
from tools.bench_scale import Gigabyte
list(DataLoader(Gigabyte(), 4, num_workers=2, multiprocessing_context="spawn"))
"""


class Record:
    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


class Gigabyte:
    def __init__(self):
        import numpy

        self.rows = numpy.ones((1000, 125_000))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.rows[index, :8].copy()


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def search(make, count):
    """In a process of its own: microseconds and extra bytes for each record."""
    records = [make(id=n, file=f"{n}.jpg") for n in range(count)]
    records[-1] = make(id=0, file=threading.Lock())
    before, started = peak_bytes(), time.perf_counter()
    assert len(find_unpicklable(records)) == 1
    return (time.perf_counter() - started) / count * 1e6, (peak_bytes() - before) / count


def is_linear(make):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        costs = [pool.apply(search, (make, count)) for count in COUNTS]
    for count, (micros, extra) in zip(COUNTS, costs, strict=True):
        print(f"{make.__name__:7}{count:>11,} {micros:5.1f} us {extra:5.0f} B a record", flush=True)
    return all(last <= MOST_GROWTH * first for first, last in zip(costs[0], costs[-1], strict=True))


def peak_of_tree(*arguments):
    """Proportional set sizes, so that a shared page counts once."""
    root, peak = psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL), 0
    while root.poll() is None:
        total = 0
        for process in (root, *descendants(root)):
            try:
                total += process.memory_full_info().pss
            except psutil.Error:
                continue
        peak = max(peak, total)
        time.sleep(0.05)
    assert root.returncode == 0
    return peak


def holds_no_extra_copy():
    plain = peak_of_tree("-c", PLAIN_LOOP)
    ours = peak_of_tree("-m", "loaderdoctor", "check", "tools.bench_scale:Gigabyte")
    print(f"1 GB: a plain spawn loop peaks at {plain / 1e9:.1f} GB, check at {ours / 1e9:.1f} GB")
    return ours < plain + 1e9


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.exit(not all([is_linear(dict), is_linear(Record), holds_no_extra_copy()]))
