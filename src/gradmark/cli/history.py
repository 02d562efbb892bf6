"""`gradmark history`."""

from typing import Annotated

from typer import Argument, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.filters import EVERYTHING, with_filters
from gradmark.cli.output import print_json
from gradmark.config.filters import Selection
from gradmark.model.errors import GradmarkError, unknown

NIGHTS_LISTED = 20


@with_filters
def history(
    name: Annotated[str | None, Argument(metavar="OP or ALERT", help="Default: all.")] = None,
    selection: Selection = EVERYTHING,
    metric: Annotated[str, Option(metavar="NAME", help="Such as peak_bytes.")] = "total_s",
    branch: Annotated[
        str | None,
        Option(metavar="NAME", help="Default: the current one, or else the latest run's."),
    ] = None,
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Show each case's series, machine by machine, with its steps.

    Example: gradmark history soft_rank -i cpp
    """
    from gradmark.model.metrics import REPORTED
    from gradmark.report.terminal import console, history_table
    from gradmark.stats.steps import detect_steps
    from gradmark.store.alert_log import AlertLog
    from gradmark.store.new_header import head_if_readable
    from gradmark.store.runs import stored_runs
    from gradmark.store.series import on_branch, read_series

    if metric not in REPORTED:
        raise GradmarkError(unknown("metric", metric, REPORTED))
    project, settings = open_project(results=results)
    runs = stored_runs(settings.store, console.warn)
    branches = [run.header.branch for run in runs if run.header.branch]
    if branch and branch not in branches:
        raise GradmarkError(unknown("branch", branch, {*branches}))
    log = AlertLog(settings.store, console.warn)
    alert = log.latest_with_id(name)
    here = head_if_readable(project, settings.store, settings.default_branch, console.warn).branch
    wanted = (branch, alert and alert.branch, here, *branches[-1:])
    runs = on_branch(runs, next((each for each in wanted if each in branches), None))
    every = read_series(runs, console.warn)
    cases = [series.case for series in every]
    by_id = [x for x in cases if x.id_starts_with(name) or (alert and x == alert.case)]
    kept = set(selection.apply(by_id) if by_id else selection.with_op(name).apply(cases))
    found = [(x, detect_steps(x.values[metric])) for x in every if x.case in kept]
    if json:
        print_json(
            {
                **series.case.columns(),
                "machine": series.machine,
                "timing": series.timing,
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
