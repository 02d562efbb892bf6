"""Compiles C++ on first use, for the machine it runs on, and caches the result."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from gradmark.model.errors import BuildError
from gradmark.system.caches import extension_cache
from gradmark.system.compiler import Compiler, find_compiler
from gradmark.system.hardware import cpu_features, cpu_model

PathName = str | os.PathLike[str]
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_loaded: dict[Path, Any] = {}


def load_extension(
    name: str, sources: PathName | Iterable[PathName], *, flags: Sequence[str] = ()
) -> Any:
    """Build a C++ extension unless it is cached, and load it.

    Args:
        name: A C identifier. The sources see it as `TORCH_EXTENSION_NAME`.
        sources: The files to compile. Headers beside them or under a `-I` flag are followed.
        flags: More compiler and linker flags.

    Returns:
        The module, if the sources use `PYBIND11_MODULE`. Otherwise `torch.ops.<name>`, for
        sources that use `STABLE_TORCH_LIBRARY` or `TORCH_LIBRARY`.

    Raises:
        UnavailableError: There is no compiler.
        BuildError: The build failed. The message holds the compiler's.
    """
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"an extension's name must be a C identifier, not {name!r}")
    if isinstance(flags, str):
        raise TypeError(f"flags takes a list, such as [{flags!r}]")
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    paths = [Path(source).resolve() for source in listed]
    for path in paths:
        if not path.is_file():
            raise BuildError(f"extension {name}: there is no file {path}")
    compiler = find_compiler()
    texts = _read_with_headers(paths, flags)
    is_module = any(b"PYBIND11_MODULE" in text for text in texts)
    library = extension_cache() / f"{name}-{_build_key(compiler, flags, texts)}.so"
    if library not in _loaded:
        if not library.exists():
            _build(library, _command(name, compiler, paths, flags, is_module), name)
        _loaded[library] = _open(library, name, is_module)
    return _loaded[library]


def _read_with_headers(sources: list[Path], flags: Sequence[str]) -> list[bytes]:
    """The text of the sources and of every header of the user's that they reach."""
    folders = [
        Path(flag[2:] or following)
        for flag, following in zip(flags, [*flags[1:], ""], strict=False)
        if flag.startswith("-I")
    ]
    texts: dict[Path, bytes] = {}
    pending = list(sources)
    while pending:
        path = pending.pop()
        if path in texts:
            continue
        texts[path] = path.read_bytes()
        for header in map(os.fsdecode, _INCLUDE.findall(texts[path])):
            candidates = (folder / header for folder in (path.parent, *folders))
            pending += [candidate.resolve() for candidate in candidates if candidate.is_file()]
    return list(texts.values())


def _build_key(compiler: Compiler, flags: Sequence[str], texts: list[bytes]) -> str:
    torch_build = (torch.__version__, torch.version.git_version, sys.implementation.cache_tag)
    # Headers count by their text, so that a copy of a project in another folder is not built again.
    others = tuple(flag for flag in flags if not flag.startswith("-I"))
    parts = (compiler, others, cpu_model(), cpu_features(), torch_build, texts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _command(
    name: str, compiler: Compiler, sources: list[Path], flags: Sequence[str], is_module: bool
) -> list[str]:
    home = Path(torch.__file__).parent
    includes = [
        home / "include",
        home / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch", *(["-ltorch_python"] if is_module else [])]
    return [
        *compiler.command,
        *compiler.flags,
        "-shared",
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
        f"-DTORCH_EXTENSION_NAME={name}",
        *(f"-isystem{folder}" for folder in includes),
        *map(str, sources),
        *flags,
        f"-L{home / 'lib'}",
        *libraries,
    ]


def _build(library: Path, command: list[str], name: str) -> None:
    """Build aside, then rename. The system releases the lock if this process is killed."""
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if library.exists():
                return
            with tempfile.TemporaryDirectory(dir=library.parent, prefix="building-") as folder:
                built = Path(folder) / library.name
                done = subprocess.run(
                    [*command, "-o", str(built)], capture_output=True, text=True, errors="replace"
                )
                if done.returncode:
                    raise BuildError(f"extension {name} did not compile:\n{done.stderr.strip()}")
                built.replace(library)
    except OSError as error:
        raise BuildError(
            f"extension {name}: cannot build in {library.parent} ({error.strerror}); "
            "set GRADMARK_CACHE to a writable folder"
        ) from None


def _open(library: Path, name: str, is_module: bool) -> Any:
    try:
        if not is_module:
            torch.ops.load_library(str(library))
            return getattr(torch.ops, name)
        spec = importlib.util.spec_from_file_location(name, library)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (OSError, ImportError) as error:
        library.unlink(missing_ok=True)  # a damaged file is built again on the next use
        raise BuildError(f"extension {name} did not load: {error.__cause__ or error}") from None
