"""What the main process knows of the ops. It never imports them: a worker does, and reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from gradmark.model.aliases import Aliases
from gradmark.model.case import Case, Params
from gradmark.model.devices import device_kind
from gradmark.model.errors import unknown
from gradmark.model.op import Contract
from gradmark.model.shapes import Shape


@dataclass(frozen=True)
class OpFile:
    """A module or package that may register ops."""

    module: str
    path: Path
    package: str | None = None  # the installed distribution that offers it
    function: str | None = None  # in the module; calling it registers the ops

    @property
    def is_built_in(self) -> bool:
        return self.module.startswith("gradmark.")

    @property
    def is_loose(self) -> bool:
        """Outside ops/, and so known only when it is named."""
        return "." not in self.module and not self.package

    @property
    def is_own(self) -> bool:
        return not self.is_built_in and not self.package

    def __str__(self) -> str:
        if not self.is_own:
            return self.module
        return self.path.name if self.is_loose else f"ops/{self.path.name}"

    def mentions(self, name: str) -> bool:
        """Whether this file seems to define a name. A broken file can only be searched as text."""
        sources = self.path.rglob("*.py") if self.path.is_dir() else [self.path]
        quoted = (f'"{name}"'.encode(), f"'{name}'".encode())
        return self.path.stem == name or any(
            text in source.read_bytes() for source in sources if source.is_file() for text in quoted
        )


@dataclass(frozen=True)
class ImplementationEntry:
    name: str
    file: OpFile
    devices: tuple[str, ...] | None
    dtypes: tuple[str, ...] | None
    missing_packages: tuple[str, ...]
    third_party: bool
    waive: Mapping[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()

    def skip_reason(self, dtype: str, device: str) -> str | None:
        """Why it cannot run with this dtype and device, if it says so itself."""
        if self.missing_packages:
            return f"needs {', '.join(self.missing_packages)}, which is not installed"
        if self.devices is not None and not {device, device_kind(device)} & {*self.devices}:
            return f"runs on {', '.join(self.devices)} only"
        if self.dtypes is not None and dtype not in self.dtypes:
            return f"takes {', '.join(self.dtypes)} only"
        return None


@dataclass(frozen=True)
class OpEntry:
    name: str
    file: OpFile
    gradient: Contract
    shapes: tuple[Shape, ...]
    example_params: tuple[Params, ...]
    known_params: frozenset[str] | None  # None where the reference takes any keyword
    implementations: Mapping[str, ImplementationEntry]
    dims: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class BrokenFile:
    file: OpFile
    reason: str

    def __str__(self) -> str:
        return f"{self.file} failed to load: {self.reason}"


@dataclass(frozen=True)
class Catalogue:
    ops: Mapping[str, OpEntry] = field(default_factory=dict)
    broken: tuple[BrokenFile, ...] = ()

    @cached_property
    def aliases(self) -> Aliases:
        """A name that is in use again is no alias. A built-in op does not count as such a use."""
        taken = {op.name for op in self.ops.values() if not op.file.is_built_in}
        ops = {old: op.name for op in self.ops.values() for old in op.aliases if old not in taken}
        implementations = {
            op.name: {
                old: entry.name
                for entry in op.implementations.values()
                for old in entry.aliases
                if old not in op.implementations
            }
            for op in self.ops.values()
        }
        return Aliases(ops, {op: names for op, names in implementations.items() if names})

    def known_as(self, case: Case, former: Sequence[Case]) -> Case:
        """A later revision's case under the names that this one has, less the params it lacks."""
        found = [x for x in (case, *former) if self.implementation_of(x)]
        if not found:
            return case
        own = next((x for x in found if not self.ops[x.op].file.is_built_in), found[0])
        known = self.ops[own.op].known_params
        kept = {name: x for name, x in case.params.values.items() if known is None or name in known}
        return replace(own, params=Params(kept))

    def implementation_of(self, case: Case) -> ImplementationEntry | None:
        op = self.ops.get(case.op)
        return op.implementations.get(case.implementation) if op else None

    def broken_definition(self, op: str) -> BrokenFile | None:
        """The file that would have defined `op`, had it loaded."""
        entry = self.ops.get(op)
        if entry is not None and entry.file.is_own:
            return None
        # A project's op replaces a built-in of its name, so the built-in must not stand in for it.
        return next(
            (
                broken
                for broken in self.broken
                if (broken.file.mentions(op) if entry is None else broken.file.path.stem == op)
            ),
            None,
        )

    def broken_extension(self, op: str, implementation: str) -> BrokenFile | None:
        """The file that would have added this implementation to `op`, had it loaded."""
        if op in self.ops and implementation in self.ops[op].implementations:
            return None
        return next((each for each in self.broken if each.file.mentions(implementation)), None)

    def unknown_op(self, op: str) -> str:
        return "\n".join([unknown("op", op, self.ops), *map(str, self.broken)])
