"""Profiles in the terminal."""

from collections.abc import Callable, Sequence

from gradmark.profiling.costs import Profile, differences
from gradmark.report import units
from gradmark.report.terminal.console import aligned, say

TOP = 10


def show_profile(profile: Profile) -> None:
    say(
        (profile.label, "bold"),
        f"  {units.seconds(profile.seconds)} an iteration, under the profiler",
    )
    by_time = sorted(profile.costs, key=lambda cost: -cost.seconds)[:TOP]
    by_memory = sorted(profile.costs, key=lambda cost: -cost.allocated_bytes)[: TOP // 2]
    _show(
        ["phase", "calls", "own time", "share", "allocated", "operator"],
        [
            [
                cost.phase,
                f"{cost.calls:g}",
                units.seconds(cost.seconds),
                f"{cost.seconds / profile.seconds:.0%}",
                units.size(cost.allocated_bytes),
                cost.name,
            ]
            for cost in dict.fromkeys([*by_time, *(x for x in by_memory if x.allocated_bytes)])
        ],
    )


def show_difference(old: Profile, new: Profile) -> None:
    change = _signed(units.seconds, new.seconds - old.seconds)
    say(("What accounts for the difference", "bold"), f"  {change}, from the first to the second")
    pairs = differences(old, new)
    by_memory = sorted(
        pairs, key=lambda pair: -abs(pair[1].allocated_bytes - pair[0].allocated_bytes)
    )
    grown = [(a, b) for a, b in by_memory[:3] if a.allocated_bytes != b.allocated_bytes]
    _show(
        ["phase", "calls", "own time", "change", "allocated", "operator"],
        [
            [
                after.phase,
                f"{before.calls:g} → {after.calls:g}",
                " → ".join(units.seconds(x.seconds or None) for x in (before, after)),
                _signed(units.seconds, after.seconds - before.seconds),
                _signed(units.size, after.allocated_bytes - before.allocated_bytes),
                after.name,
            ]
            for before, after in dict.fromkeys([*pairs[:TOP], *grown])
        ],
    )


def _signed(unit: Callable[[float], str], value: float) -> str:
    return f"{'+' if value > 0 else '-'}{unit(abs(value))}" if value else "0"


def _show(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for line in aligned([[(text, "dim") for text in headings], *rows], range(1, 5)):
        say(*line)
    say()
