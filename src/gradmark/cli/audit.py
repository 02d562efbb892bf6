"""`gradmark audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.exit_codes import ExitCode, exit_code
from gradmark.cli.output import print_json
from gradmark.model.errors import GradmarkError

if TYPE_CHECKING:
    from gradmark.model.audits import Audit, AuditedFunction


def audit(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="These go to the script.")
    ] = None,
    is_module: Annotated[bool, Option("-m", "--module", help="As python -m does.")] = False,
    steps: Annotated[
        int, Option(min=1, metavar="N", help="Stop after this many backward passes.")
    ] = 3,
    max_recorded: Annotated[
        str | None, Option(metavar="2GB", help="The memory for copies of calls. Default: 2GB.")
    ] = None,
    save: Annotated[
        str | None, Option(metavar="NAME", help="Write op files, and the suite NAME.")
    ] = None,
    save_data: Annotated[
        bool, Option("--save-data", help="With --save, store the recorded tensors too.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    notes: Annotated[bool, Option("--notes", help="Show notes, such as clean refusals.")] = False,
    report: options.Reports = None,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="For a step of the script, or of a check. Default: 120."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Check and time every hand-written backward that a script uses.

    Options come before the script, and everything after it is the script's own.

    Example: gradmark audit train.py --batch-size 8
    """
    from gradmark.audit.parent import saving
    from gradmark.audit.parent.auditor import Auditor
    from gradmark.audit.parent.outcome import outcome_of
    from gradmark.audit.parent.script import ScriptProcess
    from gradmark.audit.protocol import Launch
    from gradmark.report.terminal import audit_table, console

    project, settings = open_project(timeout=timeout, max_recorded=max_recorded)
    options.require_report_paths(report)
    if not is_module and not Path(script).exists():
        raise GradmarkError(f"there is no script {script}; to run a module, use -m")
    if save_data and not save:
        raise GradmarkError("--save-data needs --save NAME")
    if save is not None:
        saving.require_free_name(project.root, save)
    launch = Launch(script, is_module, tuple(arguments or ()), steps, settings.max_recorded)
    with ScriptProcess(launch, settings.timeout) as process:
        auditor, seen = Auditor(process, settings), process.recording.functions
        rows: list[AuditedFunction] = []
        with console.progress_bar(len(seen)) as advance:
            for function in seen:
                advance(function.name, len(rows))
                rows.append(auditor.audit(function))
        result = outcome_of(launch, process.recording, rows, settings.surrogates)
        if json:
            print_json(each.to_json() for each in result.functions)
        else:
            audit_table.show_audit(result, notes)
        if save:
            given = process, auditor.judged, project.root, save, save_data, settings.timeout
            for line in saving.save(*given):
                console.say(line, stderr=json)
    for notice in result.notices:
        console.warn(notice)
    if result.failure:
        console.say(("error: ", "bold red"), result.failure, stderr=True)
    if report:
        from gradmark.report import gather

        gather.write_reports(gather.report_on_audit(result), report)
    raise Exit(_exit_code(result, strict))


def _exit_code(result: "Audit", strict: bool) -> ExitCode:
    code = exit_code(result.functions, strict)
    return ExitCode.FAILED if result.failure and code is not ExitCode.WRONG else code
