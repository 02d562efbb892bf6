"""The C++ compiler, and the flags that every extension is built with."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass

from gradmark.model.errors import UnavailableError


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    flags: tuple[str, ...]


def find_compiler() -> Compiler:
    """The compiler that CXX names, or else the first on the PATH."""
    named = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        path = shutil.which(name)
        if path and (version := _version(path, *options)):
            return Compiler((path, *options), version, _flags(version))
    cause = f"CXX={named[0]} does not run" if named else "none of c++, g++, clang++ is on the PATH"
    raise UnavailableError(f"no C++ compiler: {cause}")


@functools.cache
def _version(*command: str) -> str | None:
    try:
        done = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.partition("\n")[0]


def _flags(version: str) -> tuple[str, ...]:
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    # torch's Linux wheels use GCC's OpenMP runtime; clang would bring a second one.
    openmp = "-fopenmp-simd" if "clang" in version else "-fopenmp"
    extra = shlex.split(os.environ.get("GRADMARK_CXXFLAGS", ""))
    return (
        "-std=c++20",
        "-O3",
        native,
        "-fno-math-errno",
        "-fno-trapping-math",
        openmp,
        "-fPIC",
        *extra,
    )
