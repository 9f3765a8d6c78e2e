"""What a loader's processes use: memory, disk and CPU."""

import os
import shutil
from contextlib import suppress
from typing import NamedTuple

import psutil

from loaderdoctor.machine.limits import SHARED_MEMORY
from loaderdoctor.probe.runtime.reaping import UNREADABLE


class Counters(NamedTuple):
    disk_bytes: int | None
    our_cpu_seconds: float
    machine_cpu_seconds: float


def _machine_cpu_seconds() -> float:
    """Time that the cores we may use have spent on anything."""
    times = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    busy = ("user", "nice", "system", "steal")
    return sum(
        getattr(times[core], kind, 0.0) for core in ours if core < len(times) for kind in busy
    )


def read_counters(processes: list[psutil.Process]) -> Counters:
    disk = 0 if hasattr(psutil.Process, "io_counters") else None
    cpu = 0.0
    for process in processes:
        with suppress(*UNREADABLE):
            cpu += sum(process.cpu_times()[:4])
            if disk is not None:
                disk += process.io_counters().read_bytes
    return Counters(disk, cpu, _machine_cpu_seconds())


def shared_memory_used() -> int:
    return shutil.disk_usage(SHARED_MEMORY).used if SHARED_MEMORY.is_dir() else 0


def private_bytes(processes: list[psutil.Process]) -> int:
    """Summing resident sizes instead would count shared pages once for each process."""
    total = 0
    for process in processes:
        with suppress(*UNREADABLE):
            try:
                total += process.memory_full_info().uss
            except psutil.AccessDenied:  # macOS tells only root; spawned workers share little.
                total += process.memory_info().rss
    return total
