"""Where a case's time and memory go, for one iteration."""

from dataclasses import dataclass

OUTSIDE = "(outside any operator)"


@dataclass(frozen=True)
class OperatorCost:
    phase: str
    name: str
    calls: float
    seconds: float  # its own, without the operators that it calls
    allocated_bytes: float  # through torch

    def to_json(self) -> dict[str, str | float]:
        return {
            "phase": self.phase,
            "name": self.name,
            "calls": self.calls,
            "seconds": self.seconds,
            "allocated_bytes": self.allocated_bytes,
        }


@dataclass(frozen=True)
class Profile:
    label: str
    costs: tuple[OperatorCost, ...]

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs)


def differences(old: Profile, new: Profile) -> list[tuple[OperatorCost, OperatorCost]]:
    """Each operator on both sides, with the largest change in time first."""
    before, after = ({(x.phase, x.name): x for x in side.costs} for side in (old, new))
    pairs = [
        (before.get(key, OperatorCost(*key, 0, 0, 0)), after.get(key, OperatorCost(*key, 0, 0, 0)))
        for key in before | after
    ]
    return sorted(pairs, key=lambda pair: -abs(pair[1].seconds - pair[0].seconds))
