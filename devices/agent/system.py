"""Memory and processor readings. On Linux they do not use psutil, which a 32-bit board may lack."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

LINUX = sys.platform == "linux"
MB = 1e6
# For cgroup v2 and v1: the directory, the limit file, the usage file, and the prefix of the keys in memory.stat.
CGROUP_MEMORY_FILES = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class MemoryUsage(NamedTuple):
    """One process's memory, in MB."""

    resident: float
    peak: float | None
    swapped: float | None


def read_text(path: str) -> str | None:
    """Return the text of a small system file, or None if it is unreadable."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip("\0\n ")
    except OSError:
        return None


def read_fields(path: str, separator: str = ":") -> dict[str, str]:
    pairs = (line.partition(separator) for line in (read_text(path) or "").splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def import_psutil() -> Any:
    import psutil

    return psutil


def _parse_mb(kibibytes: str) -> float:
    return int(kibibytes.split()[0]) * 1024 / MB


def get_memory_usage(pid: int) -> MemoryUsage:
    if LINUX:  # VmHWM, since ru_maxrss is inherited from the parent
        status = read_fields(f"/proc/{pid}/status")
        resident, peak, swapped = (_parse_mb(status.get(key, "0")) for key in ("VmRSS", "VmHWM", "VmSwap"))
        return MemoryUsage(resident, peak or None, swapped)
    try:
        info = import_psutil().Process(pid).memory_info()
    except import_psutil().Error:
        return MemoryUsage(0.0, None, None)
    return MemoryUsage(info.rss / MB, info.peak_wset / MB if hasattr(info, "peak_wset") else None, None)


def get_own_peak_mb() -> float:
    peak = get_memory_usage(os.getpid()).peak
    if peak is not None:
        return peak
    import resource  # macOS, where ru_maxrss is in bytes

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB


def get_nonresident_mb(paths: Iterable[str]) -> float:
    """Return the MB of `paths` that this process has memory-mapped but that are not resident. Linux only."""
    suffixes = tuple(" " + os.path.realpath(path) for path in paths)
    if not suffixes:
        return 0.0
    nonresident_mb, is_selected = 0.0, False
    for line in (read_text("/proc/self/smaps") or "").splitlines():
        key, _, value = line.partition(" ")
        if not key.endswith(":"):  # the header line of a mapping, which ends with its path
            is_selected = line.endswith(suffixes)
        elif is_selected and key in ("Size:", "Rss:"):
            nonresident_mb += _parse_mb(value) if key == "Size:" else -_parse_mb(value)
    return nonresident_mb


def can_fork() -> bool:
    """Return True on Linux, unless EDGE_BENCH_FORK is 0. System libraries of macOS are unsafe after a fork."""
    return LINUX and os.environ.get("EDGE_BENCH_FORK") != "0"


def count_own_threads() -> int | None:
    try:
        return len(os.listdir("/proc/self/task"))
    except OSError:
        return None


def count_major_faults() -> int:
    """Return the number of page faults of this process that required disk I/O."""
    if not LINUX:
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def get_system_memory() -> tuple[float, float]:
    """Return the total and the available memory in MB. A container's limit bounds the available memory."""
    if not LINUX:
        machine = import_psutil().virtual_memory()
        return machine.total / MB, machine.available / MB
    info = read_fields("/proc/meminfo")
    total, available = _parse_mb(info["MemTotal"]), _parse_mb(info["MemAvailable"])
    for directory, limit_file, usage_file, prefix in CGROUP_MEMORY_FILES:
        limit = read_text(f"{directory}/{limit_file}") or ""
        if limit.isdigit():
            counters = read_fields(f"{directory}/memory.stat", " ")
            # Usage includes the page cache, which the kernel reclaims on demand.
            cache_bytes = sum(int(counters.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
            used_bytes = max(0, int(read_text(f"{directory}/{usage_file}") or 0) - cache_bytes)
            available = min(available, max(0, int(limit) - used_bytes) / MB)
    return total, available


def count_usable_cores() -> int:
    """Return the number of physical cores, bounded by the CPU affinity and a container's quota."""
    if not LINUX:
        return import_psutil().cpu_count(logical=False) or os.cpu_count() or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({read_text(topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    cgroup_v1_limit = " ".join(read_text(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") or "" for name in ("quota", "period"))
    quota, _, period = (read_text("/sys/fs/cgroup/cpu.max") or cgroup_v1_limit).partition(" ")
    return max(1, min(cores, int(quota) // int(period))) if quota.isdigit() else cores


def get_busy_seconds() -> float | None:
    """Return the CPU time used since boot on the cores of the affinity mask, including steal time."""
    if not LINUX:
        times = import_psutil().cpu_times()
        return float(times.user + times.system)
    cpu_names = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    rows = [line.split() for line in (read_text("/proc/stat") or "").splitlines()]
    ticks = [sum(map(int, row[1:4] + row[6:9])) for row in rows if row[0] in cpu_names]  # all but idle and iowait
    return sum(ticks) / os.sysconf("SC_CLK_TCK") if ticks else None
