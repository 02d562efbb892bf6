"""Keeps a revision's worker from importing the user's working tree, as an editable install would.

This runs in workers.
"""

import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

_ENGINE = Path(__file__).resolve().parents[1]


class Redirector:
    """An import finder: whatever the others find in the working tree, it takes from the copy."""

    def __init__(self, tree: Path, copy: Path) -> None:
        self._tree, self._copy = tree, copy
        self._executed: set[str] = set()

    def install(self, watches: bool) -> None:
        sys.path[:] = [str(self._counterpart(entry) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)
        # torch keys its own extension cache by name alone.
        os.environ["TORCH_EXTENSIONS_DIR"] = str(self._copy.with_name("torch-extensions"))
        if watches:
            self._watch()

    def _watch(self) -> None:
        """Also note files that are run or loaded by their path. Too slow for a timed worker."""

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            if event in ("exec", "ctypes.dlopen"):
                self._executed.add(str(getattr(arguments[0], "co_filename", arguments[0])))

        sys.addaudithook(note)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        moved = self._counterpart(spec.origin) if spec and spec.origin else None
        return (
            importlib.util.spec_from_file_location(name, moved)
            if moved and moved.exists()
            else spec
        )

    def imports_from_elsewhere(self, with_installs: bool) -> list[str]:
        """Files that were still loaded from the working tree, or from an install of it."""
        modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        files = {str(module.get("__file__")) for module in modules} | self._executed
        found = [
            str(Path(file).relative_to(self._tree))
            for file in files
            if self._is_in_working_tree(file)
        ]
        return sorted([*found, *(files & self._installed_files() if with_installs else ())])

    def _is_in_working_tree(self, file: str) -> bool:
        if not file.startswith(f"{self._tree}/") or "/site-packages" in file:
            return False
        others = (_ENGINE, self._copy, Path(sys.prefix), Path(sys.base_prefix))
        within = (each for each in others if not self._tree.is_relative_to(each))
        return not any(Path(file).is_relative_to(each) for each in within)

    def _counterpart(self, file: str) -> Path | None:
        real = os.path.realpath(file)
        is_ours = self._is_in_working_tree(f"{real}/")
        return self._copy / Path(real).relative_to(self._tree) if is_ours else None

    def _installed_files(self) -> set[str]:
        """What `pip install .` has copied out of the working tree."""
        files = set()
        for distribution in importlib.metadata.distributions():
            source = json.loads(distribution.read_text("direct_url.json") or "{}")
            folder = Path(unquote(urlparse(source.get("url", "")).path))
            is_copy = "dir_info" in source and not source["dir_info"].get("editable")
            if is_copy and folder.is_relative_to(self._tree) and distribution.name != "gradmark":
                files |= {str(file.locate()) for file in distribution.files or ()}
        return files


def imports_from_elsewhere(with_installs: bool = True) -> str | None:
    """An error message if any of the project's code has come from outside this revision."""
    redirectors = [each for each in sys.meta_path if isinstance(each, Redirector)]
    if files := [
        file for each in redirectors for file in each.imports_from_elsewhere(with_installs)
    ]:
        return (
            f"{', '.join(files[:5])} came from the working tree or an install of it, not from the "
            "revision, so both sides would run the same code; commit it, import it relative to "
            "the project, or have a `build` command make it"
        )
    return None
