"""A nightly run's verdicts and findings, kept in its folder so that reports show the same ones."""

import json
from pathlib import Path

from gradmark.loading.files import reading, write_whole, writing
from gradmark.vocabulary.alerts import Alert, NightNotes
from gradmark.vocabulary.comparisons import Comparison
from gradmark.vocabulary.errors import GradmarkError, Warn
from gradmark.vocabulary.findings import Finding, Review
from gradmark.vocabulary.records import Status

FILE = "verdicts.json"


def is_nightly(folder: Path) -> bool:
    return (folder / FILE).exists()


def write_notes(folder: Path, notes: NightNotes) -> None:
    fields = {**vars(notes), "comparisons": [row.to_json() for row in notes.comparisons]}
    fields["alerts"] = [alert.to_json() for alert in notes.alerts]
    with writing(folder):
        write_whole(folder / FILE, json.dumps(fields, default=vars).encode())


def read_notes(folder: Path, warn: Warn) -> NightNotes:
    """Empty for a run that has none, or whose notes are damaged."""
    try:
        return _read(folder) if is_nightly(folder) else NightNotes()
    except GradmarkError as error:
        warn(f"{FILE} is left out: {error}")
        return NightNotes()


def _read(folder: Path) -> NightNotes:
    with reading(folder):
        fields = json.loads((folder / FILE).read_bytes())
        reviews = (
            Review(
                each["op"],
                each["implementation"],
                Status(each["status"]),
                tuple(
                    Finding(x["probe"], Status(x["status"]), x["message"]) for x in each["findings"]
                ),
                each["third_party"],
                each.get("device", "cpu"),
            )
            for each in fields["reviews"]
        )
        comparisons = map(Comparison.from_json, fields["comparisons"])
        return NightNotes(
            tuple(comparisons),
            tuple(reviews),
            tuple(fields["notices"]),
            tuple(map(Alert.from_json, fields["alerts"])),
            dict(fields["nights_unpaired"]),
        )
