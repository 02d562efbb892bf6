"""Notifications: plain text, within a service's size limit, in which nothing can ping anyone."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gradmark.model.alerts import Alert
from gradmark.model.nights import Unjudged
from gradmark.report import units
from gradmark.report.alerts import (
    cause_of,
    commands_for,
    grouped,
    heading_for_commands,
    place_of,
    size_of,
    state_of,
    unjudged_lines,
)

MAX_LINE = 400
CASES_PER_GROUP = 5


@dataclass(frozen=True)
class Message:
    title: str
    body: str


def about_alerts(alerts: Sequence[Alert], closed: Collection[str], limit: int) -> Message:
    new = sum(alert.news == alert.key for alert in alerts)
    counts = ((new, "new alert"), (len(alerts) - new, "earlier alert"))
    title = "gradmark: " + ", ".join(units.count(*each) for each in counts if each[0])
    ending = "Run `gradmark alerts` for the rest."
    lines = []
    for group in grouped(alerts):
        for alert in group[:CASES_PER_GROUP]:
            since = " (since closed)" if alert.key in closed else ""
            lines.append(
                f"[{alert.id}] {alert.case}{since}: {state_of(alert)}{size_of(alert)}"[:MAX_LINE]
            )
        if len(group) > CASES_PER_GROUP:
            lines.append(f"and {len(group) - CASES_PER_GROUP} more like it")
        if len(group) > 1:
            lines.append(heading_for_commands(group))
        lines.append(f"{place_of(group[0])}; {cause_of(group[0])}"[:MAX_LINE])
        lines += [*(f"{name}: {text}" for name, text in commands_for(group[0]).items()), ""]
    return _fitted(title, "\n".join(lines).strip(), ending, limit)


def about_failure(reason: str, limit: int) -> Message:
    return _fitted("gradmark: the nightly could not run", reason, "The log has the rest.", limit)


def about_unjudged(unjudged: Sequence[Unjudged], limit: int) -> Message:
    title = f"gradmark: the nightly could not judge {units.count(len(unjudged), 'case')}"
    lines = [f"on {unjudged[0].machine}", *(x[: 2 * MAX_LINE] for x in unjudged_lines(unjudged))]
    return _fitted(title, "\n".join(lines), "The report has the rest.", limit)


def defused(text: str) -> str:
    """A zero-width space breaks @name, <!channel>, <@id> and [links](to anywhere)."""
    return re.sub(r"@|<|&(?=\w+;|#)|\](?=\()", "\\g<0>\u200b", text)


def _fitted(title: str, body: str, ending: str, limit: int) -> Message:
    room = limit - len(title) - 8  # a service with no titles puts it in the body
    encoded = defused(body).encode(errors="replace")
    if len(encoded) <= room:
        return Message(title, encoded.decode())
    kept = encoded[: max(room - len(ending) - 1, 0)].decode(errors="ignore")
    whole_lines = kept.rpartition("\n")[0]
    return Message(title, f"{whole_lines or kept}\n{ending}")
