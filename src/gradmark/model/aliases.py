"""The earlier names of ops and implementations. Stored ids hash names, so readers resolve these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gradmark.model.case import Case


@dataclass(frozen=True)
class Aliases:
    """Each maps an earlier name to today's."""

    ops: Mapping[str, str] = field(default_factory=dict)
    implementations: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by today's op

    def __bool__(self) -> bool:
        return bool(self.ops or self.implementations)

    def names_now(self, op: str, implementation: str) -> tuple[str, str]:
        op = self.ops.get(op, op)
        return op, self.implementations.get(op, {}).get(implementation, implementation)

    def current(self, case: Case) -> Case:
        op, implementation = self.names_now(case.op, case.implementation)
        return replace(case, op=op, implementation=implementation) if self else case

    def former(self, case: Case) -> list[Case]:
        """The case under each of its earlier names."""
        ops = [case.op, *(old for old, new in self.ops.items() if new == case.op)]
        renamed = self.implementations.get(case.op, {}).items()
        names = [case.implementation, *(old for old, new in renamed if new == case.implementation)]
        return [replace(case, op=op, implementation=name) for op in ops for name in names][1:]
