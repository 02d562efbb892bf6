"""`gradmark alerts`, and `alerts accept`."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.output import print_json
from gradmark.model.errors import GradmarkError

app = Typer()


@app.callback(invoke_without_command=True)
def alerts(context: Context, results: options.Results = None, json: options.Json = False) -> None:
    """List the open alerts, worst first.

    Example: gradmark alerts --json
    """
    context.obj = results
    if context.invoked_subcommand:
        return
    from gradmark.report import units
    from gradmark.report.alerts import commands_for, grouped
    from gradmark.report.terminal import console
    from gradmark.report.terminal.alerts import show_alerts
    from gradmark.store.alert_log import AlertLog

    _, settings = open_project(results=results)
    found = AlertLog(settings.store, console.warn).open.values()
    if json:
        print_json(
            {**x.to_json(), **x.case.columns(), "commands": commands_for(x)}
            for group in grouped(found)
            for x in group
        )
    else:
        show_alerts(found)
        console.say(f"{units.count(len(found), 'open alert')} in {settings.store}")


@app.command()
def accept(
    context: Context,
    ids: Annotated[list[str], Argument(metavar="ID", help="The start of an id will do.")],
    note: Annotated[str, Option("--note", "-m", help="Why; it is kept in the alert file.")] = "",
    results: options.Results = None,
) -> None:
    """Close an alert, and make the new level that case's baseline.

    Example: gradmark alerts accept 3f9a --note "the price of the NaN fix"
    """
    from gradmark.nightly import accepting
    from gradmark.report.terminal import console
    from gradmark.store.alert_log import AlertLog
    from gradmark.store.lock import lock_store

    _, settings = open_project(results=results or context.obj)
    if not settings.store.is_dir():
        raise GradmarkError(f"there is no store at {settings.store}")
    with lock_store(settings.store, console.warn):
        log = AlertLog(settings.store, console.warn)
        for alert in [accepting.find_alert(log, given) for given in dict.fromkeys(ids)]:
            accepting.accept(alert, note, log, settings.store, console.warn)
            console.say(f"accepted {alert.id}  {alert.case}")
