"""Numbers with sensible units and three digits."""

import math

from gradmark.vocabulary.records import Interval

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
    return f"{digits(interval.ratio)}× ({digits(interval.low)}–{digits(interval.high)})"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(value: float | None, units: dict[str, float]) -> str:
    if value is None:
        return ABSENT
    unit = next((unit for unit, size in units.items() if value >= size * 0.9995), [*units][-1])
    return f"{digits(value / units[unit])} {unit}"
