"""Asks workers what a project registers and what the machine offers."""

from collections.abc import Iterable, Sequence
from typing import Any

from gradmark.model.catalogue import BrokenFile, Catalogue, OpFile
from gradmark.model.errors import GradmarkError
from gradmark.model.records import Environment
from gradmark.project.layout import Project
from gradmark.workers.parent.fork_server_pool import ForkServerPool
from gradmark.workers.parent.worker import Worker
from gradmark.workers.protocol import CaseError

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
            ask(worker, "gradmark.project.registry:Scanner", project)
            for file in pending:
                try:
                    worker.load("scan", file, timeout=timeout, doing="importing it")
                except CaseError as error:
                    broken.append(BrokenFile(file, error.reason))
                    pending.remove(file)
                    break
            else:
                if problem := ask(worker, "imports_from_elsewhere"):
                    raise GradmarkError(problem)
                return Catalogue(ask(worker, "entries"), tuple(broken))


def survey(
    fork_servers: ForkServerPool, devices: Iterable[str]
) -> tuple[Environment, dict[str, str | None]]:
    """The environment, and for each device why it cannot be used, if it cannot."""
    with Worker(fork_servers) as worker:
        ask(worker, "gradmark.workers.child.jobs:MachineJob")
        skip_reasons = {
            device: ask(worker, "device_skip_reason", device) for device in set(devices)
        }
        return ask(worker, "describe_environment"), skip_reasons


def ask(worker: Worker, name: str, *arguments: object) -> Any:
    try:
        return worker.call(name, *arguments, timeout=START_TIMEOUT, doing="starting up")
    except CaseError as error:
        raise GradmarkError(f"a worker failed before any case began: {error.reason}") from None
