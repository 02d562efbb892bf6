"""A run in the terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gradmark.analysis.ranking import fastest, leanest
from gradmark.presentation import units
from gradmark.presentation.console import Cell, aligned, indent, say
from gradmark.vocabulary.case import by_point
from gradmark.vocabulary.records import PHASES, Measurement, Status

_HEADINGS = (
    "",
    "forward",
    "backward",
    "total",
    "speedup (95%)",
    "peak",
    "saved",
    "error",
    "status",
)
_STYLES = {Status.OK: "green", Status.SUSPECT: "yellow", Status.SKIPPED: "dim"}
MAX_REASON_LINES = 20


def status_cell(status: Status) -> tuple[str, str]:
    return status.value, _STYLES.get(status, "bold red")


def show_measurements(measurements: Sequence[Measurement]) -> None:
    groups = by_point(measurements)
    rows = [_row(each, group) for group in groups.values() for each in group]
    headings, *lines = aligned([[(text, "dim") for text in _HEADINGS], *rows], (1, 2, 3, 5, 6, 7))
    remaining = iter(lines)
    for point, group in groups.items():
        say((str(point), "bold"))
        say(*headings)
        for measurement in group:
            say(*next(remaining))
            if measurement.reason:
                say(indent(_shortened(measurement.reason), 6))
        say()


def host_time(measurement: Measurement) -> str:
    if measurement.host_s is None:
        return ""
    return units.seconds(measurement.host_s) + ", launch-bound" * measurement.is_host_bound


def tally(statuses: Iterable[Status], noun: str) -> str:
    counts = Counter(statuses)
    parts = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    return f"{units.count(counts.total(), noun)}: {parts}".removesuffix(": ")


def _row(measurement: Measurement, group: Sequence[Measurement]) -> list[Cell]:
    name = measurement.case.implementation
    errors = [
        each for each in (measurement.value_error, measurement.grad_error) if each is not None
    ]
    if measurement.speedup is None:
        speedup = units.ABSENT
    else:
        speedup = "baseline" if name == measurement.baseline else units.speedup(measurement.speedup)
    status, style = status_cell(measurement.status)
    host = [f"host {host_time(measurement)}"] if measurement.host_s else []
    return [
        name + (" (peer)" if measurement.third_party else ""),
        *(units.seconds(measurement.median_s(phase)) for phase in PHASES),
        speedup,
        units.size(measurement.peak_bytes),
        units.size(measurement.saved_bytes),
        units.error(max(errors, default=None)),
        (", ".join([status, *_distinctions(measurement, group), *host]), style),
    ]


def _distinctions(measurement: Measurement, group: Sequence[Measurement]) -> list[str]:
    """Fastest and leanest, each only where it is clear of every other correct implementation."""
    winner = fastest(group) if sum(each.speedup is not None for each in group) > 1 else None
    is_fastest = winner is not None and winner.measurement is measurement and not winner.level_with
    is_leanest = leanest(group) is measurement
    return ["fastest"] * is_fastest + ["leanest"] * is_leanest


def _shortened(reason: str) -> str:
    lines = reason.splitlines()
    if len(lines) > MAX_REASON_LINES:
        lines[MAX_REASON_LINES:] = ["[the rest is in the stored run]"]
    return "\n".join(lines)
