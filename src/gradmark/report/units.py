"""Numbers with sensible units and three digits."""

import math

from gradmark.model.metrics import METRICS, Kind
from gradmark.model.records import Interval

ABSENT = "-"


def digits(value: float) -> str:
    rounded = float(f"{value:.3g}")
    if rounded == 0 or not 1e-3 <= abs(rounded) < 1e6:
        return f"{rounded:.3g}"
    return f"{rounded:.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def seconds(value: float | None) -> str:
    return _scaled(value, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def size(value: float | None) -> str:
    if value is not None and value < 1000:
        return f"{value:.0f} B"
    return _scaled(value, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def error(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:.0e}" if value else "0"


def speedup(interval: Interval) -> str:
    if interval.high == math.inf:
        return f"{digits(interval.ratio)}×"
    return f"{digits(interval.ratio)}× ({digits(interval.low)}–{digits(interval.high)})"


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def change(interval: Interval | None) -> str:
    """As a percentage while that is easy to read, and as a factor beyond."""
    if interval is None:
        return ABSENT
    is_small = interval.low > 0.5 and interval.high < 2
    ratio, low, high = (
        f"{each - 1:+.1%}" if is_small else f"{digits(each)}×"
        for each in (interval.ratio, interval.low, interval.high)
    )
    return ratio if low == high else f"{ratio} ({low} to {high})"


def of_metric(metric: str, value: float | None) -> str:
    if value is None:
        return ABSENT
    if METRICS[metric].kind is Kind.ERROR:
        return error(value)
    unit = METRICS[metric].unit
    if unit in ("s", "B"):
        return seconds(value) if unit == "s" else size(value)
    prefixes = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1}
    return _scaled(value, {prefix + unit: x for prefix, x in prefixes.items()}).rstrip()


def label_of(metric: str) -> str:
    """A comparison's metric may also be its case's status."""
    return METRICS[metric].label if metric in METRICS else metric


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(value: float | None, units: dict[str, float]) -> str:
    if value is None:
        return ABSENT
    unit = next((unit for unit, size in units.items() if value >= size * 0.9995), [*units][-1])
    return f"{digits(value / units[unit])} {unit}"
