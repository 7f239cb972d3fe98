"""The host's CPU cores and page-aligned memory."""

import contextlib
import math
import mmap
import platform
import sys
from pathlib import Path

import numpy as np
import psutil

_HUGE_PAGE_BYTES = 2 << 20
_PADDING_BYTES = 64
"""Padding after an allocation. Inactive lanes read the start of a buffer, even an empty one."""


class HostMemory:
    """Zero-filled, page-aligned memory. Pages are committed on first access."""

    def __init__(self, nbytes: int, use_huge_pages: bool = False) -> None:
        use_huge_pages = use_huge_pages and nbytes >= _HUGE_PAGE_BYTES and sys.platform == "linux"
        size = nbytes + _PADDING_BYTES + _HUGE_PAGE_BYTES * use_huge_pages
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        mapping = np.frombuffer(pages, np.uint8)
        start = -mapping.ctypes.data % _HUGE_PAGE_BYTES if use_huge_pages else 0
        if use_huge_pages and sys.platform == "linux":
            with contextlib.suppress(OSError):  # Linux may be built without huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE_BYTES)
        self.bytes = mapping[start : start + nbytes]
        self.address: int = self.bytes.ctypes.data


def get_cpu_name() -> str:
    for line in _read_text("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def count_usable_cores() -> int:
    """Count the physical cores in this process's affinity mask, limited by its cgroup CPU quota."""
    logical = psutil.cpu_count() or 1
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(logical)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read_text(topology.format(cpu)) for cpu in allowed} - {""})
    if not cores:
        cores = math.ceil(len(allowed) * (psutil.cpu_count(logical=False) or logical) / logical)
    cgroup_v1 = (
        _read_text(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    )
    quota, period = _read_text("/sys/fs/cgroup/cpu.max").split() or cgroup_v1
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
