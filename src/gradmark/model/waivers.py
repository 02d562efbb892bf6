"""Applies an implementation's waivers to what the probes have found."""

from collections.abc import Collection, Mapping, Sequence

from gradmark.model.findings import Finding
from gradmark.model.records import Status

WAIVED = "waived: "


def with_waivers(
    findings: Sequence[Finding], waive: Mapping[str, str], probes_run: Collection[str]
) -> list[Finding]:
    """A waived probe's findings become one note, with the reason and the first of them."""
    silenced = [x for x in findings if x.probe in waive and x.severity != "note"]
    notes = []
    for probe, reason in waive.items():
        if found := next((each for each in silenced if each.probe == probe), None):
            text = f"{WAIVED}{reason}\n{found.message.splitlines()[0]}"
        elif probe in probes_run:
            text = f"the waiver is no longer needed, since the probe finds nothing: {reason}"
        else:
            continue
        notes.append(Finding(probe, Status.OK, text, is_caveat=True))
    return [*(each for each in findings if each not in silenced), *notes]
