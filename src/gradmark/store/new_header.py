"""The header of a run that starts now."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

from gradmark.model.environment import IN_PROCESS, Environment
from gradmark.model.records import RunHeader
from gradmark.project.git import commit_and_dirty
from gradmark.project.layout import Project


def new_run_id(started: datetime) -> str:
    """Sorts by time, and stays unique when stores from several machines are merged."""
    return f"{started.astimezone(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"


def new_header(
    suites: tuple[str, ...], environment: Environment, commit: str | None, dirty: bool | None
) -> RunHeader:
    started = datetime.now(UTC)
    return RunHeader(new_run_id(started), started, suites, commit, dirty, environment)


def in_process_header(
    suites: tuple[str, ...], environment: Environment, project: Project, store: Path
) -> RunHeader:
    marked = environment | {"method": IN_PROCESS, "allocator": "system"}
    return new_header(suites, marked, *commit_and_dirty(project.root, store))
