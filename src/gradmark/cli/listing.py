"""`gradmark list`."""

from gradmark.cli import options
from gradmark.cli.context import open_project
from gradmark.cli.output import print_json


def list_ops(timeout: options.Timeout = None, json: options.Json = False) -> None:
    """List the ops, their implementations and the suites.

    Example: gradmark list --json
    """
    from gradmark.report.terminal import console, listing
    from gradmark.workers.parent.discovery import discover
    from gradmark.workers.parent.fork_server_pool import ForkServerPool

    project, settings = open_project(timeout=timeout)
    with ForkServerPool(1) as fork_servers:
        catalogue = discover(fork_servers, project, settings.timeout)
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
