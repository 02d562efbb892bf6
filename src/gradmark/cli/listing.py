"""`gradmark list`."""

from pathlib import Path

from gradmark.cli import options
from gradmark.cli.output import print_json


def list_ops(timeout: options.Timeout = None, json: options.Json = False) -> None:
    """List the ops, their implementations and the suites.

    Example: gradmark list --json
    """
    from gradmark.execution.discovery import discover
    from gradmark.execution.interpreters import Interpreters
    from gradmark.loading.project import Project
    from gradmark.loading.settings import read_settings
    from gradmark.presentation import console, listing

    project = Project(Path.cwd())
    settings = read_settings(project, timeout=timeout)
    with Interpreters(1) as interpreters:
        catalogue = discover(interpreters, project, settings.timeout)
    if json:
        print_json(
            {
                "op": op.name,
                "gradient": op.gradient,
                "source": str(op.file),
                "implementations": list(op.implementations),
            }
            for op in catalogue.ops.values()
        )
    else:
        listing.show_catalogue(catalogue.ops.values(), project.suites())
    for broken in catalogue.broken:
        console.warn(str(broken))
