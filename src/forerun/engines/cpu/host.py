"""The cores and the memory that this process may really use."""

import os
import platform
import re
import sys
from pathlib import Path


def _text(path: Path) -> str:
    """A file of the kernel's, or nothing where this system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(pattern: str, *paths: Path) -> list[int]:
    return [int(found) for path in paths for found in re.findall(pattern, _text(path), re.MULTILINE)]


def _groups(root: Path) -> list[Path]:
    """This process's control group and those above it, each of which may set a limit."""
    own = Path("".join(re.findall(r"^0::/(.*)", _text(root / "proc/self/cgroup"), re.MULTILINE)))
    return [root / "sys/fs/cgroup" / group for group in (own, *own.parents)]


def usable_cores(root: Path = Path("/")) -> int:
    """Within the affinity mask and the container's quota: a throttled worker stalls every pass."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _groups(root):
        files = group / "cpu.max", group / "cpu/cpu.cfs_quota_us", group / "cpu/cpu.cfs_period_us"
        match _numbers(r"-?\d+", *files):
            case [quota, period] if quota > 0:
                limits.append(max(1, quota // period))
    return min(limits)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping, within the container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [1024 * size for size in _numbers(r"^MemAvailable: +(\d+)", root / "proc/meminfo")]
    for group in _groups(root):
        used = sum(
            _numbers(r"^(?:anon|total_rss) (\d+)", group / "memory.stat", group / "memory/memory.stat")
        )
        files = group / "memory.max", group / "memory/memory.limit_in_bytes"
        limits += [limit - used for limit in _numbers(r"\d+", *files)]
    return min(limits)


def cpu_name() -> str:
    names: list[str] = re.findall(r"model name\s*: (.*)", _text(Path("/proc/cpuinfo")))
    return names[0] if names else platform.machine()
