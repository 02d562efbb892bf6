"""Where a project keeps its ops and suites, and where the built-in ones are."""

import zlib
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from gradmark.model.catalogue import OpFile
from gradmark.model.errors import GradmarkError
from gradmark.system.secrets import redacted

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds ops/ and suites/ inside the package; a checkout, at its top level.
BUILT_IN_ROOT = PACKAGE if (PACKAGE / "ops" / "_common").is_dir() else PACKAGE.parents[1]


@dataclass(frozen=True)
class Project:
    root: Path
    copy_of: tuple[Path, Path] | None = None  # for a revision: the working tree's top, and its own

    @property
    def is_gradmark(self) -> bool:
        """In a checkout of gradmark itself, the project's ops are the built-in ones."""
        return all((self.root / folder).is_dir() for folder in ("src/gradmark", "ops/_common"))

    @property
    def built_in_root(self) -> Path:
        return self.root if self.is_gradmark else BUILT_IN_ROOT

    def op_files(self) -> list[OpFile]:
        """The project's come last, so that it can extend or replace the others' ops."""
        files = _op_files(self.built_in_root / "ops", "gradmark.ops") + _installed_op_files()
        return files if self.is_gradmark else files + _op_files(self.root / "ops", "ops")

    def op_files_at(self, path: Path, label: str) -> list[OpFile]:
        """The op files that a path names: one file or package, or a folder of them."""
        if not path.exists():
            raise GradmarkError(f"{label}: no such file")
        path = path.resolve()
        known = [
            file
            for file in self.op_files()
            if path.is_relative_to(file.path.resolve()) or path == file.path.parent.resolve()
        ]
        if known:
            return known
        is_folder = path.is_dir() and not (path / "__init__.py").is_file()
        paths = [file.path for file in _op_files(path, "")] if is_folder else [path]
        # Named after the whole path, so that it stands in for no module of its own name.
        return [OpFile(f"loose_{zlib.crc32(bytes(each)):08x}", each) for each in paths]

    def relative(self, text: str) -> str:
        return text.removeprefix(f"{self.root}/")

    def scrubbed(self, text: str) -> str:
        """The text, fit to store: no secrets, and paths relative to the project or to home."""
        text = redacted(text)
        folders = [(folder, "") for folder in (self.root, *(self.copy_of or ()))]
        for folder, short in (*folders, (Path.home(), "~/")):
            text = text.replace(f"{folder}/", short) if folder.name else text
        return text.encode(errors="backslashreplace").decode()

    def own_suites(self) -> dict[str, Path]:
        return {} if self.is_gradmark else _suites(self.root)

    def suites(self) -> dict[str, Path]:
        return _suites(self.built_in_root) | self.own_suites()


def _op_files(folder: Path, package: str) -> list[OpFile]:
    return [
        OpFile(f"{package}.{path.stem}", path)
        for path in sorted(folder.glob("[!_.]*"))
        if path.suffix == ".py" or (path / "__init__.py").is_file()
    ]


def _installed_op_files() -> list[OpFile]:
    """From entry points, which are only read here. Workers import them."""
    files = []
    for entry in sorted(entry_points(group="gradmark.ops"), key=lambda entry: entry.value):
        module, _, function = (part.strip() for part in entry.value.partition(":"))
        stem = Path(str(entry.dist.locate_file(module.replace(".", "/"))) if entry.dist else module)
        path = stem if stem.is_dir() else Path(f"{stem}.py")
        files.append(
            OpFile(module, path, entry.dist.name if entry.dist else module, function or None)
        )
    return files


def _suites(root: Path) -> dict[str, Path]:
    paths = sorted((root / "suites").glob("[!.]*"))
    return {path.stem: path for path in paths if path.suffix.casefold() == ".toml"}
