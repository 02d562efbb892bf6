"""`gradmark alerts` and `gradmark history`."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.output import print_json
from gradmark.vocabulary.errors import GradmarkError, unknown

app = Typer()
NIGHTS_LISTED = 20


@app.callback(invoke_without_command=True)
def alerts(context: Context, results: options.Results = None, json: options.Json = False) -> None:
    """List the open alerts, worst first.

    Example: gradmark alerts --json
    """
    context.obj = results
    if context.invoked_subcommand:
        return
    from gradmark.loading.alert_log import AlertLog
    from gradmark.presentation import console, units
    from gradmark.presentation.alerts import grouped, show_alerts

    _, settings = open_project(results=results)
    found = AlertLog(settings.store, console.warn).open.values()
    if json:
        print_json(
            {**x.to_json(), "commands": x.commands()} for group in grouped(found) for x in group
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
    from gradmark.loading.alert_log import AlertLog
    from gradmark.presentation import console
    from gradmark.workflows import baselines
    from gradmark.workflows.nightly import store_to_itself

    _, settings = open_project(results=results or context.obj)
    if not settings.store.is_dir():
        raise GradmarkError(f"there is no store at {settings.store}")
    with store_to_itself(settings.store, console.warn):
        log = AlertLog(settings.store, console.warn)
        for alert in [baselines.find_alert(log, given) for given in dict.fromkeys(ids)]:
            baselines.accept(alert, note, log, settings.store, console.warn)
            console.say(f"accepted {alert.id}  {alert.case}")


def history(
    name: Annotated[str | None, Argument(metavar="OP or ALERT", help="Default: all.")] = None,
    op: options.Ops = None,
    implementation: options.Implementations = None,
    shape: options.Shapes = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
    param: options.Params = None,
    metric: Annotated[str, Option(metavar="NAME", help="Such as peak_bytes.")] = "total_s",
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Show each case's series, machine by machine, with its steps.

    Example: gradmark history soft_rank -i cpp
    """
    from gradmark.analysis.steps import detect_steps
    from gradmark.loading.selection import Selection
    from gradmark.loading.series import read_series
    from gradmark.loading.store import stored_runs
    from gradmark.presentation import console, history_table
    from gradmark.vocabulary.comparisons import METRICS

    if metric not in METRICS:
        raise GradmarkError(unknown("metric", metric, METRICS))
    _, settings = open_project(results=results)
    every = read_series(stored_runs(settings.store, console.warn), console.warn)
    cases = [series.case for series in every]
    by_id = [case for case in cases if name and len(name) > 3 and case.id.startswith(name)]
    ops = [*(op or []), *([name] if name and not by_id else [])]
    selection = Selection(ops, implementation, shape, dtype, device, threads, param)
    kept = set(selection.apply(by_id or cases))
    found = [(x, detect_steps(x.values[metric])) for x in every if x.case in kept]
    if json:
        print_json(
            {
                **series.case.to_json(),
                "machine": series.machine,
                "metric": metric,
                "runs": [run.run_id for run in series.runs],
                "values": series.values[metric].tolist(),
                "steps": steps,
            }
            for series, steps in found
        )
        return
    for series, steps in found:
        history_table.show_series(series, metric, steps, NIGHTS_LISTED if len(kept) <= 3 else 0)
    if not found:
        console.say(f"There are no runs in {settings.store}")
