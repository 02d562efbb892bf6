"""Facts about this machine that need no torch."""

import ctypes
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


def cpu_quota(
    cgroup: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup"
) -> float | None:
    """The CPUs' worth of time that a container or a job may use, under cgroups 2 or 1."""
    texts = [read_system_file(f"{x}/cpu.max") or "" for x in _groups(cgroup, membership, "")]
    for folder in _groups(cgroup, membership, "cpu"):
        old = (read_system_file(f"{folder}/cpu.cfs_{x}_us") or "" for x in ("quota", "period"))
        texts.append(" ".join(old))
    pairs = (text.partition(" ")[::2] for text in texts)
    return min((int(a) / int(b) for a, b in pairs if a.isdigit() and b.isdigit()), default=None)


def memory_bytes(cgroup: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The machine's memory, or a container's or a job's share of it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = [f"{folder}/memory.max" for folder in _groups(cgroup, membership, "")]
    files += [f"{x}/memory.limit_in_bytes" for x in _groups(cgroup, membership, "memory")]
    limits = (read_system_file(file) or "" for file in files)
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _groups(cgroup: str, membership: str, controller: str) -> list[Path]:
    """This process's group and all above it, since each may set a limit. Version 2 names none."""
    lines = (line.split(":", 2) for line in (read_system_file(membership) or "").splitlines())
    own = Path(next((path for _, names, path in lines if controller in names.split(",")), "/"))
    return [Path(cgroup, controller, each.relative_to("/")) for each in (own, *own.parents)]


@functools.cache
def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@functools.cache
def preloaded_allocator() -> str | None:
    """The library that has taken the place of glibc's `malloc` in this process, if one has."""
    if not has_glibc():
        return None
    process = ctypes.CDLL(None)
    found = (ctypes.c_char_p * 4)()  # a Dl_info, whose first field is the file's name
    process.dladdr(process.malloc, found)
    name = Path(os.fsdecode(found[0] or b"")).name
    return (
        name.removeprefix("lib").partition(".")[0]
        if ".so" in name and not name.startswith(("libc.", "libc-"))
        else None
    )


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
