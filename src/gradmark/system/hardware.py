"""Facts about this machine that need no torch."""

import functools
import os
import platform
from pathlib import Path


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_model() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def cpu_features() -> str:
    return _cpu_info().get("flags") or _cpu_info().get("Features", "")


def cpu_governor() -> str | None:
    return read_system_file("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")


def cpu_quota(cgroup: str = "/sys/fs/cgroup") -> float | None:
    """The CPUs' worth of time that a container may use, under cgroups 2 or 1."""
    old = (
        read_system_file(f"{cgroup}/cpu/cpu.cfs_{name}_us") or "" for name in ("quota", "period")
    )
    quota, _, period = (read_system_file(f"{cgroup}/cpu.max") or " ".join(old)).partition(" ")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else None


def memory_bytes(cgroup: str = "/sys/fs/cgroup") -> int:
    """The machine's memory, or a container's share of it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = (f"{cgroup}/memory.max", f"{cgroup}/memory/memory.limit_in_bytes")
    limits = (read_system_file(file) or "" for file in files)
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


@functools.cache
def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def read_system_file(path: str) -> str | None:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return None


@functools.cache
def _cpu_info() -> dict[str, str]:
    first_cpu = (read_system_file("/proc/cpuinfo") or "").partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
