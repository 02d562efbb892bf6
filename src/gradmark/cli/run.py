"""`gradmark run`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.exit_codes import exit_code
from gradmark.cli.output import print_json
from gradmark.vocabulary.errors import GradmarkError

if TYPE_CHECKING:
    from pathlib import Path

    from gradmark.loading.run_writer import RunWriter
    from gradmark.vocabulary.records import Run
    from gradmark.workflows.plan import Plan


def run(
    suites: Annotated[
        list[str] | None,
        Argument(metavar="SUITE", help="Names or paths. Default: your own, or else quick."),
    ] = None,
    op: options.Ops = None,
    implementation: options.Implementations = None,
    shape: options.Shapes = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
    param: options.Params = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the cases; measure nothing.")] = False,
    resume: Annotated[
        bool, Option("--resume", help="Complete the latest run that was cut short.")
    ] = False,
    shard: Annotated[
        str | None, Option(metavar="K/N", help="Only share K of N, for a CI matrix.")
    ] = None,
    cluster: options.ClusterAddress = None,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Time to spend timing a case. Default: 0.45.")
    ] = None,
    timeout: options.Timeout = None,
    memory_limit: options.MemoryLimit = None,
    allocator: options.Allocator = None,
    l2: options.L2 = None,
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Check, time and weigh every case of the suites, and store the run.

    Example: gradmark run sorting --op soft_rank --shape 128x1000
    """
    from gradmark.execution.interpreters import Interpreters
    from gradmark.loading.selection import Selection
    from gradmark.loading.shards import parse_shard
    from gradmark.loading.store import StoredRun
    from gradmark.loading.suites import read_suites
    from gradmark.presentation import console
    from gradmark.workflows import starting
    from gradmark.workflows.plan import prepare
    from gradmark.workflows.sharing import connected

    project, settings = open_project(
        budget=budget,
        timeout=timeout,
        memory_limit=memory_limit,
        allocator=allocator,
        l2=l2,
        results=results,
    )
    order = starting.Order(
        read_suites(project, suites or []),
        bool(suites),
        Selection(op, implementation, shape, dtype, device, threads, param),
        parse_shard(shard) if shard is not None else None,
    )
    with (
        connected(None if dry_run else cluster, settings) as remote,
        Interpreters(1 if dry_run or remote else settings.interpreters) as interpreters,
    ):
        plan = prepare(project, settings, interpreters).on_cluster(remote)
        for broken in plan.catalogue.broken:
            console.warn(str(broken))
        if dry_run:
            return _list_cases(starting.planned(plan, order)[0], json)
        plan, target = (
            starting.resume(plan, order, console.warn) if resume else starting.start(plan, order)
        )
        if order.shard and not plan.cases:
            console.warn(f"shard {shard} is empty: there are fewer points than shards")
        done = target.read() if isinstance(target, StoredRun) else _measure(plan, target)
    _show(done, target.folder, json)
    raise Exit(exit_code(done.measurements))


def _list_cases(plan: "Plan", json: bool) -> None:
    from gradmark.presentation.listing import show_cases

    if json:
        print_json(case.to_json() for case in plan.cases)
    else:
        show_cases({case: plan.foregone(case) for case in plan.cases})


def _measure(plan: "Plan", writer: "RunWriter") -> "Run":
    from gradmark.presentation import console
    from gradmark.workflows import run as workflow

    try:
        with writer, console.progress_bar(len(plan.cases) - len(writer.earlier)) as progress:
            return workflow.run(plan, writer, progress)
    except (KeyboardInterrupt, SystemExit, GradmarkError):
        console.warn(f"what is done is in {writer.folder}; `gradmark run --resume` completes it")
        raise


def _show(done: "Run", folder: "Path", json: bool) -> None:
    from gradmark.loading.rows import to_summary
    from gradmark.presentation import console, run_table

    if json:
        print_json(
            {
                "run_id": done.header.run_id,
                **to_summary(each),
                **each.case.to_json(),
                "machine": done.machine_of(each),
            }
            for each in done.measurements
        )
    else:
        run_table.show_measurements(done.measurements)
        tally = run_table.tally((each.status for each in done.measurements), "case")
        console.say(f"{tally}. Saved in {folder}")
