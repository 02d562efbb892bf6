"""Looks at what could spoil a measurement on this machine."""

import os
from dataclasses import dataclass

from gradmark.model.environment import Environment
from gradmark.system import hardware

BUSY = 0.25  # load per CPU


@dataclass(frozen=True)
class Observation:
    topic: str
    fact: str
    advice: str | None = None


def observe(environment: Environment) -> list[Observation]:
    cpus, governor = len(hardware.usable_cpus()), environment.get("cpu_governor")
    load, quota = os.getloadavg()[0], hardware.cpu_quota()
    versions = (
        f"{name} {environment.get(name, 'absent')}" for name in ("python", "torch", "numba")
    )
    return [
        Observation("software", ", ".join(versions)),
        Observation(
            "compiler",
            environment.compiler or "none found",
            None if environment.compiler else "Install g++ or set CXX; C++ cases are skipped.",
        ),
        Observation("cpu", f"{environment.cpu}, {cpus} usable, {environment['memory']}"),
        Observation("devices", ", ".join(filter(None, ["cpu", environment.gpu]))),
        Observation(
            "governor",
            governor or "not exposed, as on most virtual machines",
            None
            if governor in (None, "performance")
            else "The clock follows the load. Run `sudo cpupower frequency-set -g performance`.",
        ),
        Observation(
            "load",
            f"{load:.2f} over the last minute",
            "Other work is running. Paired verdicts hold, but more will be inconclusive."
            if load > BUSY * (os.cpu_count() or 1)
            else None,
        ),
        Observation(
            "container",
            f"limited to {quota:g} CPUs" if quota else "no CPU quota",
            f"A quota pauses processes mid-sample. Use at most {max(int(quota), 1)} thread(s), "
            "or give the container whole cores with --cpuset-cpus."
            if quota and quota < cpus
            else None,
        ),
        Observation(
            "allocator",
            environment.get("libc", "not glibc"),
            None if hardware.has_glibc() else "Only glibc's can be pinned, so timings spread more.",
        ),
    ]
