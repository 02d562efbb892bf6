"""Describes the machine and the software that a run was measured with."""

import hashlib
import importlib.metadata
import os
import platform
import re
from contextlib import suppress

import torch

import gradmark
from gradmark.model.environment import Environment, Facts
from gradmark.model.errors import UnavailableError
from gradmark.system import hardware
from gradmark.system.compiler import find_compiler

# Only these variables are recorded: any other may hold a secret.
_VARIABLES = (
    "OMP_WAIT_POLICY",
    "OMP_PROC_BIND",
    "GOMP_SPINCOUNT",
    "NUMBA_THREADING_LAYER",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
)


def describe_environment(devices: Facts) -> Environment:
    """`devices` is what the accelerators say of themselves."""
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    parts = {
        "cpu": hardware.cpu_model(),
        "cpus": str(len(hardware.usable_cpus())),
        "memory": f"{memory_gib:.0f} GiB",
        "gpu": devices.get("gpu", ""),
    }
    fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:6]
    facts = {
        # Named after the hardware, because a host name may name a person, and changes on CI.
        "machine": f"{platform.machine()}-{fingerprint}",
        **parts,
        **devices,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cpu_governor": hardware.cpu_governor(),
        "system": f"{platform.system()} {platform.release()}",
        "libc": " ".join(platform.libc_ver()).strip(),
        "allocator": hardware.preloaded_allocator(),
        "python": platform.python_version(),
        "gradmark": gradmark.__version__,
        "torch": str(torch.__version__),
        "torch_threading": _threading_backend(),
        **{name: os.environ.get(name) for name in _VARIABLES},
    }
    for package in ("numpy", "numba", *(["triton"] if "gpu" in devices else [])):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    with suppress(UnavailableError):
        compiler = find_compiler()
        facts |= {"compiler": compiler.version, "compiler_flags": " ".join(compiler.flags)}
    return Environment({name: value for name, value in facts.items() if value})


def _threading_backend() -> str | None:
    found = re.search(r"ATen parallel backend: (.*)", torch.__config__.parallel_info())
    return found[1] if found else None
