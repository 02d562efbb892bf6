"""Filters that narrow a suite's cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from gradmark.model.axes import parse_device, parse_shape
from gradmark.model.case import Case, Params, shape_text
from gradmark.model.dtypes import dtype_name
from gradmark.model.errors import GradmarkError, unknown


@dataclass(frozen=True)
class Selection:
    """A case is kept if it matches one value of each filter that is given."""

    ops: Sequence[str] | None = None
    implementations: Sequence[str] | None = None
    shapes: Sequence[str] | None = None
    dtypes: Sequence[str] | None = None
    devices: Sequence[str] | None = None
    threads: Sequence[int] | None = None
    params: Sequence[str] | None = None  # each NAME=VALUE

    def apply(self, cases: list[Case]) -> list[Case]:
        try:
            shapes = [shape_text(parse_shape(shape)) for shape in self.shapes or ()]
            dtypes = [dtype_name(dtype) for dtype in self.dtypes or ()]
            devices = [parse_device(device) for device in self.devices or ()]
        except ValueError as error:
            raise GradmarkError(str(error)) from None
        threads = [str(count) for count in self.threads or ()]
        cases = _keep(cases, "op", self.ops, lambda case: [case.op])
        cases = _keep(
            cases, "implementation", self.implementations, lambda case: [case.implementation]
        )
        cases = _keep(cases, "shape", shapes, lambda case: [shape_text(case.shape)])
        cases = _keep(cases, "dtype", dtypes, lambda case: [case.dtype])
        cases = _keep(cases, "device", devices, lambda case: [case.device])
        cases = _keep(cases, "threads", threads, lambda case: [str(case.threads)])
        params = self.params or ()
        for name in dict.fromkeys(param.partition("=")[0] for param in params):
            wanted = [_spell(param) for param in params if param.partition("=")[0] == name]
            cases = _keep(cases, "param", wanted, lambda case: case.params.words())
        return cases


def _spell(param: str) -> str:
    """NAME=VALUE with a number spelled as a case spells it."""
    name, _, value = param.partition("=")
    try:
        return str(Params({name: float(value)}))
    except ValueError:
        return param


def _keep(
    cases: list[Case], kind: str, wanted: Sequence[str] | None, values: Callable[[Case], list[str]]
) -> list[Case]:
    if not wanted:
        return cases
    present = {value for case in cases for value in values(case)}
    matched: set[str] = set()
    for pattern in wanted:
        hits = {value for value in present if value == pattern or fnmatchcase(value, pattern)}
        if not hits:
            raise GradmarkError(f"no case matches --{kind}: {unknown(kind, pattern, present)}")
        matched |= hits
    return [case for case in cases if matched.intersection(values(case))]
