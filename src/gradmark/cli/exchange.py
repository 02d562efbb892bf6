"""`gradmark import` and `gradmark export`."""

import sys
from collections import Counter
from typing import Annotated

from typer import Argument, Exit, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.exit_codes import ExitCode
from gradmark.cli.output import print_json
from gradmark.vocabulary.errors import GradmarkError, unknown

FORMATS = ("pytest-benchmark", "csv")


def import_results(
    paths: Annotated[list[str], Argument(metavar="PATH", help="Files, or folders of them.")],
    machine: Annotated[
        str | None, Option(metavar="LABEL", help="One label for all, if host names keep changing.")
    ] = None,
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Add pytest-benchmark's or asv's results to the store. What is there already is not added.

    Example: gradmark import .benchmarks
    """
    from gradmark.presentation import console, units
    from gradmark.workflows.importing import Importing

    _, settings = open_project(results=results)
    outcomes, said = [], set()
    for each in Importing(settings.store, machine, console.warn).take(paths):
        outcomes.append(each)
        if each.reason and (each.status in ("bad", "unrecognised") or each.reason not in said):
            said.add(each.reason)
            console.warn(f"{each.path}: {each.reason}")
    counts = Counter[str](each.status for each in outcomes)
    if json:
        print_json(map(vars, outcomes))
    else:
        added = units.count(sum(each.results for each in outcomes), "result")
        words = {"known": "with nothing new", "bad": "could not be read"}
        rest = [
            f"; {units.count(counts[x], 'file')} {text}" for x, text in words.items() if counts[x]
        ]
        files = units.count(counts["imported"], "file")
        console.say(f"Imported {added} from {files} into {settings.store}", *rest)
    if not counts["imported"] + counts["known"] + counts["bad"]:
        raise GradmarkError(
            f"there are no results of pytest-benchmark or asv in {', '.join(paths)}"
        )
    raise Exit(ExitCode.BAD_INPUT if counts["bad"] else ExitCode.FINE)


def export(
    run: Annotated[
        str, Argument(metavar="RUN", help="An id's start, a commit, latest or latest~N.")
    ] = "latest",
    out: Annotated[str | None, Option(metavar="PATH", help="Default: stdout.")] = None,
    form: Annotated[
        str | None,
        Option("--format", metavar="pytest-benchmark|csv", help="Default: csv for a .csv path."),
    ] = None,
    every: Annotated[bool, Option("--all", help="Every run, as one CSV table.")] = False,
    results: options.Results = None,
) -> None:
    """Write a run as pytest-benchmark's JSON, or as CSV.

    Example: gradmark export --out benchmarks.json
    """
    from gradmark.loading.files import write_text
    from gradmark.loading.run_names import find_run
    from gradmark.loading.store import readable, stored_runs
    from gradmark.presentation import console, exports

    project, settings = open_project(results=results)
    implied = "csv" if every or (out or "").casefold().endswith(".csv") else FORMATS[0]
    form = {"json": FORMATS[0]}.get((form or "").casefold(), (form or implied).casefold())
    if form not in FORMATS:
        raise GradmarkError(unknown("format", form, FORMATS))
    if every and (form != "csv" or (out or "").casefold().endswith(".json")):
        raise GradmarkError("--all writes CSV: pytest-benchmark's JSON holds one run")
    stored = stored_runs(settings.store, console.warn)
    if every:
        text = exports.runs_as_csv(readable(stored, console.warn))
    else:
        chosen = find_run(stored, run, project.root).read()
        is_csv = form == "csv"
        text = exports.runs_as_csv([chosen]) if is_csv else exports.run_as_pytest_benchmark(chosen)
    if out:
        write_text(out, text)
        console.say(f"Wrote {out}")
    else:
        sys.stdout.write(text)
