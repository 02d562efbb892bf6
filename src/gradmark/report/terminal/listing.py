"""What there is to run: ops, suites, and a suite's cases."""

from collections.abc import Iterable, Mapping

from gradmark.model.case import Case
from gradmark.model.catalogue import ImplementationEntry, OpEntry
from gradmark.model.records import Measurement
from gradmark.report import units
from gradmark.report.terminal.console import aligned, say


def show_catalogue(ops: Iterable[OpEntry], suites: Iterable[str]) -> None:
    rows = [
        (op.name, op.gradient, str(op.file), ", ".join(map(_name, op.implementations.values())))
        for op in ops
    ]
    headings = [(text, "dim") for text in ("op", "gradient", "from", "implementations")]
    for line in aligned([headings, *rows]):
        say(*line)
    say()
    say(("  suites: ", "dim"), ", ".join(sorted(suites)))


def show_cases(cases: Mapping[Case, Measurement | None]) -> None:
    for case, skip_result in cases.items():
        say(
            str(case),
            (f"  ({skip_result.status}: {skip_result.reason})" if skip_result else "", "dim"),
        )
    runnable = sum(skip_result is None for skip_result in cases.values())
    say(f"{units.count(len(cases), 'case')}, of which {runnable:,} would run")


def _name(entry: ImplementationEntry) -> str:
    notes = ["peer"] if entry.third_party else []
    notes += [f"needs {name}" for name in entry.missing_packages]
    return f"{entry.name} ({', '.join(notes)})" if notes else entry.name
