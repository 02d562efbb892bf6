"""`gradmark run`."""

from typing import Annotated

from typer import Argument, Exit, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.exit_codes import exit_code
from gradmark.cli.output import print_json


def run(
    suites: Annotated[
        list[str] | None,
        Argument(metavar="[SUITE]...", help="Names or paths. Default: your own, or else quick."),
    ] = None,
    op: options.Ops = None,
    implementation: options.Implementations = None,
    shape: options.Shapes = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
    param: options.Params = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the cases; measure nothing.")] = False,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Time to spend timing a case. Default: 0.45.")
    ] = None,
    timeout: options.Timeout = None,
    allocator: options.Allocator = None,
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Check, time and weigh every case of the suites, and store the run.

    Example: gradmark run sorting --op soft_rank --shape 128x1000
    """
    from gradmark.execution.interpreters import Interpreters
    from gradmark.loading.git import commit_and_dirty
    from gradmark.loading.rows import to_row
    from gradmark.loading.selection import Selection
    from gradmark.loading.suites import read_suites
    from gradmark.presentation import console, listing, run_table
    from gradmark.workflows import run as workflow
    from gradmark.workflows.plan import prepare

    project, settings = open_project(
        budget=budget, timeout=timeout, allocator=allocator, results=results
    )
    chosen = read_suites(project, suites or [])
    selection = Selection(op, implementation, shape, dtype, device, threads, param)
    with Interpreters(1 if dry_run else settings.interpreters) as interpreters:
        plan = prepare(project, settings, interpreters).with_suites(chosen, selection)
        for broken in plan.catalogue.broken:
            console.warn(str(broken))
        if dry_run:
            if json:
                print_json(case.to_json() for case in plan.cases)
            else:
                listing.show_cases({case: plan.foregone(case) for case in plan.cases})
            return
        with console.progress_bar(len(plan.cases)) as progress:
            header = workflow.new_header(plan, *commit_and_dirty(project.root, settings.store))
            done = workflow.run(plan, header, progress)
    if json:
        print_json(
            {"run_id": done.header.run_id, **to_row(each, samples=False), **each.case.to_json()}
            for each in done.measurements
        )
    else:
        run_table.show_measurements(done.measurements)
        tally = run_table.tally((each.status for each in done.measurements), "case")
        console.say(f"{tally}. Saved in {settings.store / done.header.run_id}")
    raise Exit(exit_code(done.measurements))
