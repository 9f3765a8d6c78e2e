"""Cores and memory that this process may really use, which a container may cap.

Any process may use it.
"""

import os
import shutil
import sys
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
SHARED_MEMORY = Path("/dev/shm")


def _words(file: Path) -> list[str]:
    """The words in a file, or none if it cannot be read."""
    try:
        return file.read_text().split()
    except OSError:
        return []


def _statistics(file: Path) -> dict[str, str]:
    """The values in a cgroup file that has a name and a value on each line."""
    words = _words(file)
    return dict(zip(words[::2], words[1::2], strict=False))


def _cgroup_folders(controller: str, root: Path) -> list[Path]:
    """Our own group and its ancestors, in the layouts of cgroup v2 and v1: any may set a limit."""
    groups = {Path()}
    for line in _words(Path("/proc/self/cgroup")):
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {group, *group.parents}
    return [mount / group for mount in (root, root / controller) for group in groups]


def allowed_cores() -> list[int]:
    """The numbers of the cores that this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0) if affinity else range(os.cpu_count() or 1))


def _quota(folder: Path) -> float | None:
    """How many cores' worth of time a cgroup may use, or None if it has no quota."""
    words = _words(folder / "cpu.max") or (
        _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
    )
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None


def usable_cores(root: Path = CGROUP_ROOT) -> float:
    """The number of allowed cores, or the tightest cgroup quota if that is less."""
    quotas = [_quota(folder) for folder in _cgroup_folders("cpu", root)]
    return min([len(allowed_cores()), *(quota for quota in quotas if quota)])


def _memory_caps(root: Path) -> list[tuple[int, int]]:
    """Each cgroup's limit and its use, less the page cache that the kernel would give back."""
    caps = []
    for folder in _cgroup_folders("memory", root):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            held = _statistics(folder / "memory.stat")
            used = sum(int(held.get(name, 0)) for name in ("anon", "shmem", "total_rss"))
            caps.append((int(limit[0]), used))
    return caps


def total_memory(root: Path = CGROUP_ROOT) -> int:
    """The bytes of memory of the machine, or the tightest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_caps(root))])


def available_memory(root: Path = CGROUP_ROOT) -> int:
    """The bytes that can still be taken, before the machine or a cgroup runs out."""
    left = (limit - used for limit, used in _memory_caps(root))
    return min([psutil.virtual_memory().available, *left])


def shared_memory_size() -> int | None:
    """The bytes that /dev/shm can hold, or None where shared memory has no size of its own."""
    if not SHARED_MEMORY.is_dir():
        return None
    return shutil.disk_usage(SHARED_MEMORY).total or None


def descriptor_limit() -> int | None:
    """How many files this process may have open, or None if there is no limit."""
    if sys.platform == "win32":
        return None
    limit = os.sysconf("SC_OPEN_MAX")
    return None if limit < 0 else limit


def group_cpu_seconds(root: Path = CGROUP_ROOT) -> float | None:
    """The CPU seconds spent of the quota, by us and others in the container. None without one."""
    for folder in sorted(_cgroup_folders("cpu", root), key=lambda group: -len(group.parts)):
        if _quota(folder):
            if microseconds := _statistics(folder / "cpu.stat").get("usage_usec"):
                return int(microseconds) / 1e6
            if nanoseconds := _words(folder / "cpuacct.usage"):
                return int(nanoseconds[0]) / 1e9
    return None


def throttled_seconds(root: Path = CGROUP_ROOT) -> float:
    """For how long a cgroup has been held back because its quota was used up. 0 without one."""
    totals = [0.0]
    for folder in filter(_quota, _cgroup_folders("cpu", root)):
        counters = _statistics(folder / "cpu.stat")
        totals.append(int(counters.get("throttled_usec", 0)) / 1e6)
        totals.append(int(counters.get("throttled_time", 0)) / 1e9)
    return max(totals)
