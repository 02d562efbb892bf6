"""What a calibration shows."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradmark.model.comparisons import CalibrationTrial, Verdict
from gradmark.report import units
from gradmark.report.terminal.console import aligned, say

_VERDICTS = [verdict for verdict in Verdict if verdict is not Verdict.INCOMPARABLE]


def summaries(trials: Sequence[CalibrationTrial]) -> list[dict[str, Any]]:
    """One for each amount of extra work. A trial counts under its most pressing verdict."""
    rows = []
    for extra in dict.fromkeys(trial.extra for trial in trials):
        group = [trial for trial in trials if trial.extra == extra]
        counts = Counter(min(each.timings, key=lambda row: row.urgency).verdict for each in group)
        totals = [row for trial in group for row in trial.timings if row.metric == "total_s"]
        intervals = [row.interval for row in totals if row.interval]
        rows.append(
            {
                "extra": extra,
                "trials": len(group),
                **{verdict.value: counts[verdict] for verdict in _VERDICTS},
                "ratio": statistics.median(each.ratio for each in intervals),
                "half_width": statistics.median(math.sqrt(x.high / x.low) - 1 for x in intervals),
                "seconds": statistics.median(trial.seconds for trial in group),
            }
        )
    return rows


def show_calibration(rows: Sequence[dict[str, Any]]) -> None:
    headings = ["extra work", "trials", *_VERDICTS, "measured", "interval", "median time"]
    table = [
        [
            f"+{units.percent(row['extra'])}" if row["extra"] else "none",
            *(str(row[name]) for name in ("trials", *_VERDICTS)),
            f"{row['ratio'] - 1:+.1%}",
            f"±{units.percent(row['half_width'])}",
            units.seconds(row["seconds"]),
        ]
        for row in rows
    ]
    for line in aligned([[(str(text), "dim") for text in headings], *table], range(1, 9)):
        say(*line)
    say()
    if false := sum(row["regressed"] + row["improved"] for row in rows if not row["extra"]):
        say(
            (
                f"Identical code got {units.count(false, 'false verdict')}. Raise the threshold.",
                "red",
            )
        )
    extras = [row for row in rows if row["extra"]]
    if resolved := [row["extra"] for row in extras if row["regressed"] >= 0.9 * row["trials"]]:
        say(f"This machine resolves {units.percent(min(resolved))} in at least 9 trials of 10.")
    elif extras:
        say("No change was found 9 times in 10. Raise compare_budget, or see `gradmark doctor`.")
