"""Asks workers what a project registers and what the machine offers."""

from collections.abc import Iterable, Sequence

from gradmark.model.catalogue import BrokenFile, Catalogue, OpFile
from gradmark.model.environment import Environment
from gradmark.model.errors import GradmarkError
from gradmark.project.layout import Project
from gradmark.workers import requests
from gradmark.workers.parent.fork_server_pool import ForkServerPool
from gradmark.workers.parent.worker import Worker
from gradmark.workers.protocol import CaseError, Result

START_TIMEOUT = 120.0


def discover(
    fork_servers: ForkServerPool, project: Project, timeout: float, files: Sequence[OpFile] = ()
) -> Catalogue:
    """The project's ops, and those in `files`. A file that fails costs only its own ops."""
    pending = list(dict.fromkeys([*project.op_files(), *files]))
    broken = []
    while True:
        # A new worker after each failure, since a failed import leaves half of itself behind.
        with Worker(fork_servers) as worker:
            ask(worker, requests.OpenProject(project))
            for file in pending:
                try:
                    worker.call(requests.ScanFile(file), timeout)
                except CaseError as error:
                    broken.append(BrokenFile(file, error.reason))
                    pending.remove(file)
                    break
            else:
                if problem := ask(worker, requests.FindImportsFromElsewhere()):
                    raise GradmarkError(problem)
                return Catalogue(ask(worker, requests.ListOps()), tuple(broken))


def describe_machine_and_devices(
    fork_servers: ForkServerPool, devices: Iterable[str]
) -> tuple[Environment, dict[str, str | None]]:
    """The environment, and for each device why it cannot be used, if it cannot."""
    with Worker(fork_servers) as worker:
        skip_reasons = {
            device: ask(worker, requests.DeviceSkipReason(device)) for device in set(devices)
        }
        return ask(worker, requests.DescribeEnvironment()), skip_reasons


def ask(worker: Worker, request: requests.Request[Result]) -> Result:
    try:
        return worker.call(request, START_TIMEOUT)
    except CaseError as error:
        raise GradmarkError(f"a worker failed before any case began: {error.reason}") from None
