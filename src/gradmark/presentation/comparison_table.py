"""Comparisons in the terminal."""

from collections import Counter
from collections.abc import Sequence

from gradmark.presentation import units
from gradmark.presentation.console import Cell, aligned, indent, say
from gradmark.vocabulary.comparisons import (
    Comparison,
    Contrast,
    EnvironmentChanges,
    Verdict,
    by_case,
)

STYLES = {Verdict.REGRESSED: "bold red", Verdict.IMPROVED: "green", Verdict.INCONCLUSIVE: "yellow"}


def show_contrast(contrast: Contrast) -> None:
    say((f"{contrast.old} → {contrast.new}", "bold"))
    for line in change_lines(contrast.environment_changes):
        say(f"  {line}")
    say()
    show_comparisons(contrast.comparisons)
    say(tally(contrast.comparisons))


def show_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Of each case, the total time and whatever else is not unchanged."""
    groups = {case: worth_showing(rows) for case, rows in by_case(comparisons).items()}
    lines = iter(aligned([_cells(row) for rows in groups.values() for row in rows], (1, 2)))
    for case, rows in groups.items():
        say((f"{case}{' (peer)' if rows[0].third_party else ''}", "bold"))
        for row in rows:
            say(*next(lines))
            if row.reason:
                say(indent(row.reason, 6))
    say()


def worth_showing(rows: Sequence[Comparison]) -> list[Comparison]:
    shown = [row for row in rows if row.metric == "total_s" or row.verdict is not Verdict.UNCHANGED]
    return shown or list(rows[:1])


def tally(comparisons: Sequence[Comparison]) -> str:
    """Each case counts once, under its most pressing verdict."""
    counts = Counter(rows[0].verdict for rows in by_case(comparisons).values())
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    return f"{units.count(counts.total(), 'case')}: {parts}".removesuffix(": ")


def change_lines(changes: EnvironmentChanges) -> list[str]:
    return [f"{name}: {old or 'none'} → {new or 'none'}" for name, (old, new) in changes.items()]


def verdict_text(row: Comparison) -> str:
    if row.detectable is None:
        return row.verdict.value
    return f"{row.verdict} (could see {units.percent(row.detectable)} or more)"


def _cells(row: Comparison) -> list[Cell]:
    return [
        units.METRIC_NAMES[row.metric],
        units.of_metric(row.metric, row.old),
        units.of_metric(row.metric, row.new),
        units.change(row.interval),
        (verdict_text(row), STYLES.get(row.verdict, "dim")),
    ]
