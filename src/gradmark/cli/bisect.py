"""`gradmark bisect`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.output import print_json
from gradmark.vocabulary.errors import GradmarkError


def bisect(
    good: Annotated[str, Argument(metavar="GOOD", help="A revision without the regression.")],
    bad: Annotated[str, Argument(metavar="BAD", help="A later one that has it.")],
    suite: options.Suites = None,
    op: options.Ops = None,
    implementation: options.Implementations = None,
    shape: options.Shapes = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
    param: options.Params = None,
    probes: Annotated[
        bool, Option("--probes", help="Run the gradient probes at each commit.")
    ] = False,
    build: options.Build = None,
    threshold: options.Threshold = None,
    budget: options.CompareBudget = None,
    timeout: options.Timeout = None,
    json: options.Json = False,
) -> None:
    """Find the first bad commit for the case that regressed most.

    Example: gradmark bisect v1.0 main --op soft_rank -i cpp
    """
    from gradmark.loading.revisions import Repository
    from gradmark.loading.selection import Selection
    from gradmark.loading.suites import read_suites
    from gradmark.presentation import console, units
    from gradmark.vocabulary.comparisons import STATUS, Verdict
    from gradmark.workflows import bisect as workflow
    from gradmark.workflows.check import review_plan
    from gradmark.workflows.compare import both_sides, compare_sides
    from gradmark.workflows.plan import Plan
    from gradmark.workflows.sides import Sides, cases_on_either, label_of

    project, settings = open_project(
        build=build, threshold=threshold, compare_budget=budget, timeout=timeout
    )
    suites = read_suites(project, suite or [])
    selection = Selection(op, implementation, shape, dtype, device, threads, param)
    sides = Sides(project, settings, Repository.of(project))
    good, bad = sides.repository.resolve(good), sides.repository.resolve(bad)
    workflow.require_ancestor(sides, good, bad)

    def prepare(plan: Plan) -> Plan:
        return replace(plan, reviews=review_plan(plan, console.progress_bar)) if probes else plan

    with both_sides(sides, good, bad) as (base, head):
        cases = cases_on_either((base, head), suites, selection)
        base, head = (prepare(plan.with_cases(cases)) for plan in (base, head))
        contrast = compare_sides(base, head, cases, (good, bad), console.progress_bar)
        regressed = [row for row in contrast.comparisons if row.verdict is Verdict.REGRESSED]
        if not regressed:
            raise GradmarkError(f"nothing regressed from {label_of(good)} to {label_of(bad)}")
        worst = min(regressed, key=lambda row: (row.metric != STATUS, row.urgency))
        status = next(each.status for each in contrast.measurements if each.case == worst.case)
        what = status if worst.metric == STATUS else units.change(worst.interval)
        console.say(
            f"Following {worst.case}, {units.METRIC_NAMES[worst.metric]}: {what}", stderr=True
        )
        suspects = workflow.bisect(
            sides,
            base.with_cases([worst.case]),
            good,
            bad,
            workflow.Symptom(worst, status, prepare),
            lambda commit, mark, why: console.say(f"{label_of(commit)} {mark}: {why}", stderr=True),
        )
    subjects = {commit: sides.repository.subject(commit) for commit in suspects}
    if json:
        print_json(
            {**worst.to_json(), "commit": x, "subject": text} for x, text in subjects.items()
        )
        return
    console.say(
        "The first bad commit is:"
        if len(suspects) == 1
        else "The first bad commit is one of these; all but the first could not be judged:"
    )
    for commit, subject in subjects.items():
        console.say((commit, "bold"), f" {subject}")
