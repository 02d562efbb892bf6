"""Imports op files and describes what they register. This runs in workers."""

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter

import gradmark.ops
from gradmark.model.case import Params
from gradmark.model.catalogue import ImplementationEntry, OpEntry, OpFile
from gradmark.model.op import Op, created_ops, keyword_names
from gradmark.project import isolation
from gradmark.project.layout import Project


def enter_project(project: Project, watches: bool = False) -> None:
    """Make the project's ops importable, and whatever they import from it."""
    if project.copy_of:
        isolation.Redirector(*project.copy_of).install(watches)
    sys.path[:0] = [str(project.root), str(project.root / "src")]
    importlib.invalidate_caches()
    if project.is_gradmark:
        gradmark.ops.__path__[:] = [str(project.root / "ops")]
    elif not (project.root / "ops" / "__init__.py").is_file():
        # As a namespace package, the folder would lose to an installed package named ops.
        spec = importlib.machinery.ModuleSpec("ops", None, is_package=True)
        spec.submodule_search_locations = [str(project.root / "ops")]
        sys.modules["ops"] = importlib.util.module_from_spec(spec)


def import_file(file: OpFile) -> None:
    if not file.is_loose or file.module in sys.modules:
        module = importlib.import_module(file.module)
        if file.function and callable(named := attrgetter(file.function)(module)):
            _call_once(named)
        return
    # A file outside ops/, named on the command line. It imports its neighbours as a script does.
    source = file.path / "__init__.py" if file.path.is_dir() else file.path
    spec = importlib.util.spec_from_file_location(file.module, source)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file")
    sys.path.append(str(file.path.parent))
    sys.modules[file.module] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


@functools.cache
def _call_once(register: Callable[[], object]) -> None:
    register()


def find_op(name: str, files: Iterable[OpFile]) -> Op:
    for file in files:
        import_file(file)
    return next(op for op in reversed(created_ops) if op.name == name)


class Scanner:
    """Imports files one by one, and credits each op and implementation to the first to add it."""

    def __init__(self, project: Project) -> None:
        enter_project(project, watches=True)
        self._defined_in: dict[tuple[Op, str | None], OpFile] = {}

    def scan(self, file: OpFile) -> None:
        import_file(file)
        for op in created_ops:
            for implementation in (None, *op.implementations):
                self._defined_in.setdefault((op, implementation), file)
            first = next(other for other in created_ops if self._clashes(other, op))
            if first is not op:
                raise ValueError(f"op {op.name!r} is already in {self._defined_in[first, None]}")

    def entries(self) -> dict[str, OpEntry]:
        return {op.name: self._entry(op) for op in created_ops}

    def _clashes(self, first: Op, second: Op) -> bool:
        """Only within one kind. Precedence, lowest first: built-in, installed, project, loose."""
        files = self._defined_in[first, None], self._defined_in[second, None]
        kinds = {(file.is_built_in, file.is_own, file.is_loose) for file in files}
        return first.name == second.name and len(kinds) == 1

    def _entry(self, op: Op) -> OpEntry:
        reference_keywords, takes_any = keyword_names(op.reference)
        implementations = {
            name: ImplementationEntry(
                name,
                self._defined_in[op, name],
                implementation.devices,
                implementation.dtypes,
                implementation.missing_packages(),
                implementation.third_party,
                dict(implementation.waive),
                implementation.aliases,
            )
            for name, implementation in op.implementations.items()
        }
        return OpEntry(
            op.name,
            self._defined_in[op, None],
            op.gradient,
            op.shapes,
            # Through JSON, because the main process cannot unpickle torch's or the project's types.
            tuple(Params(json.loads(Params(params).text)) for params in op.params),
            None if takes_any else (reference_keywords | keyword_names(op.inputs)[0]) - {"shape"},
            implementations,
            op.dims,
            op.aliases,
        )
