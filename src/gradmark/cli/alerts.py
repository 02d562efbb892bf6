"""`gradmark alerts`, with `accept`, `mute` and `reset`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.filters import EVERYTHING, with_filters
from gradmark.cli.output import print_json
from gradmark.config.filters import Selection
from gradmark.model.errors import GradmarkError

if TYPE_CHECKING:
    from gradmark.nightly.accepting import Nights
    from gradmark.store.alert_log import AlertLog

app = Typer()
Ids = Annotated[list[str] | None, Argument(metavar="ID", help="The start of an id will do.")]
Note = Annotated[str, Option("--note", "-m", help="Why; it is kept in the alert file.")]
Machine = Annotated[str | None, Option(metavar="LABEL", help="Only on this machine.")]
Branch = Annotated[str | None, Option(metavar="NAME", help="Only on this branch.")]


@app.callback(invoke_without_command=True)
def alerts(context: Context, results: options.Results = None, json: options.Json = False) -> None:
    """List the open alerts, worst first.

    Example: gradmark alerts --json
    """
    context.obj = results
    if context.invoked_subcommand:
        return
    from gradmark.report import units
    from gradmark.report.alerts import alert_row, commands_for, grouped
    from gradmark.report.terminal import console
    from gradmark.report.terminal.alerts import show_alerts
    from gradmark.store.alert_log import AlertLog

    _, settings = open_project(results=results)
    found = AlertLog(settings.store, console.warn).open.values()
    if json:
        print_json(
            alert_row(x) | {"commands": commands_for(x)} for group in grouped(found) for x in group
        )
    else:
        show_alerts(found)
        console.say(f"{units.count(len(found), 'open alert')} in {settings.store}")


@app.command()
@with_filters
def accept(
    context: Context,
    ids: Ids = None,
    note: Note = "",
    selection: Selection = EVERYTHING,
    machine: Machine = None,
    branch: Branch = None,
    results: options.Results = None,
) -> None:
    """Close alerts, and make the new level each case's baseline.

    Example: gradmark alerts accept 3f9a --note "the price of the NaN fix"
    """
    from gradmark.nightly import accepting
    from gradmark.report.alerts import place_of
    from gradmark.report.terminal.console import say

    wanted = accepting.AlertFilter(selection, machine, branch)
    with _locked(results or context.obj) as (log, nights):
        for alert in accepting.choose_alerts(log, ids or (), wanted):
            accepting.accept(alert, note, log, nights)
            say(f"accepted {alert.id}  {alert.case}  {place_of(alert)}")


@app.command()
@with_filters
def mute(
    context: Context,
    until: Annotated[str, Option(metavar="DATE", help="Such as 2027-01-15; in UTC.")],
    ids: Ids = None,
    note: Note = "",
    selection: Selection = EVERYTHING,
    machine: Machine = None,
    branch: Branch = None,
    results: options.Results = None,
) -> None:
    """Keep alerts from failing the night until a date. They stay listed.

    Example: gradmark alerts mute 3f9a --until 2027-01-15
    """
    from gradmark.nightly import accepting
    from gradmark.report.alerts import date_text
    from gradmark.report.terminal.console import say
    from gradmark.store.alert_events import Muted

    end, wanted = _parse_date(until), accepting.AlertFilter(selection, machine, branch)
    with _locked(results or context.obj) as (log, _):
        for alert in accepting.choose_alerts(log, ids or (), wanted):
            log.append(Muted(alert.scope, end, note, alert.opened))
            if log.open[alert.id].is_muted:
                say(f"muted {alert.id} until {date_text(end)}  {alert.case}")
            else:
                say(f"{alert.id} is not muted, since {date_text(end)} has come")


@app.command()
@with_filters
def reset(
    context: Context,
    note: Note = "",
    selection: Selection = EVERYTHING,
    machine: Machine = None,
    branch: Branch = None,
    results: options.Results = None,
) -> None:
    """Move each baseline that cannot be measured to its latest night's commit.

    Example: gradmark alerts reset --note "history was rewritten"
    """
    from gradmark.compare.checkouts import revision_label
    from gradmark.nightly import accepting
    from gradmark.report import units
    from gradmark.report.terminal.console import say

    wanted = accepting.AlertFilter(selection, machine, branch)
    with _locked(results or context.obj) as (log, nights):
        done = accepting.reset(log, nights, wanted, note or "its baseline was reset")
    for each, night, alert in done:
        accepted = f", and accepted {alert.id}" if alert else ""
        say(f"reset {each.case} on {each.machine} to {revision_label(night.commit)}{accepted}")
    say(f"{units.count(len(done), 'baseline')} reset" if done else "No night lacks its baseline.")


@contextmanager
def _locked(results: str | None) -> Iterator[tuple["AlertLog", "Nights"]]:
    from gradmark.nightly.accepting import Nights
    from gradmark.report.terminal.console import warn
    from gradmark.store.alert_log import AlertLog
    from gradmark.store.lock import lock_store

    _, settings = open_project(results=results)
    if not settings.store.is_dir():
        raise GradmarkError(f"there is no store at {settings.store}")
    with lock_store(settings.store, warn):
        yield AlertLog(settings.store, warn), Nights(settings.store, warn)


def _parse_date(text: str) -> datetime:
    try:
        given = datetime.fromisoformat(text.strip())
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise GradmarkError(f"--until takes a date such as 2027-01-15, not {text!r}") from None
