"""A case's series in the terminal."""

import math
from collections.abc import Sequence

import numpy as np

from gradmark.report import units
from gradmark.report.terminal.console import aligned, say
from gradmark.report.wording import change_lines, commit_of
from gradmark.store.series import Series

_BARS = "▁▂▃▄▅▆▇█"
WIDTH = 60
FLATTEST = 0.2  # the least that the bars' height stands for, so that noise looks like noise


def show_series(series: Series, metric: str, steps: Sequence[int], nights_listed: int) -> None:
    values = series.values[metric]
    say((str(series.case), "bold"), (f"  on {series.label}", "dim"))
    latest = units.of_metric(metric, _number(values[-1]))
    say(f"  {_sparkline(values[-WIDTH:])}  {latest}, after {units.count(len(values), 'run')}")
    rows = []
    for night in sorted({*steps, *range(max(len(values) - nights_listed, 0), len(values))}):
        run, before = series.runs[night], series.runs[max(night - 1, 0)]
        remarks = ["new level"] if night in steps else []
        remarks += change_lines(run.environment.changes_since(before.environment))
        commit = commit_of(run)
        value = units.of_metric(metric, _number(values[night]))
        rows.append([f"{run.started:%Y-%m-%d %H:%M}", commit, value, "; ".join(remarks)])
    for line in aligned(rows, [2]):
        say(*line)
    say()


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _sparkline(values: np.ndarray) -> str:
    logs = [math.log(value) if 0 < value < math.inf else None for value in values]
    known = [each for each in logs if each is not None] or [0]
    scale = (len(_BARS) - 1) / max(max(known) - min(known), FLATTEST)
    return "".join("·" if x is None else _BARS[round((x - min(known)) * scale)] for x in logs)
