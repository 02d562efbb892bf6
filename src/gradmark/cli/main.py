"""The `gradmark` command. Each subcommand imports what it needs when it runs, so help is quick."""

import io
import os
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

import gradmark
from gradmark.cli import (
    alerts,
    bisect,
    check,
    compare,
    exchange,
    init,
    listing,
    machine,
    nightly,
    profile,
    report,
    run,
)
from gradmark.cli.exit_codes import ExitCode
from gradmark.vocabulary.errors import GradmarkError

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("init")(init.init)
app.command("run")(run.run)
app.command("check")(check.check)
app.command("compare")(compare.compare)
app.command("diff")(compare.diff)
app.command("bisect")(bisect.bisect)
app.command("nightly")(nightly.nightly)
app.add_typer(alerts.app, name="alerts")
app.command("history")(alerts.history)
app.command("report")(report.report)
app.command("profile")(profile.profile)
app.command("import")(exchange.import_results)
app.command("export")(exchange.export)
app.command("list")(listing.list_ops)
app.command("calibrate")(machine.calibrate)
app.command("doctor")(machine.doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradmark {gradmark.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Is each implementation of an op right, which is fastest, and did anything get worse?

    Example: gradmark run quick
    """


def main() -> None:
    if os.name != "posix":
        sys.exit("gradmark's commands need fork, so Linux or macOS. On Windows, use WSL.")
    # Leave through the `finally` blocks, which end the workers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="gradmark")
    except GradmarkError as error:
        from gradmark.presentation.console import say

        say(("error: ", "bold red"), str(error), stderr=True)
        sys.exit(ExitCode.BAD_INPUT)
