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
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Show each case's series, machine by machine, with its steps.

    Example: gradmark history soft_rank -i cpp
    """
    from gradmark.model.metrics import REPORTED
    from gradmark.report.terminal import console, history_table
    from gradmark.stats.steps import detect_steps
    from gradmark.store.runs import stored_runs
    from gradmark.store.series import read_series

    if metric not in REPORTED:
        raise GradmarkError(unknown("metric", metric, REPORTED))
    _, settings = open_project(results=results)
    every = read_series(stored_runs(settings.store, console.warn), console.warn)
    cases = [series.case for series in every]
    by_id = [case for case in cases if case.id_starts_with(name)]
    kept = set(selection.apply(by_id) if by_id else selection.with_op(name).apply(cases))
    found = [(x, detect_steps(x.values[metric])) for x in every if x.case in kept]
    if json:
        print_json(
            {
                **series.case.columns(),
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
