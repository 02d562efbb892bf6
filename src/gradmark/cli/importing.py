"""`gradmark import`."""

from collections import Counter
from typing import Annotated

from typer import Argument, Exit, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.exit_codes import ExitCode
from gradmark.cli.output import print_json
from gradmark.model.errors import GradmarkError


def import_results(
    paths: Annotated[list[str], Argument(metavar="PATH", help="Files, or folders of them.")],
    machine: Annotated[
        str | None, Option(metavar="LABEL", help="One label for all, if host names keep changing.")
    ] = None,
    results: options.Results = None,
    json: options.Json = False,
) -> None:
    """Add other tools' results, such as pytest-benchmark's or asv's, to the store, each once.

    Example: gradmark import .benchmarks
    """
    from gradmark.formats.import_results import ResultImporter
    from gradmark.formats.importers import TOOLS
    from gradmark.report import units
    from gradmark.report.terminal import console

    _, settings = open_project(results=results)
    outcomes, said = [], set()
    for each in ResultImporter(settings.store, machine, console.warn).import_paths(paths):
        outcomes.append(each)
        if each.reason and (each.status in ("bad", "unrecognised") or each.reason not in said):
            said.add(each.reason)
            console.warn(f"{each.path}: {each.reason}")
    counts = Counter[str](status for _, status in {(x.path, x.status) for x in outcomes})
    if json:
        print_json(
            {
                "path": each.path,
                "status": each.status,
                "results": each.results,
                "reason": each.reason,
            }
            for each in outcomes
        )
    else:
        added = units.count(sum(each.results for each in outcomes), "result")
        words = {"known": "with nothing new", "bad": "could not be read"}
        rest = [
            f"; {units.count(counts[x], 'file')} {text}" for x, text in words.items() if counts[x]
        ]
        files = units.count(len({x.path for x in outcomes if x.status == "imported"}), "file")
        console.say(f"Imported {added} from {files} into {settings.store}", *rest)
    if not counts["imported"] + counts["known"] + counts["bad"]:
        raise GradmarkError(f"there are no results of {TOOLS} in {', '.join(paths)}")
    raise Exit(ExitCode.BAD_INPUT if counts["bad"] else ExitCode.FINE)
