"""Datasets that import no framework. A sample holds its own index, so that a loop can judge it."""

import os
import signal
import threading
import time

import numpy as np

from fixtures.scratch import scratch_file

ROWS = 64
BAD = 21
SAMPLE_SECONDS = 0.05
"""Long enough that a framework's own work on a sample hardly lowers the known rate."""


class Rows:
    def __len__(self):
        return ROWS

    def value(self, index):
        return index

    def __getitem__(self, index):
        return np.full(4, self.value(int(index)), np.float32), np.array(index)


class Steady(Rows):
    def __len__(self):
        return 1_000_000

    def value(self, index):
        time.sleep(SAMPLE_SECONDS)
        return index


class Raises(Rows):
    def value(self, index):
        return 1 / (index - BAD)


class Crashes(Rows):
    def value(self, index):
        if index == BAD:
            os.kill(os.getpid(), signal.SIGSEGV)
        return index


class Ragged(Rows):
    def __getitem__(self, index):
        return np.zeros(4 + (index == BAD), np.float32), np.array(index)


class SharedFile(Rows):
    def __init__(self):
        (path := scratch_file("rows.bin")).write_bytes(bytes(range(ROWS)))
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def value(self, index):
        self.file.seek(index)
        time.sleep(0.003)
        return (self.file.read(1) or [-1])[0]


class OwnGenerator(Rows):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def value(self, index):
        return self.rng.random()


class GlobalGenerator(Rows):
    def value(self, index):
        return np.random.rand()


class HeldLock(Rows):
    """A thread holds the lock whenever no sample is being read in its own process."""

    def __init__(self):
        self.lock, self.asked, held = threading.Lock(), threading.Event(), threading.Event()

        def refresh():
            with self.lock:
                held.set()
                self.asked.wait()

        threading.Thread(target=refresh, daemon=True).start()
        held.wait()

    def value(self, index):
        self.asked.set()
        with self.lock:
            return index


class OneBuffer(Rows):
    def __init__(self):
        self.buffer = np.zeros(4, np.float32)

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer, np.array(index)


class WithLambda(Rows):
    def __init__(self):
        self.value = lambda index: index


class WithGenerator(Rows):
    def __init__(self):
        self.names = (str(number) for number in range(ROWS))
