"""What `gradmark init` adds to a project. It makes new files, and only appends to old ones."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path

from gradmark.config.settings import read_settings, settings_table
from gradmark.project.layout import PACKAGE, Project
from gradmark.system.files import writing
from gradmark.system.text import decode_file

TEMPLATES = PACKAGE / "templates"
OP = "softsign"


def scaffold(root: Path) -> Iterator[tuple[str, str]]:
    """Yields what it did, and to which file."""
    # First, so that a broken pyproject.toml stops it before it has written anything.
    store = read_settings(Project(root)).store
    # Part of the example beside an op of the same name would replace that op, or break it.
    theirs = next((x for x in (f"ops/{OP}.py", f"ops/{OP}") if os.path.lexists(root / x)), None)
    if theirs:
        yield "kept", theirs
    else:
        for source in sorted(filter(Path.is_file, (TEMPLATES / OP).iterdir())):
            yield create_file(root, f"ops/{OP}/{source.name}", source.read_bytes())
        yield create_file(root, f"suites/{OP}.toml", (TEMPLATES / "suite.toml").read_bytes())
    yield _add_settings(root)
    yield _add_ignore_rules(root, store)


def _add_settings(root: Path) -> tuple[str, str]:
    path, block = root / "pyproject.toml", (TEMPLATES / "settings.toml").read_text("utf-8")
    if path.exists():
        if settings_table(path) is not None:
            return "kept", path.name
        try:
            tomllib.loads(f"{decode_file(path.read_bytes())}\n{block}")
        except ValueError:  # such as an inline `tool` table, which cannot be added to
            return "kept", path.name
    return _append(root, path.name, block)


def _add_ignore_rules(root: Path, store: Path) -> tuple[str, str]:
    path, rules = root / ".gitignore", ["__pycache__/"]
    if (root / store).resolve().parent.is_relative_to(root.resolve()):
        rules.append(f"/{(root / store).resolve().relative_to(root.resolve()).as_posix()}/")
    with writing(path):
        text = decode_file(path.read_bytes(), "replace") if path.exists() else ""
    present = {line.strip().removesuffix("*").strip("/") for line in text.splitlines()}
    missing = [rule for rule in rules if rule.strip("/") not in present]
    return _append(root, path.name, "\n".join(missing) + "\n") if missing else ("kept", path.name)


def create_file(root: Path, name: str, content: bytes) -> tuple[str, str]:
    path = root / name
    if os.path.lexists(path):
        return "kept", name
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    return "created", name


def _append(root: Path, name: str, text: str) -> tuple[str, str]:
    path = root / name
    if not path.exists():
        return create_file(root, name, text.encode())
    with writing(path):
        old = path.read_bytes()
        if b"\0" in old:  # UTF-16, which appended UTF-8 would corrupt
            return "kept", name
        gap = "" if not old else "\n" if old.endswith(b"\n") else "\n\n"
        with path.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in old else "\n") as file:
            file.write(gap + text)
    return "extended", name
