"""The cores and the memory that this process may really use."""

import contextlib
import math
import os
import platform
import sys
from pathlib import Path


def _numbers(root: Path, *files: str) -> list[int]:
    """The numbers in these files of the kernel's, or none if one is missing or says "max"."""
    try:
        return [int(word) for file in files for word in (root / file).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores(root: Path = Path("/")) -> int:
    """Within the affinity mask and the container's quota: a throttled worker stalls every pass."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cgroup = root / "sys/fs/cgroup"
    match _numbers(cgroup, "cpu.max") or _numbers(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period] if quota > 0:
            return max(1, min(cores, math.floor(quota / period)))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping, and no more than the container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        lines = (root / "proc/meminfo").read_text().splitlines()
        limits += [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        limits += _numbers(root / "sys/fs/cgroup", file)
    return min(limits)


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
