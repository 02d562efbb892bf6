"""The pinned fields of each command's `--json`. A command may add to them."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
PINNED = json.loads((FIXTURES / "surface.json").read_text())


def assert_pinned_fields(arguments, rows):
    """Every test that asks for JSON passes through here."""
    command = (
        "run --dry-run" if arguments[0] == "run" and "--dry-run" in arguments else arguments[0]
    )
    for row in rows:
        assert {*PINNED["json"][command].split()} - {*row} == set(), "a field has gone"
