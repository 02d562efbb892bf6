"""The files that make up a project's code: to tell whether it has changed, and to ship it."""

import functools
import hashlib
import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from gradmark.model.errors import GradmarkError
from gradmark.project.git import Git, GitError
from gradmark.project.layout import Project

MAX_ARCHIVE_BYTES = 64 * 2**20
NEAR_FILES = 1000  # a folder with no code among this many files is taken for data
_CODE = {".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh", ".so", ".toml"}


@dataclass(frozen=True)
class ProjectArchive:
    """A project, zipped to be sent to a cluster's workers."""

    zipped: bytes
    origin: Path  # the working tree's project folder, which the copy must stand in for

    def unpack(self, folder: Path) -> Project:
        copy = folder.resolve() / "tree"
        copy.mkdir(parents=True)
        with zipfile.ZipFile(io.BytesIO(self.zipped)) as archive:
            for entry in archive.infolist():
                Path(archive.extract(entry, copy)).chmod(entry.external_attr >> 16 & 0o777)
        return Project(copy, copy_of=(self.origin, copy))


def code_digest(project: Project, store: Path) -> str:
    digest = hashlib.sha256()
    for root in dict.fromkeys([project.root, project.built_in_root / "ops"]):
        # Not git's list alone: a built library or a generated module is code too.
        for path in sorted({*_known_to_git(root, store), *_likely_code(root, store)}):
            if path.suffix.casefold() in _CODE:
                with suppress(OSError), path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
                    digest.update(bytes(path.relative_to(root)) + content)
    return digest.hexdigest()[:16]


def pack(project: Project, store: Path) -> ProjectArchive:
    """Hidden files, private keys, the store and what git ignores are left out."""
    root, origin = project.root, project.root
    if project.copy_of:
        tree, copy = project.copy_of
        paths, origin = list(_walk(root, store)), tree / root.relative_to(copy)
    else:
        paths = list(_known_to_git(root, store)) or list(_likely_code(root, store))
    sizes = {path: path.stat().st_size for path in paths if path.is_file() and not _is_key(path)}
    if sum(sizes.values()) > MAX_ARCHIVE_BYTES:
        largest = max(sizes, key=sizes.__getitem__).relative_to(root)
        raise GradmarkError(
            f"the project is too large to ship to a cluster (the limit is 64 MiB); its largest "
            f"file is {largest}, and what git ignores is left out"
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sizes:
            try:
                archive.write(path, path.relative_to(root))
            except (OSError, UnicodeError) as error:
                raise GradmarkError(f"cannot ship {path.relative_to(root)}: {error}") from None
    return ProjectArchive(buffer.getvalue(), origin)


def _is_key(path: Path) -> bool:
    """Such as the cluster's own TLS key, which may follow its certificates in one file."""
    if path.suffix.casefold() in _CODE:
        return False
    with suppress(OSError), path.open("rb") as file:
        return b"PRIVATE KEY-----" in file.read(2**16)
    return False


def _known_to_git(root: Path, store: Path) -> Iterator[Path]:
    try:
        names = Git(root).working_files()
    except GitError:
        return
    is_foreign = functools.cache(lambda folder: _is_foreign(root / folder, store))
    for name in names:
        if not name.name.startswith(".") and not any(map(is_foreign, name.parents[:-1])):
            # A submodule, or a link to a folder, is one name.
            yield from _walk(root / name, store) if (root / name).is_dir() else [root / name]


def _likely_code(root: Path, store: Path) -> Iterator[Path]:
    """The top folder's code, and its folders with code near their top. Others may be huge."""
    for entry in sorted(root.glob("[!.]*")):
        if not entry.is_dir():
            if entry.suffix.casefold() in _CODE:
                yield entry
        elif not _is_foreign(entry, store):
            near = islice(
                chain(entry.glob("*"), entry.glob("*/*"), entry.glob("*/*/*")), NEAR_FILES
            )
            if entry.name in ("ops", "src") or any(path.suffix in _CODE for path in near):
                yield from _walk(entry, store)


def _walk(top: Path, store: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(top, followlinks=True):
        above = {each.resolve() for each in (Path(folder), *Path(folder).parents)}  # links may loop
        inner = (Path(folder, name) for name in sorted(folders))
        folders[:] = [
            x.name for x in inner if not _is_foreign(x, store) and x.resolve() not in above
        ]
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _is_foreign(folder: Path, store: Path) -> bool:
    return (
        folder.name.startswith(".")
        or folder.name in ("__pycache__", "node_modules")
        or folder.resolve() == store.resolve()
        or is_an_environment(folder)
    )


def is_an_environment(folder: Path) -> bool:
    return any(map(os.path.exists, (folder / "pyvenv.cfg", folder / "conda-meta")))
