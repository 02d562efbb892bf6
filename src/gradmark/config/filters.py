"""Filters that narrow a suite's cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from gradmark.model.axes import AXES, Axis
from gradmark.model.case import Case, Params
from gradmark.model.errors import GradmarkError, unknown


@dataclass(frozen=True)
class Selection:
    """A case is kept if it matches one value of each filter that is given."""

    ops: Sequence[str] | None = None
    implementations: Sequence[str] | None = None
    params: Sequence[str] | None = None  # each NAME=VALUE
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by name, as they were typed

    def with_op(self, name: str | None) -> "Selection":
        return replace(self, ops=[*(self.ops or ()), name]) if name else self

    def apply(self, cases: list[Case]) -> list[Case]:
        cases = _keep(cases, "op", self.ops, lambda case: [case.op])
        cases = _keep(
            cases, "implementation", self.implementations, lambda case: [case.implementation]
        )
        for axis in AXES:
            cases = _keep_on_axis(cases, axis, self.axes.get(axis.name, ()))
        params = self.params or ()
        for name in dict.fromkeys(param.partition("=")[0] for param in params):
            wanted = [_spell(param) for param in params if param.partition("=")[0] == name]
            cases = _keep(cases, "param", wanted, lambda case: case.params.words())
        return cases


def _keep_on_axis(cases: list[Case], axis: Axis, typed: Sequence[str]) -> list[Case]:
    # An imported case may have a value that no suite can give, such as 0 threads.
    present = {axis.text(case.value(axis)) for case in cases} if typed else set()
    try:
        wanted = [text if text in present else axis.text(axis.parse(text)) for text in typed]
    except ValueError as error:
        raise GradmarkError(f"{axis.flag}: {error}") from None
    return _keep(cases, axis.name, wanted, lambda case: [axis.text(case.value(axis))])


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
